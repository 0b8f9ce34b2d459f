"""The tensors of a model's published checkpoint, worked out from its spec alone.

This is a forecast, for sizing memory and for dummy weights. The loader goes by the tensors that it finds.
"""

import msgspec

from ninelives.models.registry import families
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Share, share_out
from ninelives.specs.tensors import Tensor
from ninelives.specs.vision import is_in_tower


def is_skipped(spec: ModelSpec, name: str) -> bool:
    """Tell whether a checkpoint may hold this tensor although the worker has no use for it."""
    return families()[spec.family].layout.is_skipped(spec, name)


def manifest(spec: ModelSpec, share: Share | None = None) -> list[Tensor]:
    """List what the loader expects, and what it knowingly skips. A worker holds no bytes of the latter.

    With a share, the tensors are that rank's slices.
    """
    layout = families()[spec.family].layout(spec, share or share_out(spec, 1)[0])
    return [
        msgspec.structs.replace(tensor, held_bytes=0) if layout.is_skipped(spec, tensor.name) else tensor
        for tensor in (*layout.model(), *layout.pooling_head())
    ]


def weight_bytes(spec: ModelSpec, share: Share | None = None) -> int:
    """The memory that a worker's weights take."""
    return sum(tensor.copies * tensor.held_bytes for tensor in manifest(spec, share))


def tower_bytes(spec: ModelSpec, share: Share) -> int:
    """The vision tower's part of `weight_bytes`."""
    return sum(tensor.held_bytes for tensor in manifest(spec, share) if is_in_tower(tensor.name))
