"""From a call's options to the `Sampling` by which a worker picks its tokens."""

import hashlib

from msgspec.structs import replace

from ninelives.errors import InvalidRequest
from ninelives.lifecycle.options import Options
from ninelives.lifecycle.prompts import check_token_ids
from ninelives.messages.grammar import Grammar
from ninelives.messages.steps import Sampling

MAX_BIAS = 100.0


def read_sampling(options: Options, eos: frozenset[int], vocab_size: int, max_logprobs: int) -> Sampling:
    """What all the choices of a call share, so with no seed or grammar yet. Raises InvalidRequest."""
    for field in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        check_token_ids(getattr(options, field) or (), vocab_size, field)
    stop_ids = eos.union(options.stop_token_ids)
    allowed = set(options.allowed_token_ids or ())
    if options.min_tokens and (allowed <= stop_ids if allowed else len(stop_ids) == vocab_size):
        raise InvalidRequest("min_tokens leaves no token to pick: each allowed one stops.", "min_tokens")
    for field in ("logprobs", "prompt_logprobs"):
        if (count := getattr(options, field)) is not None and count > max_logprobs:
            raise InvalidRequest(f"{field} is over the limit of {max_logprobs} (--max-logprobs).", field)
    return Sampling(
        temperature=options.temperature,
        top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=tuple((i, max(-MAX_BIAS, min(b, MAX_BIAS))) for i, b in options.logit_bias.items()),
        allowed_token_ids=tuple(sorted(allowed)),
        stop_token_ids=tuple(sorted(stop_ids)),
        min_tokens=options.min_tokens,
        logprobs=options.logprobs and min(options.logprobs, vocab_size),
        prompt_logprobs=options.prompt_logprobs and min(options.prompt_logprobs, vocab_size),
    )


def with_grammar(sampling: Sampling, grammar: Grammar, options: Options) -> Sampling:
    """The grammar takes over holding off the stop tokens, as only it knows when nothing else may follow."""
    grammar = replace(
        grammar,
        stops=sampling.stop_token_ids,
        min_tokens=sampling.min_tokens,
        ignore_eos=options.ignore_eos and bool(grammar.spec),
    )
    return replace(sampling, grammar=grammar, min_tokens=0)


def sample_seed(seed: int, sample: int) -> int:
    """The seed of one of a prompt's n samples, from the call's."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=8).digest())
