"""gpt-oss's MXFP4: only the experts, stacked in one tensor of blocks and one of scales."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.specs.quantisation import PACK_FACTORS, QuantSpec
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import CheckpointFormat, Projection
from ninelives.weights.layouts import finite
from ninelives.weights.quantised import INT4_PER_WORD, Quantised

_GROUP = PACK_FACTORS["mxfp4"]


class Mxfp4(CheckpointFormat):
    title = "MXFP4"
    flags = ("mxfp4",)

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        stacks = r".*\.experts\.(gate_up|down)_proj$"
        return QuantSpec(method="mxfp4", pack_factor=_GROUP, group_size=_GROUP, targets=(stacks,))

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        raise StartupError(f"mxfp4 holds only gpt-oss's experts, and not {projection.name}.")

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}_blocks")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        raise StartupError(f"mxfp4 holds only gpt-oss's experts, and not {projection.name}.")

    def forecast_stack(self, projection: Projection, count: int) -> Iterator[Tensor]:
        shape = (count, projection.out_features, projection.num_groups)
        for suffix, tensor in {
            "blocks": projection.codes("", (*shape, _GROUP // 2), "uint8", "mxfp4"),
            "scales": projection.scales("", shape, "uint8", "mxfp4"),
        }.items():
            yield replace(tensor, name=f"{projection.name}_{suffix}", held_bytes=count * tensor.held_bytes)

    def take_stack(self, checkpoint: Checkpoint, projection: Projection, count: int) -> list[Quantised]:
        name, rows = projection.name, projection.out_features
        shape = (count, rows, projection.num_groups)
        blocks = checkpoint.take(f"{name}_blocks", *shape, _GROUP // 2, dtypes=["uint8"])
        words = blocks.seen_as((count, rows, projection.in_features // INT4_PER_WORD), "int32")
        scales = checkpoint.take(f"{name}_scales", *shape, dtypes=["uint8"])
        return [
            Quantised(
                name=name,
                code_type="mxfp4",
                codes=own_words.transposed(),
                scales=finite(f"{name}_scales", own_scales).transposed(),
                group_size=_GROUP,
            )
            for own_words, own_scales in zip(words.matrices(rows), scales.matrices(rows), strict=True)
        ]


FORMAT = Mxfp4()
