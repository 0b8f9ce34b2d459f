"""SmolVLM: Llama's decoder, and a SigLIP tower that encodes each tile of a picture alone."""

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.interface import T
from ninelives.models.llama.forward import Llama
from ninelives.models.loader import Loader
from ninelives.models.smolvlm.layout import CONNECTOR, TEXT_ROOT, TOWER_ROOT
from ninelives.models.tower import ChunkedTower, Patches, PreNormBlock, find_tower
from ninelives.specs.model import ModelSpec
from ninelives.specs.vision import VisionSpec

_BLOCK_PARTS = ("layer_norm1", "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")


def table_places(places: NDArray[np.int32], count: int, side: int) -> NDArray[np.int32]:
    """Find the table's place for each of `count` rows or columns, with transformers' rounding in fp32."""
    edges = (1 / side + np.arange(side - 1) * (1 / side)).astype(np.float32)
    shares = places.astype(np.float32) * (1 / np.float32(count))
    return np.searchsorted(edges, shares, side="right").astype(np.int32)


class SiglipTower(ChunkedTower[T]):
    def __init__(self, spec: ModelSpec, vision: VisionSpec, load: Loader[T]) -> None:
        super().__init__(spec, vision, load)
        root = find_tower(load, [TOWER_ROOT], "post_layernorm.weight")
        width, patch = vision.hidden_size, vision.patch_size
        self.project = load.convolution(f"{root}.embeddings.patch_embedding", width, 3, patch, patch)
        self.table = load.whole_table(
            f"{root}.embeddings.position_embedding.weight", vision.table_side**2, width
        )
        self.blocks = [self._block(load, f"{root}.encoder.layers.{at}") for at in range(vision.num_layers)]
        self.norm = load.layer_norm(f"{root}.post_layernorm", width, vision.norm_eps)
        self.connector = load.linear({CONNECTOR: spec.hidden_size}, width * vision.merge_size**2)

    def _block(self, load: Loader[T], name: str) -> PreNormBlock[T]:
        heads = self.share.heads.times(self.vision.head_dim)
        widths = {f"{name}.self_attn.{part}_proj": heads for part in "qkv"}
        qkv = load.linear(widths, self.vision.hidden_size, bias=True)
        return PreNormBlock(self, load, qkv, [f"{name}.{part}" for part in _BLOCK_PARTS])

    def embed(self, patches: Patches) -> T:
        kernels = self.kernels
        side = self.vision.table_side
        height, width = patches.grid
        places = table_places(patches.rows, height, side) * side + table_places(patches.columns, width, side)
        positions = self.table(kernels.ids(kernels.send(places)))
        return self.project(kernels.upload(patches.channels_first()), add=positions)

    def merge(self, x: T, tokens: int, output: int) -> T:
        return self.connector(self.kernels.merge_rows(self.norm(x), self.vision.merge_size**2))


class SmolVlm(Llama[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        tower = SiglipTower(spec, spec.vision, load) if spec.vision else None
        super().__init__(spec, load, TEXT_ROOT)
        self.tower = tower


MODEL = SmolVlm
