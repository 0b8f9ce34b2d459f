"""The worker's copy of one lease: its log, its page table and what its penalties have seen."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ninelives.gpu.kernels.draw import Draw, Ids, noise_key
from ninelives.messages import Opening, Sampling

Fault = Literal["non-finite logits", "no token to pick"]

_SMALLEST_FP32 = float(np.finfo(np.float32).tiny)
# Already at this penalty the seen tokens are wholly preferred or shunned, and they keep their order.
_STRONGEST_REPETITION = 1e30


class Growing:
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
        self.pages = Growing()
        self.slot = opening.slot
        self.checkpoint = opening.checkpoint
        self.end: int | None = None  # of the last row
        self.fault: Fault | None = None
        self._draw = _first_draw(sampling)
        self._stops = self._draw.banned
        self._is_penalised = (self._draw.repetition, self._draw.presence, self._draw.frequency) != (1, 0, 0)
        self._seen: dict[int, int] = {}  # a token's place in the two arrays below
        self._seen_ids, self._seen_counts = Growing(), Growing()
        if self._is_penalised:
            self._see(opening.tokens if self._draw.repetition != 1 else opening.tokens[self.prompt_length :])
            places = [self._seen[token] for token in opening.tokens[self.prompt_length :]]
            np.add.at(self._seen_counts.values, np.array(places, np.int64), 1)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self._is_penalised:
            self._see((token,))
            self._seen_counts.values[self._seen[token]] += 1

    def next_draw(self) -> Draw:
        """Describe the pick of the token after the log. The result is valid until the log grows."""
        draw, position = self._draw, len(self.tokens)
        draw.key = noise_key(self.sampling.seed, position)
        may_stop = position - self.prompt_length >= self.sampling.min_tokens
        draw.banned = self._stops[:0] if may_stop else self._stops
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


def _first_draw(sampling: Sampling) -> Draw:
    bias = dict(sampling.logit_bias)
    is_greedy = min(sampling.temperature, sampling.top_p) < _SMALLEST_FP32
    return Draw(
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
