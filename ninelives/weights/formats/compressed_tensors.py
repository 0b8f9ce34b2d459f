"""compressed-tensors: FP8, int8, int4, NVFP4 and MXFP4, each for the modules that a group targets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import CODE_BITS, PACK_FACTORS, CodeType, QuantSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.tensors import StoredDtype, Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import (
    DUMMY_GLOBAL_SCALE,
    CheckpointFormat,
    Projection,
    check_block,
    check_pattern,
    dummy_g_idx,
)
from ninelives.weights.layouts import finite, forecast_fp4, read_scalar, take_bytes, take_fp4
from ninelives.weights.quantised import CODE_DTYPES, INT4_PER_WORD, Quantised, centred_zeros, read_int4
from ninelives.weights.stored import CARRIERS, Stored

_PACKED = "pack-quantized"
_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", _PACKED, "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)  # fmt: skip
_STRATEGIES: dict[CodeType, tuple[str, ...]] = {
    "fp8": ("tensor", "channel", "group", "block"),
    "int8": ("tensor", "channel", "group"),
    "int4": ("channel", "group"),
    "nvfp4": ("tensor_group",),
    "mxfp4": ("group",),
}


class _Args(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Args | None = None
    input_activations: _Args | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class _Extras(msgspec.Struct):
    code_type: CodeType
    is_packed: bool  # integers, in words of 32 bits
    is_by_tensor: bool
    has_zeros: bool
    input_scale: str | None  # its suffix, if the activations have one


class CompressedTensors(CheckpointFormat):
    title = "compressed-tensors"
    flags = ("compressed-tensors",)

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec | None:
        declared = msgspec.convert(config, _Config)
        if (sparse := (declared.sparsity_config or {}).get("format", "dense")) != "dense":
            raise StartupError(f"Sparse weights ({sparse}) are not supported; use a dense checkpoint.")
        if (declared.transform_config or {}).get("config_groups"):
            raise StartupError(
                "Weights with a transform_config, such as a Hadamard rotation, are not supported; "
                "use a checkpoint without one."
            )
        groups = [
            (_scheme(group.weights, group.input_activations, group.format or declared.format), group.targets)
            for group in (declared.config_groups or {}).values()
            if group.weights  # the others quantise only activations
        ]
        if any("Embedding" in targets for _, targets in groups):
            raise StartupError("A quantised embedding is not supported; use a checkpoint with a plain one.")
        # A module's own name counts before a pattern, and that before a class, whichever group has them.
        schemes = [
            replace(scheme, targets=patterns)
            for patterns_of in (_names, _regexes, _classes)
            for scheme, targets in groups
            if (patterns := patterns_of(targets))
        ]
        ignore = declared.ignore or []
        return QuantSpec.of_schemes(schemes, (*_names(ignore), *_regexes(ignore))) if schemes else None

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        extras = projection.quant.read_extras(_Extras)
        if extras.code_type in ("nvfp4", "mxfp4"):
            yield from forecast_fp4(projection, extras.code_type, "weight_packed")
        else:
            yield from _forecast_codes(projection, extras)
            scales = (1,) if extras.is_by_tensor else projection.blocks
            yield projection.scales("weight_scale", scales, "bfloat16", extras.code_type)
        if extras.code_type == "nvfp4":
            yield projection.other("weight_global_scale", (1,), "float32")
        if extras.input_scale:
            dtype: StoredDtype = "bfloat16" if extras.input_scale == "input_scale" else "float32"
            yield projection.other(extras.input_scale, (1,), dtype)

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}.weight_scale") or checkpoint.has(f"{module}.weight_packed")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name, extras = projection.name, projection.quant.read_extras(_Extras)
        checkpoint.drop(f"{name}.weight_shape")  # the codes' own shape is checked
        if not extras.has_zeros:
            _take_unused_zeros(checkpoint, f"{name}.weight_zero_point")
        g_idx = _take_g_idx(checkpoint, projection, extras)
        match extras.code_type:
            case "int4":
                return _take_int4(checkpoint, projection, extras, g_idx)
            case "mxfp4":
                return take_fp4(checkpoint, projection, "mxfp4", "weight_packed")
            case "nvfp4":  # the global scale divides here, and multiplies in ModelOpt
                global_scale = 1 / read_scalar(checkpoint, f"{name}.weight_global_scale")
                return take_fp4(checkpoint, projection, "nvfp4", "weight_packed", global_scale)
        if extras.is_packed:
            codes = _take_packed_int8(checkpoint, projection)
        else:
            codes = checkpoint.take(
                f"{name}.weight", *projection.shape, dtypes=[CODE_DTYPES[extras.code_type]]
            )
        return take_bytes(checkpoint, projection, codes, "weight_scale")

    def dummy_values(
        self, quant: QuantSpec, tensor: Tensor, generator: np.random.Generator, count: int
    ) -> NDArray[Any]:
        match tensor.name.rpartition(".")[2]:
            case "weight_global_scale":
                return np.full(count, 1 / DUMMY_GLOBAL_SCALE, np.float32)
            case "weight_zero_point":
                return centred_zeros(count)
            case "weight_g_idx":
                return dummy_g_idx(quant, count)
        return super().dummy_values(quant, tensor, generator, count)


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _names(targets: Sequence[str]) -> tuple[str, ...]:
    names = [re.escape(one) for one in targets if not one.startswith("re:") and not _is_class(one)]
    return (f"({'|'.join(names)})$",) if names else ()


def _regexes(targets: Sequence[str]) -> tuple[str, ...]:
    return tuple(check_pattern(one.removeprefix("re:")) for one in targets if one.startswith("re:"))


def _classes(targets: Sequence[str]) -> tuple[str, ...]:
    """Only projections are asked about, and each is a `Linear` or a model's own kind of one."""
    return ("",) if any(map(_is_class, targets)) else ()


def _scheme(weights: _Args, inputs: _Args | None, layout: str | None) -> QuantSpec:
    if layout not in _FORMATS:
        raise StartupError(
            f"The compressed-tensors format {layout} is not supported; use {', '.join(_FORMATS)}."
        )
    code_type, size = _code_type(weights, layout), weights.group_size
    strategy = (weights.strategy or {None: "tensor", -1: "channel"}.get(size, "group")).lower()
    if strategy not in _STRATEGIES[code_type]:
        raise StartupError(
            f"{code_type} weights with the strategy {strategy} are not supported; "
            f"use {' or '.join(_STRATEGIES[code_type])}."
        )
    act_order = weights.actorder in (True, "group", "dynamic") and strategy == "group"
    if code_type != "int4" and (act_order or not weights.symmetric):
        raise StartupError(f"{code_type} weights must be symmetric, and have no actorder of groups.")
    block_rows, group_size, factor = 1, -1, PACK_FACTORS[code_type]
    if strategy == "block":
        block_rows, group_size = check_block(weights.block_structure or (0, 0))
    elif strategy.endswith("group"):
        if not size or size < 0 or size % factor:
            raise StartupError(
                f"{code_type} in groups of {size} is not supported; use a multiple of {factor}."
            )
        group_size = size
    extras = _Extras(
        code_type, layout == _PACKED, strategy == "tensor", not weights.symmetric, _suffix(inputs)
    )
    is_dynamic_fp8 = inputs and (inputs.type, inputs.num_bits, inputs.dynamic) == ("float", 8, True)
    return QuantSpec(
        method="compressed_tensors",
        pack_factor=factor,
        group_size=group_size,
        block_rows=block_rows,
        act_order=act_order,
        has_fp8_inputs=strategy == "block" and bool(is_dynamic_fp8),
        extras=msgspec.json.encode(extras).decode(),
    )


def _code_type(weights: _Args, layout: str) -> CodeType:
    match weights.type.lower(), weights.num_bits, weights.group_size:
        case "float", 8, _ if _PACKED not in layout:
            return "fp8"
        case "float", 4, 16:
            return "nvfp4"
        case "float", 4, 32:
            return "mxfp4"
        case "int", 4, _ if layout == _PACKED:
            return "int4"
        case "int", bits, _ if bits == 8 or (0 < bits < 8 and layout != _PACKED):  # a byte holds each
            return "int8"
    raise StartupError(
        f"{weights.type} weights of {weights.num_bits} bits in {layout} are not supported; "
        "use FP8, int8, int4, NVFP4 in groups of 16 or MXFP4 in groups of 32."
    )


def _suffix(inputs: _Args | None) -> str | None:
    if inputs is None or inputs.dynamic is True:
        return None
    return "input_global_scale" if inputs.strategy == "tensor_group" else "input_scale"


def _words(projection: Projection, code_type: CodeType) -> tuple[int, int]:
    return projection.out_features, projection.in_features * CODE_BITS[code_type] // 32


def _zero_words(projection: Projection) -> tuple[int, int]:
    return cdiv(projection.out_features, INT4_PER_WORD), projection.num_groups


def _forecast_codes(projection: Projection, extras: _Extras) -> Iterator[Tensor]:
    code_type, inputs = extras.code_type, projection.in_features
    if not extras.is_packed:
        yield projection.codes("weight", projection.shape, CODE_DTYPES[code_type], code_type)
        return
    yield projection.codes("weight_packed", _words(projection, code_type), "int32", code_type)
    yield projection.other("weight_shape", (2,), "int64")
    if extras.has_zeros:
        yield projection.other("weight_zero_point", _zero_words(projection), "int32")
    if projection.quant.act_order:
        yield projection.other("weight_g_idx", (inputs,), "int32", 4 * inputs)


def _take_int4(
    checkpoint: Checkpoint, projection: Projection, extras: _Extras, g_idx: Stored | None
) -> Quantised:
    """Codes and zero points are both stored with 8 added, as the kernels take them."""
    name, zeros = projection.name, None
    words = checkpoint.take(f"{name}.weight_packed", *_words(projection, "int4"), dtypes=["int32"])
    scales = checkpoint.take(f"{name}.weight_scale", *projection.blocks)
    if extras.has_zeros:
        points = checkpoint.take(f"{name}.weight_zero_point", *_zero_words(projection), dtypes=["int32"])
        zeros = points.computed(scales.shape[::-1], "uint8", partial(read_int4, points.transposed()))
    return Quantised(
        name=name,
        code_type="int4",
        codes=words.transposed(),
        scales=finite(f"{name}.weight_scale", scales).transposed(),
        group_size=projection.group_size,
        zeros=zeros,
        g_idx=g_idx,
    )


def _take_packed_int8(checkpoint: Checkpoint, projection: Projection) -> Stored:
    """Each byte is stored with 128 added."""
    words = checkpoint.take(f"{projection.name}.weight_packed", *_words(projection, "int8"), dtypes=["int32"])
    octets = words.seen_as(projection.shape, "int8")
    return octets.computed(octets.shape, "int8", lambda *window: octets.part(*window).view() ^ np.int8(-128))


def _take_g_idx(checkpoint: Checkpoint, projection: Projection, extras: _Extras) -> Stored | None:
    """Older writers left one that is all -1 where the inputs are in order."""
    name, act_order = f"{projection.name}.weight_g_idx", projection.quant.act_order
    if not act_order and not checkpoint.has(name):
        return None
    g_idx = checkpoint.take(name, projection.in_features, dtypes=["int32"])
    if not act_order and (g_idx.view() == -1).all():
        return None
    if extras.code_type != "int4":
        raise StartupError(f"The tensor {name} reorders {extras.code_type} weights, which only int4 allows.")
    return g_idx


def _take_unused_zeros(checkpoint: Checkpoint, name: str) -> None:
    """Older writers gave symmetric weights their zero points too."""
    if checkpoint.has(name) and checkpoint.take_flat(name, dtypes=list(CARRIERS)).view().any():
        raise StartupError(f"The tensor {name} is not zero, although config.json says that it is symmetric.")


FORMAT = CompressedTensors()
