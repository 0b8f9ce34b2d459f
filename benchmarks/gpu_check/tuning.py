"""A first start tunes the kernels, `ninelives plan` shows the choices, and a second start takes them."""

from functools import partial
from typing import Any

import msgspec

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Checks, Figures, Options, require
from benchmarks.gpu_check.server import Served, logged_lines
from ninelives.bench.workloads import Workload

LIMIT_S = 60.0
TUNED = "tuned the kernels"
_TRAFFIC = Workload("traffic", requests=8, concurrency=8, prompt=100, output=8)


class _Choice(msgspec.Struct):
    operation: str
    shape: str
    rows: int
    kernel: str
    layout: str
    time_ns: int


def checks(options: Options) -> Checks:
    is_tuned = options.kernels != "cpu"
    # Another stage may have tuned this model. The cpu kernels keep their cache, or they would compile again.
    variables = {"NINELIVES_CACHE_DIR": str(options.place("cache/tuning"))} if is_tuned else {}
    first, second = (
        Served(label, models.DENSE, options, variables, tuning_time_limit=LIMIT_S, warm_spare=False)
        for label in ("tuning-first", "tuning-second")
    )
    return {
        "a first start tunes": partial(_start, first, int(is_tuned)),
        "plan shows the choices": lambda: summarise_choices(first.plan(), is_tuned),
        "a second start does not tune": partial(_start, second, 0),
    }


def _start(served: Served, tunings: int) -> Figures:
    figures = served.start()
    try:
        served.speed(_TRAFFIC, 1)
    finally:
        served.stop()
    count = len(logged_lines(served.log_path, TUNED))
    require(count == tunings, f"{served.log_path.name} has {TUNED!r} {count} times, and not {tunings}")
    return figures


def summarise_choices(plan: dict[str, Any], is_tuned: bool) -> Figures:
    choices = msgspec.convert(plan.get("choices", []), list[_Choice])
    require(bool(choices) == is_tuned, f"the plan has {len(choices)} choices")
    return {"choices": len(choices), "kernels": sorted({one.kernel for one in choices})}
