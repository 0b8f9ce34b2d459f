"""A reader's place in one request's log, from which it fills deltas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from ninelives.lifecycle.costs import CHAR_BYTES
from ninelives.lifecycle.record import DeltaRecord
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import Delta, Logprob
from ninelives.messages.steps import Score
from ninelives.parsers.base import merge_call_deltas

CHARGED_TOKENS = 32  # of a choice's output are charged at a time, before they come


@dataclass(slots=True)
class Cursor:
    request: Request
    piece: Callable[[int], bytes]
    tokens: int = 0
    prompt_scores: int = 0
    charged_tokens: int = 0
    charged_texts: int = 0  # tokens whose text has been measured
    is_validated: bool = False

    @property
    def needs_validation(self) -> bool:
        return bool(self.request.finish_reason) and not self.is_validated

    def next_charge_bytes(self, token_bytes: int) -> int:
        """For the text since the last charge, and for the next tokens, which then count as charged."""
        request, measured, before = self.request, self.charged_texts, self.charged_tokens
        chars = len("".join(request.texts[measured:]))
        if request.splitter:
            chars += len("".join(request.reasonings[measured:]))
            chars += sum(len(call.arguments) for call in chain.from_iterable(request.calls[measured:]))
        self.charged_texts = len(request.tokens)
        self.charged_tokens = min(self.charged_texts + CHARGED_TOKENS, request.valid.max_tokens + 1)
        return (self.charged_tokens - before) * token_bytes + chars * CHAR_BYTES

    def read_tokens(self, delta: Delta, most: int) -> None:
        request, span = self.request, slice(self.tokens, self.tokens + most)
        delta.text, delta.token_ids = "".join(request.texts[span]), request.tokens[span]
        if request.splitter:
            delta.reasoning = "".join(request.reasonings[span])
            if any(calls := request.calls[span]):
                delta.tool_calls = merge_call_deltas(chain.from_iterable(calls))
        if request.scores:
            delta.logprobs = self._logprobs(delta.token_ids, request.scores[span])
        self.tokens += len(delta.token_ids)

    def read_prompt_scores(self, delta: Delta, most: int) -> None:
        request, start = self.request, self.prompt_scores
        scores = request.prompt_scores[start : start + most]
        scored = request.valid.prompt[1 + start : 1 + start + len(scores)]  # the first token has no score
        delta.prompt_logprobs = self._logprobs(scored, scores)
        self.prompt_scores += len(scores)

    def record(self, delta: Delta) -> DeltaRecord:
        """Of the delta that has just been read."""
        request, tokens = self.request, self.tokens - len(delta.token_ids)
        if tokens and not delta.logprobs:  # as nearly all are
            return DeltaRecord(delta.index, tuple(delta.token_ids), delta.finish_reason is not None)
        prompt_scores = self.prompt_scores - len(delta.prompt_logprobs)
        return DeltaRecord(
            delta.index,
            tuple(delta.token_ids),
            delta.finish_reason is not None,
            0 if tokens or prompt_scores else request.cached_tokens,
            tuple(request.scores[tokens : self.tokens]),
            tuple(request.prompt_scores[prompt_scores : self.prompt_scores]),
        )

    def _logprobs(self, token_ids: Sequence[int], scores: list[Score]) -> list[Logprob]:
        return [
            Logprob(token_id, self.piece(token_id), score.logprob, score.rank, self._alternatives(score))
            for token_id, score in zip(token_ids, scores, strict=True)
        ]

    def _alternatives(self, score: Score) -> tuple[Logprob, ...]:
        ranked = enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1)
        return tuple(Logprob(one, self.piece(one), logprob, rank) for rank, (one, logprob) in ranked)
