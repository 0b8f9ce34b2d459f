"""Cases for the encoders' kernels, and for rope on three axes."""

from typing import Any

import numpy as np

from ninelives.kernels.batch import RopeAxes
from ninelives.kernels.encoders import EncoderShape
from ninelives.selfcheck.encoders import attended
from tests.support.parity.trial import Backend, Case, Trial, bound, ints
from tests.support.parity.weights import weight


def _attention(trial: Trial, heads: int, kv_heads: int, dim: int) -> None:
    """The sequence after the last that is judged is full of NaN."""
    shape = EncoderShape(num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, dtype=trial.dtype)
    qkv = trial.noise(141, (heads + 2 * kv_heads) * dim)
    qkv[-2:] = np.nan
    both = trial.both(lambda k: k.download(attended(k, shape, [3, 1, 135, 2], qkv, [2, 134]))[:-2])
    trial.close("attention within sequences", *both)


def _rowwise(trial: Trial, width: int) -> None:
    x, (gains, biases) = trial.noise(20, width, spread=3), trial.noise(2, width)
    inputs, matrix = trial.noise(3, 40), weight(trial, "plain", width, 40)

    def residual_and_norm(k: Backend) -> Any:
        total = k.linear([matrix], [])(k.upload(inputs), k.upload(x[:3]))
        return k.stack([k.layer_norm(gains, biases, 0.01)(total), total])

    trial.agree("a layer norm, and the sum before it", residual_and_norm)
    trial.agree("exact gelu", lambda k: k.gelu(k.upload(x[:3]), is_exact=True))
    trial.agree("tanh gelu", lambda k: k.gelu(k.upload(x[:3]), is_exact=False))
    trial.agree("clamp", lambda k: k.stack([k.clamp(k.upload(x[:2]), low, 2.5) for low in (-1, -np.inf)]))
    trial.agree("merge_rows", lambda k: k.merge_rows(k.upload(x), 4))
    trial.agree("mean_rows", lambda k: k.mean_rows(k.upload(x), [1, 18]))


def _rope_on_axes(trial: Trial, dim: int, pairs: int) -> None:
    x, gains, angles = trial.noise(5, 4 * dim), trial.noise(3, dim), trial.noise(20, pairs)
    table, positions = np.hstack([np.cos(angles), np.sin(angles)]), [4, -1, 0, 9, 2]
    axes = trial.rng.integers(-5, 10, (5, 3), np.int32), trial.rng.integers(0, 3, pairs, np.int32)

    def rotate(k: Backend) -> Any:
        normed = k.head_norm(gains, 0.01)(k.upload(x))
        return k.rope(normed, ints(k, positions), k.send(table), 3, dim, RopeAxes(*map(k.send, axes)))

    trial.agree("a norm, and rope on three axes", rotate)


CASES: dict[str, Case] = {
    **{
        f"encoder attention {sizes}": bound(_attention, *sizes)
        for sizes in ((1, 1, 72), (4, 2, 32), (1, 1, 6))
    },
    **{f"encoder rows of {width}": bound(_rowwise, width) for width in (1, 150)},
    **{f"rope on axes {sizes}": bound(_rope_on_axes, *sizes) for sizes in ((72, 36), (22, 5))},
}
