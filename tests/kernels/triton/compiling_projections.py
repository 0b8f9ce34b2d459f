"""The matmul and expert launches that `compiling` builds."""

from pathlib import Path

import numpy as np
import torch

from ninelives.kernels.projections import Expert
from ninelives.specs.quantisation import QuantSpec
from ninelives.weights.quantised import Fp8, Int4
from ninelives.weights.stored import CARRIERS
from tests.support.parity.weights import Held


def rows_of(kernels, *shape, dtype=None):
    return torch.empty(shape, dtype=dtype or kernels.dtype, device="meta")


def weight(form, out_features, in_features, group=128):
    def held(dtype, *shape, value=0):
        return Held(Path(), 0, shape, dtype, np.broadcast_to(np.array(value, CARRIERS[dtype]), shape))

    if form == "bf16":
        return held("bfloat16", out_features, in_features)
    groups = -(-in_features // group)
    if form == "fp8":
        quant = QuantSpec(method="fp8", block_rows=128, group_size=group)
        return Fp8(
            quant,
            held("float8_e4m3fn", out_features, in_features),
            held("float32", -(-out_features // 128), groups),
        )
    order = {
        "act-order": np.arange(in_features) % groups,
        "sliced": np.arange(in_features) ** 2 % groups,
    }.get(form)
    return Int4(
        form,
        QuantSpec(method="gptq", group_size=group, symmetric=form == "int4"),
        held("int32", in_features // 8, out_features),
        held("float16", groups, out_features),
        held("int32", groups, out_features // 8, value=0x77777777),
        None if order is None else held("int32", in_features, value=order),
    )


def project(kernels, form, hidden, out_features, heights):
    swiglu = kernels.swiglu([weight(form, out_features, hidden)] * 2, [])
    down = kernels.linear([weight(form, hidden, out_features)], [])
    for rows in heights:
        down(swiglu(rows_of(kernels, rows, hidden)), rows_of(kernels, rows, hidden))


def mix(kernels, form, hidden, out_features, count, top_k, heights, group=128):
    """A few experts are held, since their number changes no kernel."""
    expert = Expert(*[weight(form, out_features, hidden)] * 2, weight(form, hidden, out_features, group))
    experts = kernels.experts([expert] * 2, top_k, True)
    for rows in heights:
        experts(rows_of(kernels, rows, hidden), rows_of(kernels, rows, count), rows_of(kernels, rows, hidden))
