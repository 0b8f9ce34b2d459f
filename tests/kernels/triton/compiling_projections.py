"""The matmul and expert launches that `compiling` builds."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from ninelives.kernels.lora import LoraShape
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.triton.routing import Router
from ninelives.kernels.triton.rowwise import fp8_of
from ninelives.specs.quantisation import PACK_FACTORS
from ninelives.weights.quantised import Quantised
from ninelives.weights.stored import CARRIERS
from tests.support.parity.weights import Held


def rows_of(kernels, *shape, dtype=None):
    return torch.empty(shape, dtype=dtype or kernels.dtype, device="meta")


def read(kernels, x):
    """Launch what is pending, as a product with FP8 weights would."""
    if kernels.context.has_fp8_arithmetic:
        fp8_of(kernels.context, x, 128)
    return kernels.as_tensor(x)


def weight(form, out_features, in_features, group=128):
    def held(dtype, *shape, value=0):
        return Held(Path(), 0, shape, dtype, np.broadcast_to(np.array(value, CARRIERS[dtype]), shape))

    if form == "bf16":
        return held("bfloat16", out_features, in_features)
    groups, make = -(-in_features // group), partial(Quantised, name=form, group_size=min(group, in_features))
    if form == "fp8":
        codes = held("float8_e4m3fn", out_features, in_features)
        scales = held("float32", groups, -(-out_features // 128))
        return make(code_type="fp8", codes=codes, scales=scales, block_rows=128, has_fp8_inputs=True)
    if form == "int8":
        codes, scales = held("int8", out_features, in_features), held("float32", 1, out_features)
        return make(code_type="int8", codes=codes, scales=scales, group_size=in_features)
    if form in ("nvfp4", "mxfp4"):
        size, dtype = PACK_FACTORS[form], "float8_e4m3fn" if form == "nvfp4" else "uint8"
        codes, scales = (
            held("int32", in_features // 8, out_features),
            held(dtype, in_features // size, out_features),
        )
        return make(code_type=form, codes=codes, scales=scales, group_size=size)
    inputs = np.arange(in_features)
    order = {"act-order": inputs % groups, "sliced": inputs**2 % groups}.get(form)
    return make(
        code_type="int4",
        codes=held("int32", in_features // 8, out_features),
        scales=held("float16", groups, out_features),
        zeros=None if form == "int4" else held("uint8", groups, out_features, value=7),
        g_idx=None if order is None else held("int32", in_features, value=order),
    )


def project(kernels, form, hidden, out_features, heights, activation="silu"):
    glu = kernels.glu([weight(form, out_features, hidden)] * 2, [], activation)
    down = kernels.linear([weight(form, hidden, out_features)], [])
    for rows in heights:
        down(glu(rows_of(kernels, rows, hidden)), rows_of(kernels, rows, hidden))


def adapt(kernels, hidden, out_features, heights, slots=4):
    """An MLP and an embedding with LoRA, whose gate takes an addend."""
    dtype = str(kernels.dtype).removeprefix("torch.")
    glu = kernels.glu([weight("fp8", out_features, hidden)] * 2, [], "silu")
    both, down, table = (
        kernels.lora(LoraShape(inputs, parts, slots, 64, dtype))
        for inputs, parts in ((hidden, (out_features,) * 2), (out_features, (hidden,)), (151936, (hidden,)))
    )
    for rows in heights:
        x, ids = rows_of(kernels, rows, hidden), rows_of(kernels, rows, dtype=torch.int32)
        table.lookup(kernels.ids(ids), ids, down(glu(x, both(x, ids)), ids, x))


def mix(
    kernels,
    form,
    hidden,
    out_features,
    count,
    top_k,
    heights,
    group=128,
    scoring="softmax",
    activation="silu",
):
    """A few experts are held, since their number changes no kernel."""
    expert = Expert(*[weight(form, out_features, hidden)] * 2, weight(form, hidden, out_features, group))
    experts = kernels.experts([expert] * 2, Routing(top_k, scoring, True), activation)
    for rows in heights:
        experts(rows_of(kernels, rows, hidden), rows_of(kernels, rows, count), rows_of(kernels, rows, hidden))


def gelu_and_sigmoid(kernels):
    """cuBLAS leaves the activation to a launch of its own."""
    project(kernels, "bf16", 4096, 1024, [1], "gelu_tanh")
    mix(kernels, "bf16", 4096, 1408, 128, 8, [1], scoring="sigmoid", activation="gelu_tanh")


def gpt_oss(kernels, heights=(1, 4096)):
    expert, biases = (
        Expert(*[weight("mxfp4", 2880, 2880)] * 3),
        ExpertBiases(*np.zeros((3, 2, 2880), np.float32)),
    )
    experts = kernels.experts([expert] * 2, Routing(4, "softmax", True, 128), "swiglu_oai", 0, biases)
    for rows in heights:
        experts(rows_of(kernels, rows, 2880), rows_of(kernels, rows, 128), None)


def new_codes(kernels):
    """Beside gpt-oss's experts, the other code types, and the widest choice by groups."""
    gpt_oss(kernels, [1])
    for form, rows in (("nvfp4", 2048), ("int8", 1)):
        kernels.linear([weight(form, 4096, 12288)], [])(rows_of(kernels, rows, 12288))
    by_expert = np.ones(512, np.float32)
    router = Router(kernels.context, Routing(10, "sigmoid", True, 512, by_expert, by_expert, 8, 4))
    router.choose(rows_of(kernels, 1, 512), range(512))
