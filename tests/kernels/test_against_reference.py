"""Each `cpu` kernel against the reference, on widths that fit no vector, in memory full of NaN."""

import random
from itertools import pairwise

import numpy as np
import pytest

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.draw import NO_TOKEN, NON_FINITE
from ninelives.kernels.interface import CacheShape, DeltaWeights, Span
from ninelives.kernels.reference import ReferenceKernels
from ninelives.specs.model import RecurrentSpec
from tests.kernels.comparing import DTYPES, assert_agree, noise
from tests.support.parity.picks import random_draw


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "dim", "taps"), [(1, 1, 1, 1, 1), (2, 6, 21, 37, 4), (2, 2, 128, 64, 2)]
)
def test_recurrence_ignores_what_a_slot_held(backends, dtype, key_heads, heads, key_dim, dim, taps):
    shape = RecurrentSpec(
        layers=(0, 1), key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=dim, taps=taps
    )
    width = shape.channels + shape.value_width + 2 * heads
    pools = {kernels: kernels.state_pool(shape, 4, dtype) for kernels in backends}

    def recur(kernels, spans, x):
        small = {
            "taps": noise(taps, shape.channels),
            "decay": abs(noise(2, heads)) / 9,
            "gain": noise(1, dim),
        }
        weights = DeltaWeights(eps=0.01, **{name: kernels.upload(values) for name, values in small.items()})
        return pools[kernels].recurrence(spans)(1, weights, kernels.upload(x))

    for kernels in backends:
        recur(
            kernels, [Span(0, 5, None, slot) for slot in range(4)], np.full((20, width), np.nan, np.float32)
        )
    for sources, spans in [
        ({0: -1, 1: -1}, [Span(0, 1, None, 0), Span(0, 70, None, 1, [(2, 2), (70, 3)])]),
        ({1: 2}, [Span(70, 71, None, 3), Span(2, 9, None, 1), Span(1, 3, None, 0)]),
    ]:
        for pool in pools.values():
            pool.initialise(sources)
        x = noise(sum(span.end - span.start for span in spans), width)
        assert_agree(backends, lambda k, s=spans, x=x: recur(k, s, x))


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100])
def test_norm_rope_and_take(backends, width):
    x, angles = noise(19, 6 * width), noise(19, width)
    assert_agree(backends, lambda k: k.rms_norm(noise(width), 0.01)(k.upload(x[:, :width])))
    assert_agree(backends, lambda k: k.rope(np.cos(angles), np.sin(angles), 2, 2 * width)(k.upload(x)))
    assert_agree(backends, lambda k: k.rope(np.cos(angles), np.sin(angles), 2, 3 * width)(k.upload(x)))
    assert_agree(backends, lambda k: k.head_norm(noise(5, width), 0.01)(k.upload(x)))
    assert_agree(backends, lambda k: k.sigmoid_gate(k.upload(x), k.upload(50 * x[::-1])))
    assert_agree(backends, lambda k: k.sigmoid_gate(k.upload(x), k.upload(angles[:, :1])))
    assert_agree(backends, lambda k: k.columns(k.upload(x), np.arange(6 * width)[::-2].copy()))
    assert_agree(backends, lambda k: k.take(k.upload(x), np.array([18, 0, 0, 7])))
    assert_agree(backends, lambda k: k.join(k.upload(angles), k.upload(x)))
    for kernels in backends:
        target, expected = kernels.upload(x), x.copy()
        kernels.put(target, np.array([18, 0, 7]), kernels.upload(-x))
        expected[[18, 0, 7]] = -x[:3]
        assert np.array_equal(kernels.download(target), expected)


def test_finite_sees_every_column(backends):
    x = noise(40, 37)
    x[range(37), range(37)] = ([np.nan, np.inf, -np.inf] * 13)[:37]
    for kernels in backends:
        assert kernels.finite(kernels.upload(x))().tolist() == [False] * 37 + [True] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("page_size", "heads", "kv_heads", "head_dim"),
    [(1, 1, 1, 2), (5, 7, 1, 22), (16, 6, 2, 64), (17, 2, 2, 130), (100, 4, 2, 16)],
)
def test_attention_ignores_stale_cells(backends, dtype, page_size, heads, kv_heads, head_dim):
    count, width = -(-90 // page_size), (heads + 2 * kv_heads) * head_dim
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    shape = CacheShape(num_layers=2, num_pages=2 * count, dtype=dtype, **sizes)
    caches = {kernels: kernels.kv_cache(shape) for kernels in backends}
    pages, cells = np.random.default_rng(0).permutation(2 * count), 2 * count * page_size
    for kernels, cache in caches.items():
        attend = cache.attention([Span(0, cells, pages)])
        for layer in range(2):
            attend(layer, kernels.upload(np.full((cells, width), np.nan, np.float32)))
    for step in [((0, 1), (0, 53)), ((1, 3), (53, 54)), ((3, 90), (54, 59))]:
        spans = [Span(*step[0], pages[:count]), Span(*step[1], pages[count:])]
        qkv = noise(sum(end - start for start, end in step), width)
        assert_agree(backends, lambda k, s=spans, x=qkv: caches[k].attention(s)(1, k.upload(x)))
    for kernels, cache in caches.items():
        cache.writer([Span(0, 3, pages)])(0, kernels.upload(noise(3, width)))
    spans, qkv = [Span(3, 40, pages)], noise(37, width)
    assert_agree(backends, lambda k: caches[k].attention(spans, skip_first=True)(0, k.upload(qkv)))


@pytest.mark.parametrize("head_dim", [4, 22, 64, 130])
def test_bfloat16_attention_is_within_its_rounding_and_the_same_under_any_page_size_or_cut(head_dim):
    """Queries and weights may each be rounded by 2^-9 of their size, and the values are of size 1."""
    qkv = noise(91, 10 * head_dim)

    def attend(kernels, page_size, cuts):
        pages = np.random.default_rng(0).permutation(100 // page_size + 1)
        sizes = {"num_heads": 6, "num_kv_heads": 2, "head_dim": head_dim, "page_size": page_size}
        cache = kernels.kv_cache(CacheShape(num_layers=1, num_pages=len(pages), dtype="bfloat16", **sizes))
        stale = np.full((len(pages) * page_size, qkv.shape[1]), np.nan, np.float32)
        cache.writer([Span(0, len(stale), pages)])(0, kernels.upload(stale))
        return np.concatenate(
            [
                kernels.download(
                    cache.attention([Span(start, end, pages)])(0, kernels.upload(qkv[start:end]))
                )
                for start, end in pairwise(cuts)
            ]
        )

    cpu = CpuKernels("bfloat16", threads=3)
    whole = attend(cpu, 16, (0, 91))
    np.testing.assert_allclose(whole, attend(ReferenceKernels(), 16, (0, 91)), atol=2**-6, equal_nan=False)
    for page_size in (1, 5, 16, 17, 100):
        np.testing.assert_array_equal(attend(cpu, page_size, (0, 1, 2, 17, 50, 51, 91)), whole)


@pytest.mark.parametrize("vocab", [1, 2, 16, 37, 1001])
def test_both_backends_pick_the_same_tokens(backends, vocab):
    rng, logits = random.Random(vocab), 3 * noise(400, vocab)
    logits[::3] = logits[::3].round()  # ties
    logits[7, -1] = np.nan
    draws = [random_draw(rng, vocab) for _ in logits]
    draws[8].banned = np.arange(vocab)
    ours, expected = (k.read(k.sample(k.upload(logits), draws))() for k in backends)
    assert ours == expected
    assert ours[7:9] == [NON_FINITE, NO_TOKEN]


@pytest.mark.parametrize("vocab", [1, 21, 1001])
def test_scores(backends, vocab):
    logits = 3 * noise(30, vocab)
    logits[::3] = logits[::3].round()
    logits[1], logits[-1, 0] = 0, -np.inf
    tokens, counts = np.arange(30) * 7 % vocab, np.minimum(np.arange(30), vocab)
    ours, expected = (k.score(k.upload(logits), k.ids(tokens), counts)() for k in backends)
    assert ours.pop() is expected.pop() is None
    for one, other in zip(ours, expected, strict=True):
        assert (one.rank, one.top_ids) == (other.rank, other.top_ids)
        assert [one.logprob, *one.top_logprobs] == pytest.approx(
            [other.logprob, *other.top_logprobs], abs=1e-5
        )


def test_a_steps_tables_outlive_a_download_between_its_layers(backends):
    shape = CacheShape(
        num_layers=2, num_heads=1, num_kv_heads=1, head_dim=8, page_size=4, num_pages=3, dtype="float32"
    )

    def second_layer(kernels):
        attend = kernels.kv_cache(shape).attention([Span(0, 9, np.arange(3))])
        kernels.download(attend(0, kernels.upload(noise(9, 24))))
        reusing_freed_memory = [np.zeros(size, np.int64) for size in range(1, 9) for _ in range(20)]
        y = attend(1, kernels.upload(noise(9, 24, seed=len(reusing_freed_memory))))
        return kernels.upload(kernels.download(y))

    assert_agree(backends, second_layer)
