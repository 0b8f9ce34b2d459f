"""Block FP8: e4m3 weights, with one scale for each block of outputs and inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ninelives.errors import StartupError
from ninelives.specs.quantisation import PACK_FACTORS, QuantSpec
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import CheckpointFormat, Projection, patterns_for
from ninelives.weights.quantised import Quantised


class _Config(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    modules_to_not_convert: list[str] | None = None


class Fp8(CheckpointFormat):
    title = "block FP8"
    flags = ("fp8",)

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        declared = msgspec.convert(config, _Config)
        block = declared.weight_block_size
        if (
            declared.fmt not in ("e4m3", "float8_e4m3fn")
            or declared.activation_scheme != "dynamic"
            or block is None
        ):
            raise StartupError("FP8 weights must be e4m3, with a weight_block_size and dynamic activations.")
        if min(block) < 1 or block[1] % PACK_FACTORS["fp8"]:
            raise StartupError(f"The FP8 block {list(block)} is not supported; use an even, positive size.")
        return QuantSpec(
            method="fp8",
            pack_factor=PACK_FACTORS["fp8"],
            block_rows=block[0],
            group_size=block[1],
            ignored=patterns_for(["lm_head", *(declared.modules_to_not_convert or ())]),
        )

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        shape = (projection.out_features, projection.in_features)
        yield projection.codes("weight", shape, "float8_e4m3fn", "fp8")
        yield projection.scales("weight_scale_inv", _blocks(projection), "bfloat16", "fp8")

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}.weight_scale_inv")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name, shape = projection.name, (projection.out_features, projection.in_features)
        return Quantised(
            name=name,
            code_type="fp8",
            codes=checkpoint.take(f"{name}.weight", *shape, dtypes=["float8_e4m3fn"]),
            scales=checkpoint.take(f"{name}.weight_scale_inv", *_blocks(projection)).transposed(),
            group_size=projection.group_size,
            block_rows=projection.quant.block_rows,
            has_fp8_inputs=True,
        )


def _blocks(projection: Projection) -> tuple[int, int]:
    return -(-projection.out_features // projection.quant.block_rows), projection.num_groups


FORMAT = Fp8()
