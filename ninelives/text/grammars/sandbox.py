"""`python -m ninelives.text.grammars.sandbox`: the grammar sandbox, which checks each grammar in a fork.

It validates finished answers in the same way, as a client's pattern may take for ever, and follows the
outputs of a record through their grammar before a worker does.

Its setup is the vocabulary. A fork gets one `CheckRequest`, and answers with a `CheckResult`.
"""

import random
import re
import resource
import sys
import time
from functools import partial
from itertools import chain

import msgspec
from llguidance import LLMatcher

from ninelives.actors.forks import Channel, Work, serve_forks, set_limits
from ninelives.specs.grammars import MAX_MASK_S
from ninelives.text.grammars.answers import needs_validation, validate
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.protocol import (
    MAX_MEMORY_BYTES,
    Answer,
    CheckRequest,
    CheckResult,
    Output,
)
from ninelives.text.grammars.spec import read_grammar_spec
from ninelives.text.thinking import follow

STACK_BYTES = 2 << 20  # these two are far below a worker's, so what passes here cannot overflow there
RECURSION_LIMIT = 500
WALK_TOKENS, WALK_S = 64, 0.03  # whichever comes first; a large vocabulary makes even ordinary masks slow

_EXCERPT = re.compile(r"\n *\d+ \| .*|<non-verbose/>", re.DOTALL)
_POSITION = re.compile(r"^(at )?\d+\(\d+\): ")


def _prepare(vocabulary: bytes) -> Work:
    try:
        return partial(_check, Matchers(vocabulary))
    except BaseException as error:  # a panic in Rust is not an Exception
        reason = f"llguidance cannot take this model's tokenizer: {error!s:.200}"
        return partial(_always, CheckResult("invalid", reason))


def _always(result: CheckResult, channel: Channel) -> None:
    channel.receive()
    channel.send(msgspec.json.encode(result))


def _check(matchers: Matchers, channel: Channel) -> None:
    request = msgspec.msgpack.decode(channel.receive(), type=CheckRequest)
    sys.setrecursionlimit(RECURSION_LIMIT)
    set_limits(request.cpu_s, MAX_MEMORY_BYTES, {resource.RLIMIT_STACK: STACK_BYTES})
    spec, answer = request.spec, request.answer
    if isinstance(answer, list):
        result = _follow(matchers, spec, answer)
    else:
        try:
            result = _compile_and_walk(matchers, spec) if answer is None else _validate(spec, answer)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            result = CheckResult("invalid", _reason(error, spec))
    channel.send(msgspec.json.encode(result))


def _compile_and_walk(matchers: Matchers, spec: str) -> CheckResult:
    start = time.thread_time()  # under an interval timer, the clock of the process moves only in ticks
    matcher = matchers.compile(spec)
    compile_s = time.thread_time() - start
    _walk(matcher, matchers.end)
    is_partial = needs_validation(read_grammar_spec(spec))
    return CheckResult("valid", compile_s=compile_s, needs_validation=is_partial)


def _validate(spec: str, answer: Answer) -> CheckResult:
    validate(read_grammar_spec(spec), answer)
    return CheckResult("valid")


def _follow(matchers: Matchers, spec: str, outputs: list[Output]) -> CheckResult:
    """Check a record's outputs against their grammar, as a worker would.

    The first try computes no masks, since only a grammar that is short of fuel needs them.
    """
    fresh = matchers.compile(spec)
    for output in outputs:
        answer = output.tokens
        if thought := follow(output.thinking, output.channels):
            held = (thought.for_grammar(token, matchers.pieces[token]) for token in output.tokens)
            answer = [*thought.begun, *chain.from_iterable(held)]
        if not any(_allows(fresh.deep_copy(), answer, with_masks=masks) for masks in (False, True)):
            return CheckResult("invalid", "its grammar does not allow its tokens")
    return CheckResult("valid")


def _allows(matcher: LLMatcher, tokens: list[int], *, with_masks: bool) -> bool:
    for token in tokens:
        if with_masks:
            matcher.compute_bitmask()
        if not matcher.consume_token(token):
            return False
    return not matcher.is_error()


def _reason(error: Exception, spec: str) -> str:
    """An error as one short line. It keeps a position only if the client wrote the grammar's text."""
    text = _EXCERPT.sub("", str(error))
    if not read_grammar_spec(spec).has_client_grammar:
        text = _POSITION.sub("", text)
    return (" ".join(text.split()) or type(error).__name__)[:300].encode(errors="replace").decode()


def _walk(matcher: LLMatcher, end: int) -> None:
    """Take a few random tokens, since some grammars compile at once and then run out of fuel.

    A late dead end is accepted.
    """
    rng, start = random.Random(0), time.thread_time()
    for step in range(WALK_TOKENS):
        if (before := time.thread_time()) - start > WALK_S:
            return
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if time.thread_time() - before > MAX_MASK_S:
            raise ValueError(f"it takes more than {MAX_MASK_S} s for one token")
        if matcher.is_error() and (not step or "NoExtension" not in matcher.get_error()):
            raise ValueError(matcher.get_error().replace("NoExtensionBias", "no text matches it"))
        mask &= (1 << end) - 1
        if matcher.is_error() or not mask:
            return
        skipped = rng.randrange(mask.bit_length())
        mask >>= skipped
        matcher.consume_token(skipped + (mask & -mask).bit_length() - 1)


if __name__ == "__main__":
    serve_forks(_prepare)
