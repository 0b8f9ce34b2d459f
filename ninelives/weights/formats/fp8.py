"""FP8: e4m3 weights, with one scale for each block of outputs and inputs, or one for the whole tensor."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from ninelives.errors import StartupError
from ninelives.specs.quantisation import PACK_FACTORS, QuantSpec
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import CheckpointFormat, Projection, check_block, patterns_for
from ninelives.weights.layouts import take_bytes
from ninelives.weights.quantised import Quantised

_SCALES = ("weight_scale_inv", "weight_scale")  # the codes are multiplied by either, whatever the name says


class _Config(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    expert_dtype: str = "fp8"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


class _Extras(msgspec.Struct):
    has_input_scale: bool


class Fp8(CheckpointFormat):
    title = "FP8"
    flags = ("fp8",)

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        declared = msgspec.convert(config, _Config)
        block, is_static = declared.weight_block_size, declared.activation_scheme == "static"
        if declared.fmt not in ("e4m3", "float8_e4m3fn"):
            raise StartupError(f"FP8 weights in {declared.fmt} are not supported; use e4m3.")
        if declared.expert_dtype != "fp8":
            raise StartupError(f"Experts in {declared.expert_dtype} are not supported in an FP8 checkpoint.")
        block_rows, group_size = check_block(block) if block else (1, -1)
        plain = ["lm_head", *(declared.modules_to_not_convert or ()), *(declared.ignored_layers or ())]
        return QuantSpec(
            method="fp8",
            pack_factor=PACK_FACTORS["fp8"],
            block_rows=block_rows,
            group_size=group_size,
            has_fp8_inputs=block is not None and not is_static,
            ignored=patterns_for(plain),
            extras=msgspec.json.encode(_Extras(is_static)).decode(),
        )

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        yield projection.codes("weight", projection.shape, "float8_e4m3fn", "fp8")
        if projection.quant.group_size > 0:
            yield projection.scales("weight_scale_inv", projection.blocks, "bfloat16", "fp8")
        else:
            yield projection.scales("weight_scale", (), "float32", "fp8")
        if projection.quant.read_extras(_Extras).has_input_scale:
            yield projection.other("input_scale", (), "float32")

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return any(checkpoint.has(f"{module}.{suffix}") for suffix in _SCALES)

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name = projection.name
        codes = checkpoint.take(f"{name}.weight", *projection.shape, dtypes=["float8_e4m3fn"])
        suffix = next(suffix for suffix in _SCALES if checkpoint.has(f"{name}.{suffix}"))
        return take_bytes(checkpoint, projection, codes, suffix)


FORMAT = Fp8()
