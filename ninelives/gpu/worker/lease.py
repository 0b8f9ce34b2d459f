"""What the worker keeps of one lease in Python. Its log and its settings are on the device, at its seat."""

import math
from concurrent.futures import Future

import numpy as np

from ninelives.gpu.worker.constraint import Constraint
from ninelives.kernels.buffers import NewLease
from ninelives.kernels.draw import SamplingRow
from ninelives.messages.steps import Fault, Opening

_SMALLEST_FP32 = float(np.finfo(np.float32).tiny)
# Already at this penalty the seen tokens are wholly preferred or shunned, and they keep their order.
_STRONGEST_REPETITION = 1e30


class Lease:
    __slots__ = (
        "capacity",
        "constraint",
        "ended_at",
        "fault",
        "length",
        "logprobs",
        "max_length",
        "opening",
        "pages",
        "pending",
        "saves",
        "score_until",
        "seat",
        "slack",
        "slot",
        "spoilt_from",
        "start",
        "stops",
        "window_pages",
    )

    def __init__(self, opening: Opening) -> None:
        sampling = opening.sampling
        self.opening = opening
        self.seat = -1  # until its first row
        self.slot = opening.slot
        self.stops = frozenset(sampling.stop_token_ids)
        self.max_length = opening.max_length
        self.logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        is_scored = sampling.prompt_logprobs is not None and opening.score_from < opening.prompt_length
        self.score_until = opening.prompt_length - 1 if is_scored else 0  # later rows score no prompt token
        self.pages: list[int] = []
        self.capacity = 0  # the positions that those hold
        self.window_pages: list[int] = []  # all that it has had
        self.saves: list[tuple[int, int]] = []  # those that no collected row has reached
        self.constraint: Future[Constraint] | None = None

        # As of the last step that was launched:
        self.start = -1  # of the next row, if no draft in flight is accepted
        self.slack = 0  # the drafts in flight
        self.pending = 0  # tokens of the log from `start` on

        # As of the last step that was collected:
        self.length = len(opening.tokens)  # of the log
        self.fault: Fault | None = None
        self.spoilt_from: int | None = None  # see `RowResult`
        self.ended_at = math.inf  # the launch that ended its log, or failed

    @property
    def is_over(self) -> bool:
        """The host may have planned further rows, which give nothing."""
        return self.ended_at < math.inf

    def take_seat(self, seat: int, start: int) -> NewLease:
        opening = self.opening
        self.seat = seat
        self.start = start
        self.pending = len(opening.tokens) - start
        return NewLease(seat, opening.tokens, opening.prompt_length, start, _sampling_row(opening))

    def scored_positions(self, start: int, end: int) -> range:
        """The prompt positions that want a score from the row `start` to `end`."""
        return range(max(start + 1, self.opening.score_from), min(end, self.score_until) + 1)


def _sampling_row(opening: Opening) -> SamplingRow:
    sampling = opening.sampling
    is_greedy = min(sampling.temperature, sampling.top_p) < _SMALLEST_FP32
    return SamplingRow(
        seed=sampling.seed,
        temperature=0.0 if is_greedy else sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition=min(max(sampling.repetition_penalty, 1 / _STRONGEST_REPETITION), _STRONGEST_REPETITION),
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        allowed=sampling.allowed_token_ids,
        bias=dict(sampling.logit_bias),
        stops=sampling.stop_token_ids,
        min_length=opening.prompt_length + sampling.min_tokens if sampling.stop_token_ids else 0,
    )
