"""Made-up weights that lie in memory."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ninelives.specs.quantisation import PACK_FACTORS, CodeType
from ninelives.specs.tensors import StoredDtype
from ninelives.weights.quantised import Quantised, Weight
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
    """`form` is a code type, or a variant that is named below.

    Those are plain, narrow (bfloat16), fp8 by output, w8a8, asymmetric, blocks, and (sliced) act-order.
    """
    if form in ("nvfp4", "mxfp4"):
        return _fp4(trial, form, out_features, in_features)
    if form in ("plain", "narrow"):
        return stored(
            trial,
            trial.noise(out_features, in_features, spread=in_features**-0.5),
            "bfloat16" if form == "narrow" else None,
        )
    size = in_features if group_size < 0 else min(group_size, in_features)
    count, make = math.ceil(in_features / size), partial(Quantised, name=form, group_size=size)
    if form == "int8":
        codes = stored(trial, trial.rng.integers(-128, 128, (out_features, in_features)), "int8")
        scales = _scales(trial, (count, out_features), 74 * in_features**0.5)
        return make(code_type="int8", codes=codes, scales=stored(trial, scales, "float32"))
    if form in ("fp8", "fp8 by output", "w8a8"):
        rows = 1 if form == "fp8 by output" else 128 if form == "w8a8" and out_features % 128 == 0 else 24
        values = trial.noise(out_features, in_features, spread=100).clip(-448, 448)
        scales = _scales(trial, (count, math.ceil(out_features / rows)), 100 * in_features**0.5)
        codes = stored(trial, values, "float8_e4m3fn")
        return make(
            code_type="fp8",
            codes=codes,
            scales=stored(trial, scales, "float32"),
            block_rows=rows,
            has_fp8_inputs=form == "w8a8",
        )
    groups = trial.rng.permutation(in_features) // size
    if form == "sliced act-order":  # a rank's inputs fall unevenly into the whole matrix's groups
        groups, count = trial.rng.integers(0, 2 * count, in_features), 2 * count
    block_rows = 6 if form == "blocks" else 1
    blocks = (count, math.ceil(out_features / block_rows))
    scales = _scales(trial, blocks, 7 * in_features**0.5)
    return make(
        code_type="int4",
        codes=stored(trial, trial.rng.integers(-(2**31), 2**31, (in_features // 8, out_features)), "int32"),
        scales=stored(trial, scales, "float32" if form == "blocks" else "float16"),
        block_rows=block_rows,
        zeros=None if form == "int4" else stored(trial, trial.rng.integers(0, 16, blocks), "uint8"),
        g_idx=stored(trial, groups, "int32") if form.endswith("act-order") else None,
    )


def _fp4(trial: Trial, form: CodeType, out_features: int, in_features: int) -> Quantised:
    words, group_size = (
        trial.rng.integers(-(2**31), 2**31, (in_features // 8, out_features)),
        PACK_FACTORS[form],
    )
    make = partial(
        Quantised, name=form, code_type=form, codes=stored(trial, words, "int32"), group_size=group_size
    )
    scales = _scales(trial, (math.ceil(in_features / group_size), out_features), 3 * in_features**0.5)
    if form == "mxfp4":
        return make(scales=stored(trial, np.log2(scales).round() + 127, "uint8"))
    global_scale = float(scales.max()) / trial.rng.uniform(100, 448)
    return make(scales=stored(trial, scales / global_scale, "float8_e4m3fn"), global_scale=global_scale)


def _scales(trial: Trial, shape: tuple[int, int], divisor: float) -> NDArray[np.float64]:
    return trial.rng.uniform(0.3, 1.7, shape) / divisor
