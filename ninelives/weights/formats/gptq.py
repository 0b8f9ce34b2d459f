"""GPTQ in 4 bits: codes packed along the inputs, and zero points packed along the outputs."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import (
    CheckpointFormat,
    Projection,
    check_int4_group,
    check_pattern,
    dummy_g_idx,
    patterns_for,
)
from ninelives.weights.layouts import finite
from ninelives.weights.quantised import INT4_PER_WORD, SYMMETRIC_ZERO, Quantised, centred_zeros, read_int4
from ninelives.weights.stored import Stored


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    modules_to_not_convert: list[str] | None = None
    dynamic: dict[str, Any] | None = None


class _Extras(msgspec.Struct):
    symmetric: bool
    zero_shift: int  # added to the stored zero points


class Gptq(CheckpointFormat):
    title = "GPTQ-Int4"
    flags = ("gptq", "gptq_marlin", "moe_wna16")

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        declared = msgspec.convert(config, _Config)
        layout = declared.checkpoint_format or declared.format or "gptq"
        if declared.bits != 4:
            raise StartupError(f"GPTQ weights of {declared.bits} bits are not supported; use 4 bits.")
        if layout not in ("gptq", "gptq_v2"):
            raise StartupError(f"The GPTQ format {layout} is not supported; use gptq or gptq_v2.")
        plain = [*(declared.modules_to_not_convert or ()), *([] if declared.lm_head else ["lm_head"])]
        return QuantSpec(
            method="gptq",
            pack_factor=INT4_PER_WORD,
            group_size=check_int4_group("GPTQ", declared.group_size),
            act_order=declared.desc_act,
            ignored=(*_excluded(declared), *patterns_for(plain)),
            extras=msgspec.json.encode(_Extras(declared.sym, int(layout == "gptq"))).decode(),
        )

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        shapes = _shapes(projection)
        g_idx_bytes = 4 * projection.in_features * projection.quant.act_order
        yield projection.codes("qweight", shapes["qweight"], "int32", "int4")
        yield projection.scales("scales", shapes["scales"], "float16", "int4")
        yield projection.other("qzeros", shapes["qzeros"], "int32")
        yield projection.other("g_idx", shapes["g_idx"], "int32", g_idx_bytes)

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}.qweight")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name = projection.name
        shapes = _shapes(projection)
        extras = projection.quant.read_extras(_Extras)

        def take_words(suffix: str) -> Stored:
            return checkpoint.take(f"{name}.{suffix}", *shapes[suffix], dtypes=["int32"])

        codes = take_words("qweight")
        scales = checkpoint.take(f"{name}.scales", *shapes["scales"], dtypes=["float16", "bfloat16"])
        scales = finite(f"{name}.scales", scales)
        qzeros, zeros = take_words("qzeros"), None
        if extras.symmetric:
            scales = scales.computed(
                scales.shape, scales.dtype, partial(_checked_scales, name, scales, qzeros)
            )
        else:
            zeros = qzeros.computed(scales.shape, "uint8", partial(_zero_points, qzeros, extras.zero_shift))
        has_g_idx = projection.quant.act_order or checkpoint.has(f"{name}.g_idx")
        if not projection.has_bias:
            _take_unused_bias(checkpoint, projection)
        return Quantised(
            name=name,
            code_type="int4",
            codes=codes,
            scales=scales,
            group_size=projection.group_size,
            zeros=zeros,
            g_idx=take_words("g_idx") if has_g_idx else None,
        )

    def dummy_values(
        self, quant: QuantSpec, tensor: Tensor, generator: np.random.Generator, count: int
    ) -> NDArray[Any]:
        if tensor.name.endswith("qzeros"):
            return centred_zeros(count, SYMMETRIC_ZERO - quant.read_extras(_Extras).zero_shift)
        return dummy_g_idx(quant, count)


def _shapes(projection: Projection) -> dict[str, tuple[int, ...]]:
    out_features, in_features, groups = projection.out_features, projection.in_features, projection.num_groups
    return {
        "qweight": (in_features // INT4_PER_WORD, out_features),
        "scales": (groups, out_features),
        "qzeros": (groups, cdiv(out_features, INT4_PER_WORD)),
        "g_idx": (in_features,),
    }


def _excluded(declared: _Config) -> list[str]:
    return [check_pattern(key.removeprefix("-:")) for key in declared.dynamic or () if key.startswith("-:")]


def _zero_points(qzeros: Stored, shift: int, groups: range, outputs: range) -> NDArray[np.uint8]:
    return (read_int4(qzeros, groups, outputs) + np.uint8(shift)) & np.uint8(15)


def _checked_scales(name: str, scales: Stored, qzeros: Stored, groups: range, outputs: range) -> NDArray[Any]:
    """Read a symmetric module's scales. Its stored zero points are only checked, beside them.

    Classic GPTQ stores each point less one. Qwen3.5's releases do not, and do not say so.
    """
    stored = read_int4(qzeros, groups, outputs)
    if stored[0, 0] not in (SYMMETRIC_ZERO - 1, SYMMETRIC_ZERO) or (stored != stored[0, 0]).any():
        raise StartupError(
            f"{name}.qzeros is not all 7 or all 8, although config.json says that sym is true."
        )
    return scales.part(groups, outputs).view()


def _take_unused_bias(checkpoint: Checkpoint, projection: Projection) -> None:
    """Some GPTQ tools give every module a bias, whether or not the model has one."""
    bias = f"{projection.name}.bias"
    if checkpoint.has(bias) and checkpoint.take(bias, projection.out_features).widened().any():
        raise StartupError(f"The tensor {bias} is not zero, but the model in config.json has no such bias.")


FORMAT = Gptq()
