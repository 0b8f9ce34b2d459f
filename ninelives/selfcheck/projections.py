"""The checks of the matmuls and the experts, at the shapes of one rank."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from ninelives.kernels.interface import Kernels
from ninelives.selfcheck.noise import ROWS, Case, Results, noise
from ninelives.selfcheck.shapes import Call, distinct_calls
from ninelives.specs.device import is_on_cuda
from ninelives.specs.quantisation import CODE_BITS
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.quantised import Quantised, Weight

FEW_EXPERTS = 8  # at their real size; all of them are routed to at a small one

SMALL_SIZE = 128


def matmul_operation(weights: Sequence[Weight]) -> str:
    """A stack of several types goes by its narrowest."""
    code_types = [weight.code_type for weight in weights if isinstance(weight, Quantised)]
    return f"{min(code_types, key=CODE_BITS.__getitem__)} matmul" if code_types else "matmul"


def _row_counts(spec: WorkerSpec) -> tuple[int, ...]:
    """A GPU picks its tiles by the number of rows. These reach most of them, and tuning checks the rest."""
    return (1, 5, ROWS, 70, 300) if is_on_cuda(spec.kernels) else (1, ROWS)


def _matmuls(operation: str, kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    for call in distinct_calls(spec):
        if call.method == "experts" or matmul_operation(call.weights) != operation:
            continue
        project = getattr(kernels, call.method)(call.weights, *call.others)
        out_features, in_features = sum(weight.shape[0] for weight in call.weights), call.weights[0].shape[1]
        for rows in _row_counts(spec):
            add = (
                [kernels.upload(noise(rows, out_features))]
                if call.method == "linear" and rows == ROWS
                else []
            )
            yield kernels.download(project(kernels.upload(noise(rows, in_features, seed=1)), *add))
        if (
            operation == "matmul"
            and call.method == "linear"
            and len(call.weights) == 1
            and not call.others[0]
        ):
            yield kernels.download(
                project.lookup(
                    kernels.ids(kernels.send(np.array([out_features - 1, 0, out_features // 2], np.int32)))
                )
            )


def _experts(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    shape = spec.model.experts
    for call in distinct_calls(spec):
        if call.method == "experts":
            few = call.weights[: max(FEW_EXPERTS, shape.per_token)]
            absent = min(shape.count - len(call.weights), len(few)) + max(shape.per_token - len(few), 0)
            yield from _route(kernels, spec, call._replace(weights=few), absent)
    if shape.count > FEW_EXPERTS:
        small = replace(spec.model, hidden_size=SMALL_SIZE, experts=replace(shape, width=SMALL_SIZE))
        calls = distinct_calls(replace(spec, model=small, rank=0, ranks=1, expert_parallel=False))
        yield from _route(kernels, spec, next(call for call in calls if call.method == "experts"), 0)


def _route(kernels: Kernels[Any], spec: WorkerSpec, call: Call, absent: int) -> Results:
    """`absent` experts are other ranks', and lie on both sides of those that are held."""
    routing, activation, _ = call.others
    experts = kernels.experts(call.weights, routing, activation, absent // 2)
    count, hidden = len(call.weights) + absent, call.weights[0].gate.shape[1]
    for rows in _row_counts(spec):
        # No two logits of a row tie, even in bfloat16, so both sides choose alike.
        logits = ((noise(rows, count).argsort(1) - count // 2) / 4).astype(np.float32)
        # A sum that was much larger than the experts' part would hide an error in it.
        inputs = (noise(rows, hidden, spread=2), logits, noise(rows, hidden, seed=1, spread=0.06))
        yield kernels.download(experts(*map(kernels.upload, inputs)))


CASES: dict[str, Case] = {
    **{name: partial(_matmuls, name) for name in ("matmul", *(f"{one} matmul" for one in CODE_BITS))},
    "experts": _experts,
}
