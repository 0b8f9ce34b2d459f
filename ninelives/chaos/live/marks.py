"""How a request asks the harness's worker for a fault. To any other worker a mark is a plain logit bias."""

from typing import Literal, NamedTuple, get_args

from ninelives.messages.steps import Sampling

FaultType = Literal[
    "segfault", "hang", "raise", "sigkill", "non-finite", "out of memory", "rank out of memory"
]
FAULT_TYPES: tuple[FaultType, ...] = get_args(FaultType)

# Every bias here rules the token out, so a request answers alike with a mark or with NO_FAULT.
_TOKEN = 7
_FIRST_BIAS = 64
_AMOUNTS = 1024
NO_FAULT = {"logit_bias": {str(_TOKEN): -100.0}}


class Mark(NamedTuple):
    """`amount` is how many tokens come out first or, where memory runs out, the largest step that fits."""

    fault_type: FaultType
    amount: int = 0

    def fields(self) -> dict[str, dict[str, float]]:
        bias = _FIRST_BIAS + FAULT_TYPES.index(self.fault_type) + self.amount / _AMOUNTS
        return {"logit_bias": {str(_TOKEN): -bias}}


def read_mark(sampling: Sampling) -> Mark | None:
    index, fraction = divmod(-dict(sampling.logit_bias).get(_TOKEN, 0.0) - _FIRST_BIAS, 1)
    return (
        Mark(FAULT_TYPES[int(index)], round(fraction * _AMOUNTS)) if 0 <= index < len(FAULT_TYPES) else None
    )
