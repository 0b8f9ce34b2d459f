"""The encoders' kernels and rope on three axes, on `cpu`."""

import weakref

import numpy as np
import pytest
import torch

from ninelives.errors import InvariantError
from ninelives.kernels.batch import RopeAxes
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.encoders import EncoderShape
from ninelives.selfcheck.encoders import attended
from tests.kernels.comparing import DTYPES, assert_agree, noise

LENGTHS = [3, 1, 300, 17, 96, 97]


def shape_of(heads, kv_heads, head_dim, dtype="float32"):
    return EncoderShape(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(2, 2, 32), (2, 2, 64), (3, 3, 72), (4, 2, 6), (2, 1, 128)])
def test_attention_matches_the_reference(backends, heads, dtype):
    qkv = 1.5 * noise(sum(LENGTHS), (heads[0] + 2 * heads[1]) * heads[2])
    assert_agree(backends, lambda kernels: attended(kernels, shape_of(*heads, dtype), LENGTHS, qkv, [2, 290]))


def test_attention_matches_torchs_own(backends):
    qkv = noise(200, 3 * 2 * 72)
    q, k, v = torch.from_numpy(qkv).view(200, 3, 2, 72).permute(1, 2, 0, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
    for kernels in backends:
        ours = kernels.download(attended(kernels, shape_of(2, 2, 72), [200], qkv))
        np.testing.assert_allclose(ours, expected, atol=2e-6)


def test_scores_far_apart_neither_overflow_nor_vanish(backends):
    qkv = np.round(noise(300, 3 * 4))
    qkv[:, :4] = np.sign(qkv[:, :4]) * 64
    qkv[:, 4] = np.arange(300) // 100 * 50 - 400
    ours, expected = (one.download(attended(one, shape_of(1, 1, 4), [300], qkv)) for one in backends)
    np.testing.assert_allclose(ours, expected, atol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sequence_has_the_same_bits_alone_and_in_chunks_beside_broken_ones(dtype):
    """In bfloat16, a CPU that multiplies pairs does so here."""
    shape, own = shape_of(2, 1, 72, dtype), noise(301, 4 * 72)
    junk = np.full((5, own.shape[1]), np.nan, np.float32)
    one, three = CpuKernels(dtype, threads=1), CpuKernels(dtype, threads=3)
    alone = one.download(attended(one, shape, [301], own))
    mixed = three.download(
        attended(three, shape, [5, 301, 5], np.concatenate([junk, own, junk]), [7, 8, 200])
    )
    np.testing.assert_array_equal(mixed[5:-5], alone)
    assert np.isnan(mixed[:5]).all()
    exact = CpuKernels(threads=1)
    np.testing.assert_allclose(alone, exact.download(attended(exact, shape, [301], own)), atol=1e-2)


def test_rows_past_the_last_sequence_are_refused(backends):
    with pytest.raises(InvariantError, match="pass the last"):
        backends[0].encoder_kv(shape_of(1, 1, 4), [3]).store(1, backends[0].upload(noise(3, 12)))


def test_a_long_encode_holds_no_more_memory_than_its_first_layer(backends):
    kernels, shape = backends[0], shape_of(2, 2, 32)
    x, kv = kernels.upload(noise(300, 6 * 32)), kernels.encoder_kv(shape, [300])
    norm, blocks = kernels.layer_norm(*noise(2, 6 * 32), 1e-6), []
    for _ in range(20):
        with kernels.guard():
            kv.store(0, norm(x))
            kernels.gelu(kv.attend(0, norm(x), 1.0), is_exact=True)
        blocks.append(len(kernels.context._blocks))
    assert blocks[0] == blocks[-1]
    pool = weakref.ref(kv._pool)
    kv.store(0, x)
    del kv
    assert pool() is not None
    kernels.finish()
    assert pool() is None


def test_a_replay_leaves_what_a_tower_holds(backends):
    kernels, values = backends[0], noise(9, 40)
    recording = kernels.context.record(lambda: kernels.clamp(kernels.upload(noise(9, 40, seed=1)), -1, 1))
    held = [kernels.upload(values) for _ in range(8)]
    kernels.context.replay(recording)
    np.testing.assert_array_equal(kernels.download(kernels.stack(held)), np.tile(values, (8, 1)))


@pytest.mark.parametrize("width", [5, 384, 1153])
def test_the_row_kernels_match_the_reference(backends, width):
    x, (weight, bias) = 3 * noise(24, width), noise(2, width)
    x[0, :4] = 40, -40, 0, 1e-20
    for compute in (
        lambda kernels, x: kernels.layer_norm(weight, bias, 1e-6)(x),
        lambda kernels, x: kernels.gelu(x, is_exact=True),
        lambda kernels, x: kernels.gelu(x, is_exact=False),
        lambda kernels, x: kernels.stack([kernels.clamp(x, -1.0, 2.5), kernels.clamp(x, -np.inf, 0.0), x]),
        lambda kernels, x: kernels.merge_rows(x, 4),
        lambda kernels, x: kernels.mean_rows(x, [1, 13, 6]),
    ):
        assert_agree(backends, lambda kernels, compute=compute: compute(kernels, kernels.upload(x.copy())))


def test_layer_norm_bears_a_large_mean(backends):
    kernels, x = backends[0], noise(3, 768) + 300
    norm = kernels.layer_norm(np.ones(768, np.float32), np.zeros(768, np.float32), 0.0)
    centred = x - x.mean(1, np.float64, keepdims=True)
    expected = centred / centred.std(1, keepdims=True)
    np.testing.assert_allclose(kernels.download(norm(kernels.upload(x))), expected, atol=2e-4)


@pytest.mark.parametrize(("head_dim", "pairs"), [(72, 36), (32, 5)])
def test_rope_on_three_axes_matches_the_reference(backends, head_dim, pairs):
    x, table, rng = noise(20, 4 * head_dim), noise(40, 2 * pairs), np.random.default_rng(0)
    positions = np.arange(-1, 19, dtype=np.int32)
    axes = RopeAxes(rng.integers(-9, 20, (20, 3), np.int32), rng.integers(0, 3, pairs, np.int32))
    assert_agree(backends, lambda one: one.rope(one.upload(x), positions, table, 3, head_dim, axes))
