"""Round numbers for the axes of charts."""

import math


def round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, ... that is no less than `least`."""
    if least <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= least)


def ticks(largest: float) -> list[float]:
    """About five marks, from zero to a little past `largest`."""
    step = round_step(largest / 4)
    return [step * index for index in range(max(1, math.ceil(1.05 * largest / step)) + 1)]
