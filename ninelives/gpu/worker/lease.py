"""The worker's copy of one lease: its log, its page table and what its penalties have seen."""

import copy
from collections.abc import Sequence

import numpy as np

from ninelives.gpu.worker.constraint import Constraint
from ninelives.kernels.draw import Ids, SamplingRow, noise_key
from ninelives.messages.steps import Fault, Opening, Row, Sampling

_SMALLEST_FP32 = float(np.finfo(np.float32).tiny)
# Already at this penalty the seen tokens are wholly preferred or shunned, and they keep their order.
_STRONGEST_REPETITION = 1e30


class IntBuffer:
    """An array of integers that is extended in amortised constant time."""

    def __init__(self) -> None:
        self._room: Ids = np.empty(0, np.int64)
        self.values = self._room

    def extend(self, more: Sequence[int]) -> None:
        start, end = len(self.values), len(self.values) + len(more)
        if end > len(self._room):
            self._room = np.empty(2 * end, np.int64)
            self._room[:start] = self.values
        self._room[start:end] = more
        self.values = self._room[:end]


class Lease:
    def __init__(self, opening: Opening) -> None:
        self.id = opening.lease
        self.sampling = sampling = opening.sampling
        self.prompt_length = opening.prompt_length
        self.score_from = opening.prompt_length if sampling.prompt_logprobs is None else opening.score_from
        self.tokens = list(opening.tokens)
        self.pages = IntBuffer()
        self.slot = opening.slot
        self.snapshot = opening.snapshot
        self.end: int | None = None  # of what is computed
        self.saves: list[tuple[int, int]] = []  # those that no row has reached yet
        self.constraint: Constraint | None = None
        self.may_draft = True
        self._max_length = opening.max_length
        self._has_ended = False
        self.fault: Fault | None = None
        self._draw = _first_draw(sampling)
        self._is_penalised = (self._draw.repetition, self._draw.presence, self._draw.frequency) != (1, 0, 0)
        self._seen: dict[int, int] = {}  # a token's place in the two arrays below
        self._seen_ids, self._seen_counts = IntBuffer(), IntBuffer()
        if self._is_penalised:
            self._see(opening.tokens if self._draw.repetition != 1 else opening.tokens[self.prompt_length :])
            places = [self._seen[token] for token in opening.tokens[self.prompt_length :]]
            np.add.at(self._seen_counts.values, np.array(places, np.int64), 1)

    @property
    def is_over(self) -> bool:
        """The host may have planned further rows, which compute nothing."""
        return self._has_ended or self.fault is not None

    @property
    def looks_back(self) -> bool:
        """Whether a draw depends on the values of the tokens before it."""
        return self._is_penalised or self.constraint is not None

    def start_of(self, row: Row) -> int:
        return row.start if self.end is None else self.end

    def extend(self, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        self.tokens += tokens
        self._has_ended = tokens[-1] in self.sampling.stop_token_ids or len(self.tokens) >= self._max_length
        if self._is_penalised:
            self._see(tokens)
            for token in tokens:
                self._seen_counts.values[self._seen[token]] += 1

    def draws(self, drafts: Sequence[int]) -> list[SamplingRow]:
        """Describe the pick after the log, and after each draft as if it were accepted.

        A grammar may end the list early, and leaves it empty if it has failed.
        """
        masks = self.constraint.masks(drafts) if self.constraint else [None] * (1 + len(drafts))
        draws = [self.draw(ahead) for ahead in range(len(masks))]
        for ahead, (draw, mask) in enumerate(zip(draws, masks, strict=True)):
            draw.mask = mask
            if ahead and self._is_penalised:
                draw.seen_ids, draw.seen_counts = _with_token(draws[ahead - 1], drafts[ahead - 1])
        return draws

    def draw(self, ahead: int) -> SamplingRow:
        """The pick so many tokens after the next, with the log's penalties. Valid until the log grows."""
        draw, position = copy.copy(self._draw), len(self.tokens) + ahead
        draw.key = noise_key(self.sampling.seed, position)
        if position - self.prompt_length >= self.sampling.min_tokens:
            draw.banned = draw.banned[:0]
        draw.seen_ids, draw.seen_counts = self._seen_ids.values, self._seen_counts.values
        return draw

    def scored_positions(self, start: int, end: int) -> range:
        """The prompt positions that want a score from the row `start` to `end`."""
        return range(max(start + 1, self.score_from), min(end + 1, self.prompt_length))

    def _see(self, tokens: Sequence[int]) -> None:
        new = [token for token in dict.fromkeys(tokens) if token not in self._seen]
        self._seen.update({token: place for place, token in enumerate(new, len(self._seen))})
        self._seen_ids.extend(new)
        self._seen_counts.extend([0] * len(new))


def _with_token(draw: SamplingRow, token: int) -> tuple[Ids, Ids]:
    is_same = draw.seen_ids == token
    if is_same.any():
        return draw.seen_ids, draw.seen_counts + is_same
    return np.append(draw.seen_ids, token), np.append(draw.seen_counts, 1)


def _first_draw(sampling: Sampling) -> SamplingRow:
    bias = dict(sampling.logit_bias)
    is_greedy = min(sampling.temperature, sampling.top_p) < _SMALLEST_FP32
    return SamplingRow(
        key=0,
        temperature=0.0 if is_greedy else sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition=min(max(sampling.repetition_penalty, 1 / _STRONGEST_REPETITION), _STRONGEST_REPETITION),
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        allowed=np.array(sampling.allowed_token_ids, np.int64),
        banned=np.array(sampling.stop_token_ids, np.int64),
        bias_ids=np.array(list(bias), np.int64),
        bias=np.array(list(bias.values()), np.float64),
    )
