"""The check of the encoders' kernels, at the shapes of one rank."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ninelives.kernels.batch import RopeAxes
from ninelives.kernels.encoders import EncoderShape
from ninelives.kernels.interface import Floats, Kernels
from ninelives.selfcheck.noise import ROWS, Results, noise
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec


def encoder(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local.vision or spec.local
    shape = EncoderShape(
        num_heads=model.num_heads,
        num_kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        dtype=spec.dtype,
    )
    long = 1100 if is_on_cuda(spec.kernels) else 110
    qkv = noise(3 + long + ROWS, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    yield kernels.download(attended(kernels, shape, [3, long, ROWS], qkv, [long // 2]))
    yield from _rowwise(kernels, model.hidden_size, model.mlp_width)
    if spec.model.vision:
        yield kernels.download(_rotated(kernels, shape, kernels.upload(qkv[:ROWS])))


def attended(
    kernels: Kernels[Any], shape: EncoderShape, lengths: Sequence[int], qkv: Floats, cuts: Sequence[int] = ()
) -> Any:
    """Return one layer's attention, worked through in chunks that are cut at these tokens."""
    kv, bounds = kernels.encoder_kv(shape, lengths), pairwise([0, *cuts, len(qkv)])
    chunks = [(first, kernels.upload(qkv[first:end])) for first, end in bounds]
    for first, rows in chunks:
        kv.store(first, rows)
    return kernels.stack([kv.attend(first, rows, shape.head_dim**-0.5) for first, rows in chunks])


def rope_axes(kernels: Kernels[Any], tokens: int, of_pairs: Sequence[int]) -> RopeAxes | None:
    """The offsets are never above 0, so a table for the positions alone holds them."""
    offsets = np.random.default_rng(0).integers(-3, 1, (tokens, 3), np.int32)
    return RopeAxes(kernels.send(offsets), kernels.send(np.array(of_pairs, np.int32))) if of_pairs else None


def _rotated(kernels: Kernels[Any], shape: EncoderShape, qkv: Any) -> Any:
    angles = noise(ROWS, shape.head_dim // 2, spread=3)
    heads = shape.num_heads + shape.num_kv_heads
    table = kernels.send(np.hstack([np.cos(angles), np.sin(angles)]))
    axes = rope_axes(kernels, ROWS, [pair % 3 for pair in range(shape.head_dim // 2)])
    return kernels.rope(
        qkv, kernels.send(np.arange(ROWS, dtype=np.int32)), table, heads, shape.head_dim, axes
    )


def _rowwise(kernels: Kernels[Any], width: int, mlp_width: int) -> Results:
    """The rows have a mean, and pass both ends of the clamp."""
    x = noise(ROWS + 1, width, spread=4)
    gains, biases = noise(2, width, spread=0.25)
    x[:, ::2] = abs(x[:, ::2])
    yield kernels.download(kernels.layer_norm(gains + 1, biases, 1e-6)(kernels.upload(x)))
    for is_exact in (False, True):
        yield kernels.download(kernels.gelu(kernels.upload(noise(3, mlp_width, spread=2)), is_exact=is_exact))
    yield kernels.download(kernels.clamp(kernels.upload(x), -1.0, 2.5))
    yield kernels.download(kernels.merge_rows(kernels.upload(x), 4))
    yield kernels.download(kernels.mean_rows(kernels.upload(x), [1, ROWS - 1]))
