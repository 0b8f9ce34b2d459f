"""The checks of the matmuls and the experts, at the shapes of one rank."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from ninelives.kernels.interface import Floats, Kernels
from ninelives.kernels.projections import ExpertBiases, Routing
from ninelives.kernels.reference.projections import route
from ninelives.selfcheck.noise import ROWS, Case, Results, noise
from ninelives.selfcheck.shapes import Call, distinct_calls, shallow
from ninelives.specs.device import is_on_cuda
from ninelives.specs.quantisation import CODE_BITS
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.quantised import Quantised, Weight

FEW_EXPERTS = 8  # at their real size; all of them are routed to at a small one

SMALL_SIZE = 128
# A row of logits is used only if its choice stands under so many changes of the bias, of about this size.
_NUDGES, _NUDGE, _SPARE_ROWS = 12, 1e-5, 8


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
        out_features = sum(weight.shape[0] for weight in call.weights)
        in_features = call.weights[0].shape[1]
        for rows in _row_counts(spec):
            has_residual = call.method == "linear" and rows == ROWS
            add = [kernels.upload(noise(rows, out_features))] if has_residual else []
            yield kernels.download(project(kernels.upload(noise(rows, in_features, seed=1)), *add))
        if (
            operation == "matmul"
            and call.method == "linear"
            and len(call.weights) == 1
            and not call.others[0]
        ):
            tokens = np.array([out_features - 1, 0, out_features // 2], np.int32)
            yield kernels.download(project.lookup(kernels.ids(kernels.send(tokens))))


def expert_inputs(call: Call, rows: int, count: int) -> list[Floats]:
    """Return x, logits for `count` experts, and a residual."""
    routing, activation, *_ = call.others
    hidden = call.weights[0].gate.shape[1]
    x = noise(rows, hidden, spread=4 if activation == "swiglu_oai" else 2)  # some gates then pass its limit
    # A sum that was much larger than the experts' part would hide an error in it.
    return [x, _clear_logits(routing, rows, count), noise(rows, hidden, seed=1, spread=0.06)]


def _clear_logits(routing: Routing, rows: int, count: int) -> Floats:
    """No rounding changes the experts that these choose, so both sides choose alike."""
    if routing.bias is None:
        return ((noise(rows, count).argsort(1) - count) / 4).astype(np.float32)
    logits = noise(rows + _SPARE_ROWS, count)
    nudged = (routing.bias + noise(count, seed=seed, spread=_NUDGE) for seed in range(_NUDGES))
    choices = np.sort(
        [route(torch.tensor(logits), routing._replace(bias=bias))[0].numpy() for bias in nudged]
    )
    return np.resize(logits[(choices == choices[0]).all((0, 2))], (rows, count))


def _experts(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    shape = spec.model.experts
    for call in distinct_calls(spec):
        if call.method == "experts":
            few = min(max(FEW_EXPERTS, shape.per_token), len(call.weights))
            absent = min(shape.count - len(call.weights), few) + max(shape.per_token - few, 0)
            yield from _route(kernels, spec, _among_fewer(call, few, absent), few + absent)
    if shape.count > FEW_EXPERTS or shape.groups > 1:
        small = replace(shallow(spec.model), hidden_size=SMALL_SIZE)
        small = replace(small, experts=replace(small.experts, width=SMALL_SIZE))
        calls = distinct_calls(replace(spec, model=small, rank=0, ranks=1, expert_parallel=False))
        yield from _route(
            kernels, spec, next(call for call in calls if call.method == "experts"), shape.count
        )


def _among_fewer(call: Call, held: int, absent: int) -> Call:
    """`absent` experts are other ranks', and lie on both sides of those that are held. All are one group."""
    routing, activation, _, biases = call.others
    bias, gains = (
        one if one is None else np.resize(one, held + absent) for one in (routing.bias, routing.gains)
    )
    routing = routing._replace(bias=bias, gains=gains, groups=1, top_groups=1)
    biases = biases and ExpertBiases(*(one[:held] for one in biases))
    return Call(call.method, call.weights[:held], (routing, activation, absent // 2, biases))


def _route(kernels: Kernels[Any], spec: WorkerSpec, call: Call, count: int) -> Results:
    experts = kernels.experts(call.weights, *call.others)
    for rows in _row_counts(spec):
        x, logits, add = map(kernels.upload, expert_inputs(call, rows, count))
        yield kernels.download(experts(x, logits, add))
        if rows == 1:
            yield kernels.download(experts(x, logits, None))


CASES: dict[str, Case] = {
    **{name: partial(_matmuls, name) for name in ("matmul", *(f"{one} matmul" for one in CODE_BITS))},
    "experts": _experts,
}
