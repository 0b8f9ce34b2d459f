"""Windows, sinks, soft caps, shared KV and the FP8 cache, on `cpu` and on the reference."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.masking_utils import sliding_window_causal_mask_function
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from ninelives.kernels.checksums import cell_labels
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.memory import reserve
from ninelives.kernels.reference import ReferenceKernels
from ninelives.selfcheck.batches import Span, with_spans
from tests.kernels.comparing import DTYPES, noise
from tests.support.parity.trial import open_batches

FP8 = "float8_e4m3fn"
LENGTH, CUTS = 120, (0, 1, 2, 17, 50, 51, 52, 119, 120)


class Lease:
    """One lease in a cache that starts full of NaN. Page 0 is not its own, and stays so."""

    def __init__(self, kernels, dtype, page_size, heads, kv_heads, head_dim, window=0):
        self.kernels, self.window, self.page_size = kernels, window, page_size
        self.pages = 1 + np.random.default_rng(0).permutation(-(-LENGTH // page_size))
        self.width, self.memory = (heads + 2 * kv_heads) * head_dim, []
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
        shape = CacheShape(num_layers=2, num_pages=1 + len(self.pages), dtype=dtype, window=window, **sizes)
        self.cache = kernels.kv_cache(
            shape, lambda size: self.memory.append(reserve(size)) or self.memory[-1]
        )
        self.memory[0][:] = 0xFF
        self.batches = open_batches(kernels, seats=1, page_size=page_size)

    def plan(self, start, end):
        """Page 0 stands for those before the window, and for all in the table that is not this cache's."""
        batch = self.batches.make([Span(start, end, self.pages, tokens=list(range(end)))])
        own, other = np.zeros((2, *batch.leases.page_table.shape), np.int32)
        first = self.first_seen(start) // self.page_size
        own[0, first : len(self.pages)] = self.pages[first:]
        full, windowed = (other, own) if self.window else (own, other)
        batch = replace(batch, leases=batch.leases._replace(page_table=full, window_table=windowed), plans={})
        self.cache.plan(batch)
        return batch

    def first_seen(self, position):
        return max(position + 1 - self.window, 0) if self.window else 0

    def attend(self, qkv, options, cuts=CUTS, *, spoils=True, visible_ends=None):
        """With `spoils`, what has left the window becomes NaN before each step."""
        kernels, results = self.kernels, []
        for start, end in pairwise(cuts):
            if spoils and (gone := self.first_seen(start)):
                junk = kernels.upload(np.full((gone, self.width), np.nan, np.float32))
                self.cache.store(self.plan(0, gone), 1, junk, options)
            batch = self.plan(start, end)
            if visible_ends is not None:
                batch = with_spans(kernels, batch, visible_ends[start:end])
            y = self.cache.attend(batch, 1, kernels.upload(qkv[start:end]), options)
            results.append(kernels.download(y))
        return np.concatenate(results)


def every_option(heads, head_dim):
    """The sinks range from one that takes all the weight to one that takes none."""
    sinks = np.resize(np.array([1, -2, 200, 0.5, -200], np.float32), heads)
    return AttentionOptions(scale=head_dim**-0.5, soft_cap=1.5, sinks=sinks, k_scale=0.03, v_scale=0.007)


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("family", [modeling_gpt_oss, modeling_gemma2])
def test_windows_sinks_and_soft_caps_match_transformers(backends, family):
    qkv, sinks, positions = noise(LENGTH, 8 * 10), noise(4), torch.arange(LENGTH)
    q, k, v = torch.from_numpy(qkv).view(1, LENGTH, 8, 10).transpose(1, 2).split([4, 2, 2], 1)
    mask = torch.where(
        sliding_window_causal_mask_function(9)(0, 0, positions[:, None], positions), 0, -np.inf
    )
    module = SimpleNamespace(num_key_value_groups=2, sinks=torch.from_numpy(sinks), training=False)
    expected, _ = family.eager_attention_forward(module, q, k, v, mask, scaling=0.4, softcap=2.0)
    options = AttentionOptions(
        scale=0.4, **{"soft_cap": 2.0} if family is modeling_gemma2 else {"sinks": sinks}
    )
    for kernels in backends:
        assert_close(
            Lease(kernels, "float32", 4, 4, 2, 10, 9).attend(qkv, options), expected.view(LENGTH, -1)
        )


@pytest.mark.parametrize("dtype", [*DTYPES, FP8])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 3, 1),
        (5, 7, 1, 22, 8),
        (16, 4, 2, 512, 33),
        (17, 2, 2, 130, 0),
        (100, 6, 2, 16, 21),
        (16, 2, 1, 8, 500),
    ],
    ids=str,
)
def test_attention_with_every_option_reads_nothing_before_the_window(backends, dtype, sizes):
    leases, (_, heads, _, head_dim, _) = [Lease(kernels, dtype, *sizes) for kernels in backends], sizes
    qkv = noise(LENGTH, leases[0].width)
    assert_close(*(lease.attend(qkv, every_option(heads, head_dim)) for lease in leases))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", FP8])
@pytest.mark.parametrize(("heads", "window"), [(1, 2), (1, 19), (5, 32), (5, 0)])
def test_every_option_gives_the_same_bits_under_any_page_size_or_cut(dtype, heads, window):
    """On a CPU with bf16 products, queries and weights may each be rounded by 2^-9 of their size."""
    cpu, options, qkv = (
        CpuKernels("bfloat16", threads=3),
        every_option(heads, 22),
        noise(LENGTH, (heads + 2) * 22),
    )
    whole, expected = (
        Lease(kernels, dtype, 16, heads, 1, 22, window).attend(qkv, options, (0, LENGTH))
        for kernels in (cpu, ReferenceKernels())
    )
    np.testing.assert_allclose(whole, expected, atol=2**-6, equal_nan=False)
    for page_size, cuts in [(1, CUTS), (5, CUTS), (17, range(LENGTH + 1)), (100, CUTS)]:
        ours = Lease(cpu, dtype, page_size, heads, 1, 22, window).attend(qkv, options, cuts)
        np.testing.assert_array_equal(ours, whole)


@pytest.mark.parametrize("window", [0, 7])
def test_a_layer_that_shares_kv_attends_to_what_another_stored(backends, window):
    qkv, q, options = noise(LENGTH, 8 * 22), noise(LENGTH, 4 * 22), every_option(4, 22)
    for kernels in backends:
        lease = Lease(kernels, "float32", 5, 4, 2, 22, window)
        expected = lease.attend(np.hstack([q, qkv[:, 4 * 22 :]]), options, spoils=False)
        lease.attend(qkv, options, spoils=False)
        np.testing.assert_array_equal(
            lease.attend(q, replace(options, is_shared=True), spoils=False), expected
        )


@pytest.mark.parametrize("scale", [1.0, 2.0**-5])
def test_an_fp8_cache_rounds_to_the_nearest_even_code_and_saturates(backends, scale):
    """With a window of 1, attention gives back the token's own value."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties, lower, upper = (codes[:-1] + codes[1:]) / 2, codes[:-1], codes[1:]
    given = [
        codes,
        ties,
        np.nextafter(ties, 0),
        np.nextafter(ties, np.inf),
        [1e-30, 449, 480, 1e30, np.inf, np.nan],
    ]
    nearest = [
        codes,
        np.where(np.arange(126) % 2, upper, lower),
        lower,
        upper,
        [0, 448, 448, 448, 448, np.nan],
    ]
    values, expected = (
        np.outer([scale, -scale], np.concatenate(one)).astype(np.float32) for one in (given, nearest)
    )
    qkv = np.hstack([np.zeros((2, 2 * values.shape[1]), np.float32), values])
    for kernels in backends:
        lease = Lease(kernels, FP8, 4, 1, 1, values.shape[1], 1)
        np.testing.assert_array_equal(
            lease.attend(qkv, AttentionOptions(scale=1, v_scale=scale), (0, 1, 2)), expected
        )


def test_a_key_of_nan_in_an_fp8_cache_reaches_the_result(backends):
    qkv = noise(3, 3 * 8)
    qkv[1, 8 + 5] = np.nan
    for kernels in backends:
        y = Lease(kernels, FP8, 4, 1, 1, 8).attend(qkv, every_option(1, 8), (0, 3))
        assert np.isnan(y).all(1).tolist() == [False, True, True]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", FP8])
@pytest.mark.parametrize("window", [0, 6])
def test_checksums_follow_the_caches_own_table_and_notice_any_byte(backends, dtype, window):
    for kernels in backends:
        lease = Lease(kernels, dtype, 5, 2, 2, 3, window)
        for start, end in pairwise((0, 3, 4, 15)):
            batch = lease.plan(start, end)
            for layer in range(2):
                qkv = kernels.upload(noise(end - start, lease.width, seed=layer))
                lease.cache.store(batch, layer, qkv, AttentionOptions(scale=1))
            lease.cache.write_checksums(batch)
        pages, labels = lease.pages[:3].tolist(), cell_labels(range(15)).reshape(3, 5)
        assert np.array_equal(lease.cache.read_labels(pages), labels)
        page_bytes = 2 * 2 * 2 * 3 * 5 * getattr(torch, dtype).itemsize
        for at in range(pages[1] * page_bytes, (pages[1] + 1) * page_bytes):
            lease.memory[0][at] ^= 0x80
            assert (lease.cache.read_labels(pages) != labels).sum(1).tolist() == [0, 1, 0]
            lease.memory[0][at] ^= 0x80


@pytest.mark.parametrize("window", [0, 9, 70])
def test_the_tokens_of_a_span_see_one_another_under_any_cuts_between_spans(backends, window):
    qkv, ends = noise(LENGTH, 8 * 10), np.repeat([0, 5, 0, 110, 113, 0], [2, 3, 2, 103, 3, 7])
    options = AttentionOptions(scale=0.4, is_bidirectional=True)

    def attend(kernels, options, cuts):
        return Lease(kernels, "float32", 16, 4, 2, 10, window).attend(qkv, options, cuts, visible_ends=ends)

    ours, expected = (attend(kernels, options, (0, LENGTH)) for kernels in backends)
    assert_close(ours, expected)
    np.testing.assert_array_equal(attend(backends[0], options, (0, 1, 6, 110, LENGTH)), ours)
    causal = attend(backends[0], replace(options, is_bidirectional=False), (0, LENGTH))
    assert ((causal != ours).any(1) == (ends > np.arange(LENGTH) + 1)).all()
