"""Follows a lease's output through its grammar, thinking budget and bad words, beside the sampler.

What a mask costs depends on the masks that its matcher has computed before, and llguidance's copies share
that memory. So each lease compiles a matcher of its own, which sees the output and nothing else. Drafts are
tried on a second one. Neither drafts nor other requests can then change where the fuel runs out.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
from llguidance import LLMatcher

from ninelives.gpu.worker.grammar_meter import GrammarMeter
from ninelives.kernels.draw import Mask
from ninelives.messages.grammar import Grammar
from ninelives.messages.steps import CompileGrammar, GrammarCost, Opening
from ninelives.specs.rounding import round_up
from ninelives.specs.worker import WorkerSpec
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.spec import Vocabulary
from ninelives.text.thinking import follow

MAX_COMPILED_AHEAD = 256  # one that is dropped is compiled again when its lease opens

Compile = Callable[[], LLMatcher | None]
"""Gives a new matcher, or None if the grammar did not compile."""


class Grammars:
    """Compiles grammars in a thread of its own. llguidance lets go of the GIL meanwhile."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.nothing = _mask_of((), spec.model.vocab_size)
        self._vocabulary = spec.vocabulary
        self._vocab_size = spec.model.vocab_size
        self._has_drafts = spec.max_drafts > 0
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._ahead: dict[int, Future[Constraint]] = {}  # by lease, until it opens; the oldest comes first
        self._unreported: dict[int, Future[Constraint]] = {}

    def compile_ahead(self, job: CompileGrammar) -> None:
        future = self._thread.submit(self._build, job.grammar, job.output)
        self._ahead[job.lease] = self._unreported[job.lease] = future
        if len(self._ahead) > MAX_COMPILED_AHEAD:
            del self._ahead[next(iter(self._ahead))]

    def newly_compiled(self) -> list[GrammarCost]:
        leases = [lease for lease, future in self._unreported.items() if future.done()]
        return [self._unreported.pop(lease).result().meter.report(lease) for lease in leases]

    def open(self, opening: Opening, grammar: Grammar) -> "Future[Constraint]":
        self._unreported.pop(opening.lease, None)
        if future := self._ahead.pop(opening.lease, None):
            return future
        output = opening.tokens[opening.prompt_length :]
        if grammar.spec:
            return self._thread.submit(self._build, grammar, output)
        future = Future()  # there is nothing to compile, so it does not queue behind those that have
        future.set_result(self._build(grammar, output))
        return future

    def forget(self, lease: int) -> None:
        self._unreported.pop(lease, None)
        if future := self._ahead.pop(lease, None):
            future.cancel()

    def clear(self) -> None:
        for lease in [*self._ahead, *self._unreported]:
            self.forget(lease)

    def _build(self, grammar: Grammar, output: Sequence[int]) -> "Constraint":
        """Beside its own matcher, a lease may need one for drafts, and one if resuming fails."""
        count = 1 + self._has_drafts + bool(output) if grammar.spec else 0
        if count:
            _ = self._matchers  # all leases share the vocabulary, so none is charged for it
        pieces = self._pieces if grammar.thinking or grammar.channels else ()
        meter = GrammarMeter()
        matchers = [meter.run(self._compile, grammar.spec) for _ in range(count)]
        constraint = Constraint(grammar, self._vocab_size, matchers.pop, output, pieces, meter)
        meter.forget_time()  # no step has waited for it
        return constraint

    @cached_property
    def _pieces(self) -> Sequence[bytes]:
        return msgspec.msgpack.decode(self._vocabulary, type=Vocabulary).pieces

    @cached_property
    def _matchers(self) -> Matchers:
        """Built by the first request that needs it, so that starts and restarts do not wait for it."""
        return Matchers(self._vocabulary)

    def _compile(self, spec: str) -> LLMatcher | None:
        try:
            return self._matchers.compile(spec)
        except Exception:
            return None


class Constraint:
    def __init__(
        self,
        grammar: Grammar,
        vocab_size: int,
        compile_new: Compile,
        output: Sequence[int],
        pieces: Sequence[bytes],
        meter: GrammarMeter,
    ) -> None:
        self.meter = meter
        self.spec = grammar.spec
        self._pieces = pieces
        self._grammar = grammar
        self._compile_new = compile_new
        self._vocab_size = vocab_size
        self._everything = _mask_of(np.arange(vocab_size), vocab_size)
        self._stops = _mask_of(grammar.stops, vocab_size)
        self._bad_ends: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in grammar.bad_words:
            self._bad_ends.setdefault(word[:-1], []).append(word[-1])
        self._bad_lengths = {len(start) for start in self._bad_ends}
        self._output = list(output)
        self._draft_state: _GrammarState | None = None  # the second matcher, made at the first draft
        self._is_resumed = bool(output)
        self._state = self._replay(with_masks=False)

    def masks(self, drafts: Sequence[int]) -> Sequence[Mask | None]:
        """Say what may follow the output, and then each draft for as long as the grammar allows them.

        None allows everything. No masks at all mean that the grammar has failed. Nothing is consumed.
        """
        if self._has_failed():
            return []
        state, masks = None, [self._mask(self._state, ())]
        for ahead, draft in enumerate(drafts, 1):
            if not self._may_follow(masks[-1], draft):
                break
            self._draft_state = self._draft_state or self._replay(with_masks=False)
            state = state or self._draft_state.copy()
            state.take(draft, with_mask=False)
            if state.has_failed():
                break
            masks.append(self._mask(state, drafts[:ahead]))
        return masks

    def advance(self, tokens: Sequence[int]) -> int:
        """Take the picked tokens, and return how many stand: the fuel may run out amid accepted drafts."""
        for count, token in enumerate(tokens):
            if self._has_failed():
                return count
            self._output.append(token)
            self._state.take(token)
            if self._draft_state:
                self._draft_state.take(token, with_mask=False)
        return len(tokens)

    def _has_failed(self) -> bool:
        if self._is_resumed and self._state.has_failed():
            # Resuming skips the masks of old tokens, whose work may be what this one had relied on.
            self._is_resumed, self._state = False, self._replay(with_masks=True)
        return self._state.has_failed()

    def _replay(self, *, with_masks: bool) -> "_GrammarState":
        matcher = self._compile_new() if self._grammar.spec else None
        state = _GrammarState(self._grammar, matcher, self._pieces, self.meter)
        for token in self._output:
            state.take(token, with_mask=with_masks)
        return state

    def _may_follow(self, mask: Mask | None, token: int) -> bool:
        return (
            0 <= token < self._vocab_size
            and not _has(self._stops, token)
            and (mask is None or _has(mask, token))
        )

    def _mask(self, state: "_GrammarState", drafts: Sequence[int]) -> Mask | None:
        """`others` is every token that may come next but the stop tokens, which are decided last."""
        grammar, thought = self._grammar, state.thought
        if thought and (choices := thought.choices):
            return _mask_of(choices, self._vocab_size)
        is_early = len(self._output) + len(drafts) < grammar.min_tokens
        banned = self._bad_tokens(drafts)
        excluded = thought.excluded if thought else ()
        if not (grammar.spec or is_early or banned or excluded):
            return None
        if (parsed := state.parsed()) is None:
            others = self._everything & ~self._stops
            may_stop = not grammar.spec or bool(thought and thought.may_stop_freely)
        else:
            others = parsed[: len(self._stops)] & self._everything & ~self._stops
            may_stop = _has(parsed, self._vocab_size)
        if grammar.spec and thought and thought.exits:
            others |= _mask_of(thought.exits, self._vocab_size)
        stops = self._stops
        if excluded:
            kept = ~_mask_of(excluded, self._vocab_size)
            others, stops = others & kept, stops & kept
        # The grammar spec outranks what would leave no token to pick.
        if may_stop and not ((is_early or grammar.ignore_eos) and others.any()):
            others |= stops
        if banned and (kept := others & ~_mask_of(banned, self._vocab_size)).any():
            return kept
        return others

    def _bad_tokens(self, drafts: Sequence[int]) -> list[int]:
        if not self._bad_ends:
            return []
        tail = (*self._output[-1 - max(self._bad_lengths) :], *drafts)
        starts = (tail[len(tail) - length :] for length in self._bad_lengths if length <= len(tail))
        return [token for start in starts for token in self._bad_ends.get(start, ())]


class _GrammarState:
    """A position in the thinking, and then in the grammar."""

    def __init__(
        self, grammar: Grammar, matcher: LLMatcher | None, pieces: Sequence[bytes], meter: GrammarMeter
    ) -> None:
        self._pieces = pieces
        self._meter = meter
        self.thought = follow(grammar.thinking, grammar.channels)
        self._is_missing = bool(grammar.spec) and matcher is None
        self._matcher = matcher
        self._parsed: Mask | None = None
        self._consume(self.thought.begun if self.thought else (), with_mask=False)

    def copy(self) -> Self:
        other = copy.copy(self)
        other.thought = copy.copy(self.thought)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def has_failed(self) -> bool:
        self.parsed()
        return self._is_missing or (self._matcher is not None and self._matcher.is_error())

    def parsed(self) -> Mask | None:
        """The matcher's mask, unless the output is free here."""
        if self._matcher is None or (self.thought and self.thought.is_free):
            return None
        if self._parsed is None:
            self._parsed = np.frombuffer(self._meter.run(self._matcher.compute_bitmask), np.int32)
        return self._parsed

    def take(self, token: int, *, with_mask: bool = True) -> None:
        held = self.thought.for_grammar(token, self._pieces[token]) if self.thought else (token,)
        self._consume(held, with_mask=with_mask)

    def _consume(self, tokens: Sequence[int], *, with_mask: bool) -> None:
        if self._matcher is None:
            return
        for token in tokens:
            if with_mask:
                self.parsed()
            self._meter.run(self._matcher.consume_token, token)
            self._parsed = None


def _mask_of(tokens: Sequence[int] | np.ndarray, vocab_size: int) -> Mask:
    bits = np.zeros(round_up(vocab_size, 32), np.bool_)
    bits[np.asarray(tokens, np.int64)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _has(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)
