"""The check of the LoRA kernel, and of the projections that take its result, at the shapes of one rank."""

from typing import Any

import numpy as np

from ninelives.kernels.interface import Kernels
from ninelives.kernels.lora import Lora, LoraShape
from ninelives.selfcheck.noise import ROWS, Results, noise
from ninelives.selfcheck.shapes import distinct_calls
from ninelives.specs.lora import LoraSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.stored import narrow

_SLOTS = np.resize(np.array([0, 0, -1, 1, 1, 1, 0, -1], np.int32), ROWS)


def lora(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    if spec.lora is None:
        return
    slots = kernels.send(np.minimum(_SLOTS, spec.lora.slots - 1))
    for call in distinct_calls(spec):
        if call.method == "experts":
            continue
        parts = tuple(weight.shape[0] for weight in call.weights)
        in_features = call.weights[0].shape[1]
        factors = _filled(kernels, spec.lora, in_features, parts)
        x = kernels.upload(noise(ROWS, in_features))
        yield kernels.download(factors(x, slots, kernels.upload(noise(ROWS, sum(parts), seed=1))))
        if call.method == "glu":
            yield kernels.download(kernels.glu(call.weights, *call.others)(x, factors(x, slots)))
    vocab, hidden = spec.model.vocab_size, spec.model.hidden_size
    tokens = kernels.ids(kernels.send(np.linspace(-1, vocab - 1, ROWS).astype(np.int32)))
    table = _filled(kernels, spec.lora, vocab, (hidden,), spread=1.0)
    yield kernels.download(table.lookup(tokens, slots, kernels.upload(noise(ROWS, hidden))))


def _filled(
    kernels: Kernels[Any], spec: LoraSpec, in_features: int, parts: tuple[int, ...], spread: float = 0.0
) -> Lora[Any]:
    """The first slot has the largest rank, and the second a smaller one in its last part alone."""
    factors = kernels.lora(LoraShape(in_features, parts, spec.slots, spec.rank, spec.dtype))
    wanted = [(0, part, spec.rank) for part in range(len(parts))] + [(1, len(parts) - 1, cdiv(spec.rank, 3))]
    for slot, part, rank in wanted:
        if slot < spec.slots:
            a = noise(rank, in_features, seed=part, spread=spread or in_features**-0.5)
            b = noise(parts[part], rank, seed=part, spread=rank**-0.5)
            factors.write(slot, part, narrow(a, spec.dtype), narrow(b, spec.dtype), 0.5 + slot)
    return factors
