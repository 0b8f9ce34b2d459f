"""Made-up weights of each code type, with scales by group, by output or by tensor."""

import numpy as np

from ninelives.specs.quantisation import PACK_FACTORS
from ninelives.weights.quantised import Quantised, pack_int4
from tests.support.parity.weights import stored, weight

FP4_TYPES = ("nvfp4", "mxfp4")


def quantised(trial, form, out_features, in_features):
    """`form` is plain, an FP4 type, or another code type and "by group", "by output" or "by tensor"."""
    rng, (code_type, _, sharing) = trial.rng, form.partition(" by ")
    if form == "plain":
        return weight(trial, form, out_features, in_features)
    if form in FP4_TYPES:
        blocks = (in_features // PACK_FACTORS[form], out_features)
        octets = rng.integers(*((0x50, 0x7F) if form == "nvfp4" else (118, 123)), blocks)
        global_scale = rng.uniform(0.5, 2) / (400 * in_features**0.5) if form == "nvfp4" else 1.0
        return fp4(trial, form, rng.integers(16, size=(in_features, out_features)), octets, global_scale)
    group_size = 32 if sharing == "group" else in_features
    block_rows = out_features if sharing == "tensor" else 1
    blocks = (-(-in_features // group_size), out_features // block_rows)
    if code_type == "int4":
        codes = stored(trial, pack_int4(rng.integers(16, size=(in_features, out_features))), "int32")
    else:
        values = rng.integers(-128, 128, (out_features, in_features)).astype(np.float32)
        codes = stored(trial, values, "int8" if code_type == "int8" else "float8_e4m3fn")
    scales = rng.uniform(0.3, 1.7, blocks) / (7 if code_type == "int4" else 74) / in_features**0.5
    return Quantised(
        name=form,
        code_type=code_type,
        codes=codes,
        scales=stored(trial, scales, "float32"),
        group_size=group_size,
        block_rows=block_rows,
        zeros=stored(trial, rng.integers(16, size=blocks), "uint8") if code_type == "int4" else None,
    )


def fp4(trial, code_type, codes, octets, global_scale=1.0):
    """`codes` are [in_features, out_features]."""
    scales = stored(trial, octets, "uint8")
    if code_type == "nvfp4":
        scales = type(scales)(scales.path, 0, scales.shape, "float8_e4m3fn", scales.values)
    return Quantised(
        name=code_type,
        code_type=code_type,
        codes=stored(trial, pack_int4(codes), "int32"),
        scales=scales,
        group_size=PACK_FACTORS[code_type],
        global_scale=global_scale,
    )
