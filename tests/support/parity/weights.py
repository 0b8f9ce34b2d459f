"""Made-up weights that lie in memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.tensors import StoredDtype
from ninelives.weights.quantised import Fp8, Int4, Weight
from ninelives.weights.stored import CARRIERS, Stored
from tests.support.parity.trial import Trial


@dataclass(frozen=True, slots=True)
class Held(Stored):
    """A tensor that lies in memory."""

    values: NDArray[Any]

    def view(self) -> NDArray[Any]:
        return self.values


def stored(trial: Trial, values: NDArray[Any], dtype: StoredDtype | None = None) -> Stored:
    dtype = dtype or trial.dtype
    narrow = torch.from_numpy(values).to(getattr(torch, dtype))
    return Held(Path(), 0, values.shape, dtype, narrow.view(torch.uint8).numpy().view(CARRIERS[dtype]))


def weight(trial: Trial, form: str, out_features: int, in_features: int, group_size: int = 128) -> Weight:
    """`form` is plain, narrow (bfloat16), fp8, int4, asymmetric, act-order or sliced act-order."""
    if form in ("plain", "narrow"):
        return stored(
            trial,
            trial.noise(out_features, in_features, spread=in_features**-0.5),
            "bfloat16" if form == "narrow" else None,
        )
    if form == "fp8":
        quant = QuantSpec(method="fp8", block_rows=24, group_size=group_size)
        codes = stored(
            trial, trial.noise(out_features, in_features, spread=100).clip(-448, 448), "float8_e4m3fn"
        )
        sizes = (math.ceil(out_features / 24), math.ceil(in_features / quant.group_for(in_features)))
        return Fp8(quant, codes, stored(trial, _scales(trial, sizes, 100 * in_features**0.5), "float32"))
    quant = QuantSpec(method="gptq", group_size=group_size, symmetric=form == "int4", zero_shift=1)
    groups = trial.rng.permutation(in_features) // quant.group_for(in_features)
    count = int(groups.max()) + 1
    if form == "sliced act-order":  # a rank's inputs fall unevenly into the whole matrix's groups
        groups, count = trial.rng.integers(0, 2 * count, in_features), 2 * count
    words, zeros = (
        trial.rng.integers(-(2**31), 2**31, sizes)
        for sizes in ((in_features // 8, out_features), (count, -(-out_features // 8)))
    )
    return Int4(
        form,
        quant,
        stored(trial, words, "int32"),
        stored(trial, _scales(trial, (count, out_features), 7 * in_features**0.5), "float16"),
        stored(trial, np.full_like(zeros, 0x77777777) if quant.symmetric else zeros, "int32"),
        stored(trial, groups, "int32") if form.endswith("act-order") else None,
    )


def _scales(trial: Trial, shape: tuple[int, int], divisor: float) -> NDArray[np.float64]:
    return trial.rng.uniform(0.3, 1.7, shape) / divisor
