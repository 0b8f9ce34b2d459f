"""The vision tower of Qwen3-VL and Qwen3.5."""

from typing import Generic

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.interface import Floats, T
from ninelives.models.loader import Loader
from ninelives.models.qwen3.layout import TOWER_ROOTS
from ninelives.models.tower import COLUMN, ROW, ChunkedTower, Patches, PreNormBlock, find_tower
from ninelives.specs.model import ModelSpec
from ninelives.specs.vision import VisionSpec

_BLOCK_PARTS = ("norm1", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")


def neighbours(
    places: NDArray[np.int32], count: int, side: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], Floats]:
    """Stretch a table's side over `count` places, corner to corner: each lies a share past a lower entry."""
    shares, lower = np.modf(places.astype(np.float32) * (side - 1) / max(count - 1, 1))
    below = lower.astype(np.int32)
    return below, np.minimum(below + 1, side - 1), shares[:, None]


class Merger(Generic[T]):
    """It norms each patch before it joins them. DeepStack's mergers norm the joined row."""

    def __init__(
        self, spec: ModelSpec, vision: VisionSpec, load: Loader[T], name: str, *, joins_first: bool
    ) -> None:
        self.kernels, self.count, self.joins_first = load.kernels, vision.merge_size**2, joins_first
        joined = vision.hidden_size * self.count
        self.norm = load.layer_norm(
            f"{name}.norm", joined if joins_first else vision.hidden_size, vision.norm_eps
        )
        self.up = load.linear({f"{name}.linear_fc1": joined}, joined, bias=True)
        self.down = load.linear({f"{name}.linear_fc2": spec.hidden_size}, joined, bias=True)

    def __call__(self, x: T) -> T:
        join = self.kernels.merge_rows
        x = self.norm(join(x, self.count)) if self.joins_first else join(self.norm(x), self.count)
        return self.down(self.kernels.gelu(self.up(x), is_exact=True))


class QwenTower(ChunkedTower[T]):
    rope_axes = (ROW, COLUMN)

    def __init__(self, spec: ModelSpec, vision: VisionSpec, load: Loader[T]) -> None:
        super().__init__(spec, vision, load)
        root = find_tower(load, TOWER_ROOTS, "pos_embed.weight")
        width, patch, side = vision.hidden_size, vision.patch_size, vision.table_side
        self.project = load.convolution(
            f"{root}.patch_embed.proj", width, 3, vision.frames_per_patch, patch, patch
        )
        self.table = load.floats(f"{root}.pos_embed.weight", side**2, width).reshape(side, side, width)
        self.blocks = [self._block(load, f"{root}.blocks.{at}") for at in range(vision.num_layers)]
        names = ["merger", *(f"deepstack_merger_list.{at}" for at in range(len(vision.deepstack_layers)))]
        self.mergers = [
            Merger(spec, vision, load, f"{root}.{name}", joins_first=name != "merger") for name in names
        ]

    def _block(self, load: Loader[T], name: str) -> PreNormBlock[T]:
        heads = self.share.heads.times(self.vision.head_dim)
        qkv = load.linear({f"{name}.attn.qkv": [heads] * 3}, self.vision.hidden_size, bias=True)
        return PreNormBlock(self, load, qkv, [f"{name}.{part}" for part in _BLOCK_PARTS])

    def embed(self, patches: Patches) -> T:
        upload = self.kernels.upload
        return self.project(upload(patches.channels_first()), add=upload(self._positions(patches)))

    def _positions(self, patches: Patches) -> Floats:
        """The table is resampled to the span's grid, bilinearly."""
        table = self.table
        height, width = patches.grid
        top, bottom, down = neighbours(patches.rows, height, len(table))
        left, right, across = neighbours(patches.columns, width, len(table))
        upper, lower = (table[row, left] * (1 - across) + table[row, right] * across for row in (top, bottom))
        return np.asarray(upper * (1 - down) + lower * down)

    def merge(self, x: T, tokens: int, output: int) -> T:
        return self.mergers[output](x)
