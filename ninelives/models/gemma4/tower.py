"""Gemma 4's vision tower. Its blocks are like the decoder's, and a token is the mean of its patches."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from ninelives.kernels.interface import T
from ninelives.models.gemma4.layout import BOUNDS, TOWER_PROJECTION, TOWER_ROOT
from ninelives.models.loader import Block, Loader
from ninelives.models.tower import COLUMN, ROW, ChunkedTower, Patches, TowerBlock, find_tower
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut
from ninelives.specs.vision import VisionSpec


def clipped(load: Loader[T], name: str, linear: Block[T]) -> Callable[[T], T]:
    clamp = load.kernels.clamp
    input_min, input_max, output_min, output_max = (load.number(f"{name}.{bound}") for bound in BOUNDS)
    return lambda x: clamp(linear(clamp(x, input_min, input_max)), output_min, output_max)


class GemmaBlock(TowerBlock[T]):
    """Rope pairs values within each half of a head, so the middle quarters of q and k are swapped."""

    def __init__(self, tower: ChunkedTower[T], load: Loader[T], name: str) -> None:
        vision, share, attention = tower.vision, tower.share, f"{name}.self_attn"
        width, dim, heads, kv_heads = vision.hidden_size, vision.head_dim, share.heads, share.kv_heads
        self.kernels, self._vision = load.kernels, vision
        self.input_norm, self.attention_norm, self.mlp_norm, self.output_norm = (
            self.kernels.rms_norm(load.floats(f"{name}.{part}_layernorm.weight", width), vision.norm_eps)
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        widths = {
            f"{attention}.{part}_proj": (heads if part == "q" else kv_heads).times(dim) for part in "qkv"
        }
        self.qkv = self._side_by_side(load, widths)

        order = np.arange(dim).reshape(4, -1)[[0, 2, 1, 3]].ravel()
        projected = np.arange((heads.size + 2 * kv_heads.size) * dim).reshape(-1, dim)
        self.columns = np.concatenate(
            [projected[: -kv_heads.size, order], projected[-kv_heads.size :]]
        ).ravel()
        q_gains, k_gains = (load.floats(f"{attention}.{part}_norm.weight", dim)[order] for part in "qk")
        gains = np.repeat(
            [q_gains, k_gains, np.ones_like(q_gains)], [heads.size, kv_heads.size, kv_heads.size], 0
        )
        self.head_norm = self.kernels.head_norm(gains, vision.norm_eps)

        self.out = self._summed(tower, load, f"{attention}.o_proj", heads.times(dim))
        self.glu = self._glu(load, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", share.mlp)
        self.down = self._summed(tower, load, f"{name}.mlp.down_proj", share.mlp)

    def project(self, x: T) -> T:
        qkv = self.qkv(self.input_norm(x))
        return self.head_norm(self.kernels.columns(qkv, self.columns))

    def finish(self, x: T, attended: T) -> T:
        x = self.kernels.scale(self.attention_norm(self.out(attended)), 1.0, add=x)
        y = self.down(self.glu(self.mlp_norm(x)))
        return self.kernels.scale(self.output_norm(y), 1.0, add=x)

    def _side_by_side(self, load: Loader[T], widths: Mapping[str, Cut]) -> Callable[[T], T]:
        """Projections with bounds of their own cannot be fused."""
        width, join = self._vision.hidden_size, self.kernels.join
        if not self._vision.is_clipped:
            return load.linear({f"{name}.linear": cut for name, cut in widths.items()}, width)
        parts = [
            clipped(load, name, load.linear({f"{name}.linear": cut}, width)) for name, cut in widths.items()
        ]
        return lambda x: reduce(join, (part(x) for part in parts))

    def _glu(self, load: Loader[T], gate_name: str, up_name: str, cut: Cut) -> Callable[[T], T]:
        if not self._vision.is_clipped:
            width = self._vision.hidden_size
            return load.glu(f"{gate_name}.linear", f"{up_name}.linear", cut, width, "gelu_tanh", bias=False)
        gate, up = (self._side_by_side(load, {name: cut}) for name in (gate_name, up_name))
        return lambda x: self.kernels.activate(gate(x), up(x), "gelu_tanh")

    def _summed(self, tower: ChunkedTower[T], load: Loader[T], name: str, inputs: Cut) -> Callable[[T], T]:
        linear = tower.summed(load.linear({f"{name}.linear": self._vision.hidden_size}, inputs))
        return clipped(load, name, linear) if self._vision.is_clipped else linear


class GemmaTower(ChunkedTower[T]):
    rope_axes = (COLUMN, ROW)

    def __init__(self, spec: ModelSpec, vision: VisionSpec, load: Loader[T]) -> None:
        super().__init__(spec, vision, load)
        width, table = vision.hidden_size, "patch_embedder.position_embedding_table"
        root = find_tower(load, [TOWER_ROOT], table)
        self.scale = 1.0
        self.project = load.linear({f"{root}.patch_embedder.input_proj": width}, 3 * vision.patch_size**2)
        self.table = load.whole_table(f"{root}.{table}", 2, vision.table_side, width)
        self.blocks = [
            GemmaBlock(self, load, f"{root}.encoder.layers.{at}") for at in range(vision.num_layers)
        ]
        if vision.is_standardised:
            self.shift = load.floats(f"{root}.std_bias", width) * np.float32(-(width**-0.5))
            self.spread = load.diagonal(f"{root}.std_scale", width)
        self.norm = self.kernels.rms_norm(np.ones(width, np.float32), vision.norm_eps)
        self.out = load.linear({TOWER_PROJECTION: spec.hidden_size}, width)

    def embed(self, patches: Patches) -> T:
        kernels, places = self.kernels, (patches.columns, self.vision.table_side + patches.rows)
        across, down = (self.table(kernels.ids(kernels.send(one))) for one in places)
        values = kernels.upload(patches.values.reshape(len(patches.values), -1))
        return self.project(values, add=kernels.scale(across, 1.0, add=down))

    def merge(self, x: T, tokens: int, output: int) -> T:
        """The mean is scaled up after it is standardised, since before that it could overflow float16."""
        kernels, vision = self.kernels, self.vision
        x = kernels.mean_rows(x, [vision.merge_size**2] * tokens)
        if vision.is_standardised:
            x = self.spread(kernels.scale(x, 1.0, add=kernels.upload(np.tile(self.shift, (tokens, 1)))))
        return self.out(self.norm(kernels.scale(x, vision.hidden_size**0.5)))
