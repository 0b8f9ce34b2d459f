"""What all vision towers share: patches, blocks, and the loop that encodes a span in bounded pieces.

Patches lie token by token, and row by row within a token, so a chunk of whole tokens can be merged alone.
A block takes two passes over the chunks: one stores every key and value, and the other attends.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.kernels.batch import Array, ForwardBatch, MediaRows, RopeAxes
from ninelives.kernels.encoders import EncoderShape
from ninelives.kernels.interface import Floats, Kernels, T
from ninelives.models.loader import Block, Loader
from ninelives.models.rope import frequencies
from ninelives.specs.model import ModelSpec, RopeSpec
from ninelives.specs.vision import CHUNK_PATCHES, KEPT_QKV_PATCHES, VisionSpec

ROW, COLUMN = 1, 2  # as axes of `RopeAxes`
Rotate = Callable[[T], T]


class Patches(NamedTuple):
    """One chunk of a span."""

    values: Floats  # [patches, frames, y, x, channel], from -1 to 1
    rows: NDArray[np.int32]  # by patch, as is the next
    columns: NDArray[np.int32]
    grid: tuple[int, int]  # the span's rows and columns

    def channels_first(self) -> Floats:
        """Flatten each patch in the order of a convolution's weights."""
        return self.values.transpose(0, 4, 1, 2, 3).reshape(len(self.values), -1)


class TowerBlock(ABC, Generic[T]):
    @abstractmethod
    def project(self, x: T) -> T:
        """Return [q | k | v], not yet rotated."""

    @abstractmethod
    def finish(self, x: T, attended: T) -> T:
        """Return the block's output."""


class PreNormBlock(TowerBlock[T]):
    """The block of a plain vision transformer, with layer norms, biases and a tanh GELU."""

    def __init__(
        self, tower: "ChunkedTower[T]", load: Loader[T], qkv: Block[T], names: Sequence[str]
    ) -> None:
        """`names` are of the attention's norm and output, and then of the MLP's norm and two projections."""
        vision, share, width = tower.vision, tower.share, tower.vision.hidden_size
        norm, out, mlp_norm, up, down = names
        self.kernels, self.qkv = load.kernels, qkv
        self.norm = load.layer_norm(norm, width, vision.norm_eps)
        self.out = tower.summed(load.linear({out: width}, share.heads.times(vision.head_dim), bias=True))
        self.mlp_norm = load.layer_norm(mlp_norm, width, vision.norm_eps)
        self.up = load.linear({up: share.mlp}, width, bias=True)
        self.down = tower.summed(load.linear({down: width}, share.mlp, bias=True))

    def project(self, x: T) -> T:
        return self.qkv(self.norm(x))

    def finish(self, x: T, attended: T) -> T:
        x = self.out(attended, add=x)
        y = self.kernels.gelu(self.up(self.mlp_norm(x)), is_exact=False)
        return self.down(y, add=x)


def find_tower(load: Loader[T], roots: Sequence[str], tensor: str) -> str:
    """Return the root under which the checkpoint has this tensor of the tower."""
    for root in roots:
        if load.has(f"{root}.{tensor}"):
            return root
    raise StartupError(
        f"config.json describes a vision tower, but the checkpoint lacks its tensors, such as "
        f"{roots[0]}.{tensor}; give --language-model-only to serve text alone."
    )


@dataclass(slots=True)
class _Chunk(Generic[T]):
    first: int  # of its patches
    count: int
    hidden: T
    rotate: Rotate[T]
    qkv: T | None = None  # between a block's two passes, unless it is to be computed again


class _Work(NamedTuple):
    """What is about to be queued."""

    flops: int
    uploads: int = 0  # patches


class ChunkedTower(ABC, Generic[T]):
    """A family gives the blocks, and what comes before and after them."""

    blocks: Sequence[TowerBlock[T]]
    rope_axes: tuple[int, ...] = ()  # of the first half of a head's pairs, and of the second

    def __init__(self, spec: ModelSpec, vision: VisionSpec, load: Loader[T]) -> None:
        self.vision, self.kernels = vision, load.kernels
        self.share = load.share.tower_of(vision, spec.quant)
        self.scale = vision.head_dim**-0.5
        self.summed = (lambda whole: whole) if self.share.heads.is_whole else load.summed
        self._shape = EncoderShape(
            num_heads=self.share.heads.size,
            num_kv_heads=self.share.kv_heads.size,
            head_dim=vision.head_dim,
            dtype=load.dtype,
        )

    @abstractmethod
    def embed(self, patches: Patches) -> T: ...

    @abstractmethod
    def merge(self, x: T, tokens: int, output: int) -> T:
        """Turn the patches of so many tokens into one of `VisionSpec.outputs`. It does not overwrite x."""

    def encode(self, pixels: NDArray[np.uint8], piece_flops: float) -> Generator[float, None, tuple[T, ...]]:
        """The pieces follow from the whole model's shapes, so they are the same on every rank."""
        vision, outputs = self.vision, [list[T]() for _ in range(self.vision.outputs)]
        tokens = (pixels.shape[1] // vision.token_size) * (pixels.shape[2] // vision.token_size)
        piece_flops *= vision.num_heads // self.share.heads.size  # each rank does only its part
        total = vision.flops(tokens)
        done = 0
        piece = 0
        uploads = 0
        for work in self._run(pixels, tokens, piece_flops, outputs):
            # The host prepares the patches, and holds them until the piece has run.
            if piece and (piece + work.flops > piece_flops or uploads + work.uploads > CHUNK_PATCHES[-1]):
                yield done / total
                piece = uploads = 0
            done, piece, uploads = done + work.flops, piece + work.flops, uploads + work.uploads
        return tuple(self.kernels.stack(parts) for parts in outputs)

    def _run(
        self, pixels: NDArray[np.uint8], tokens: int, piece_flops: float, outputs: list[list[T]]
    ) -> Iterator[_Work]:
        vision, merged = self.vision, self.vision.merge_size**2
        count = tokens * merged
        patch_flops = vision.flops(tokens) // (count * vision.num_layers)
        qkv_flops = 2 * vision.hidden_size * (vision.num_heads + 2 * vision.num_kv_heads) * vision.head_dim
        size = max(
            (one for one in CHUNK_PATCHES if one * patch_flops <= piece_flops), default=CHUNK_PATCHES[0]
        )
        size = max(size - size % merged, merged)
        kv, table = self.kernels.encoder_kv(self._shape, [count]), self._rope_table(pixels)
        chunks: list[_Chunk[T]] = []
        for layer, block in enumerate(self.blocks):
            for index, first in enumerate(range(0, count, size)):
                rows = min(size, count - first)
                yield _Work(rows * qkv_flops, 0 if layer else rows)
                if not layer:
                    patches = cut_patches(pixels, vision, first, rows)
                    chunks.append(_Chunk(first, rows, self.embed(patches), self._rotation(patches, table)))
                chunk = chunks[index]
                kv.store(first, qkv := chunk.rotate(block.project(chunk.hidden)))
                chunk.qkv = qkv if first + rows <= KEPT_QKV_PATCHES else None
            for chunk in chunks:
                yield _Work(chunk.count * (patch_flops - qkv_flops))
                qkv = chunk.rotate(block.project(chunk.hidden)) if chunk.qkv is None else chunk.qkv
                chunk.hidden = block.finish(chunk.hidden, kv.attend(chunk.first, qkv, self.scale))
                chunk.qkv = None
                for output, after in enumerate((vision.num_layers - 1, *vision.deepstack_layers)):
                    if after == layer:
                        outputs[output].append(self.merge(chunk.hidden, chunk.count // merged, output))

    def _rope_table(self, pixels: NDArray[np.uint8]) -> Array | None:
        if not self.rope_axes:
            return None
        vision = self.vision
        rates = frequencies(RopeSpec(rope_theta=vision.rope_theta), vision.head_dim // 2)
        places = np.arange(max(pixels.shape[1:3]) // vision.patch_size, dtype=np.float32)
        angles = np.outer(places, np.tile(rates, 2))
        return self.kernels.send(np.hstack([np.cos(angles), np.sin(angles)]))

    def _rotation(self, patches: Patches, table: Array | None) -> Rotate[T]:
        if table is None:
            return lambda qkv: qkv
        kernels = self.kernels
        dim = self.vision.head_dim
        zeros = np.zeros_like(patches.rows)
        offsets = kernels.send(np.stack([zeros, patches.rows, patches.columns], 1))
        axes = RopeAxes(offsets, kernels.send(np.repeat(self.rope_axes, dim // 4).astype(np.int32)))
        positions, heads = kernels.send(zeros), self.share.heads.size + self.share.kv_heads.size
        return lambda qkv: kernels.rope(qkv, positions, table, heads, dim, axes)


def cut_patches(pixels: NDArray[np.uint8], vision: VisionSpec, first: int, count: int) -> Patches:
    """Pixels past the last whole token are left out, as a convolution leaves them."""
    side, merge = vision.patch_size, vision.merge_size
    height, width = (size // vision.token_size * merge for size in pixels.shape[1:3])
    token, inner = np.divmod(np.arange(first, first + count, dtype=np.int32), merge**2)
    rows, columns = np.multiply(np.divmod(token, width // merge), merge) + np.divmod(inner, merge)
    grid = pixels[:, : height * side, : width * side].reshape(len(pixels), height, side, width, side, 3)
    values = grid[:, rows, :, columns].astype(np.float32) / 127.5 - 1
    values = np.broadcast_to(values, (count, vision.frames_per_patch, side, side, 3))
    return Patches(values, rows, columns, (height, width))


def place_media(kernels: Kernels[T], x: T, batch: ForwardBatch) -> T:
    """Give the pad tokens the tower's output for their embeddings."""
    if batch.media:
        kernels.put(x, batch.media.places, batch.media.outputs[0])
    return x


def add_deepstack(kernels: Kernels[T], x: T, media: MediaRows, layer: int) -> None:
    """Each further output of the tower is added to the pad tokens after one of the first layers."""
    if layer + 1 < len(media.outputs):
        own = kernels.take(x, media.places)
        kernels.put(x, media.places, kernels.scale(own, 1.0, add=media.outputs[layer + 1]))
