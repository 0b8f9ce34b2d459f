"""Each `cpu` kernel against the reference, on widths that fit no vector, in memory full of NaN."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.draw import NO_TOKEN, NON_FINITE
from ninelives.kernels.interface import CacheShape, DeltaWeights, Expert, Span
from ninelives.kernels.reference import ReferenceKernels
from ninelives.specs.model import RecurrentSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.weights.int8 import Int8
from ninelives.weights.quantised import Fp8, Int4
from ninelives.weights.stored import Stored
from tests.support.parity.picks import random_draw

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture
def backends():
    cpu = CpuKernels(threads=3)
    poison = [
        cpu.upload(np.full((1 << order, 16), np.nan, np.float32)) for order in range(14) for _ in range(4)
    ]
    cpu.download(poison[0])
    return cpu, ReferenceKernels()


@pytest.fixture
def store(tmp_path):
    def write(values, dtype):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        narrow = torch.from_numpy(values).to(getattr(torch, dtype))
        path.write_bytes(bytes(8) + narrow.view(torch.uint8).numpy().tobytes())
        return Stored(path, 8, values.shape, dtype)

    return write


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_agree(backends, compute):
    ours, expected = (kernels.download(compute(kernels)) for kernels in backends)
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 1, 1), (13, 37, 33), (110, 2101, 47), (5, 64, 64), (1, 70, 857)]
)
def test_projections(backends, store, dtype, rows, depth, width):
    weights = [store(noise(width, depth, seed=seed) / depth**0.5, dtype) for seed in (1, 2)]
    biases = [store(noise(width, seed=seed), dtype) for seed in (1, 2)]
    x, residual, tokens = noise(rows, depth), noise(rows, 2 * width), np.arange(width)[::-1].copy()
    assert_agree(backends, lambda k: k.linear(weights, biases)(k.upload(x), add=k.upload(residual)))
    assert_agree(backends, lambda k: k.linear(weights[:1], [])(k.upload(x)))
    assert_agree(backends, lambda k: k.swiglu(weights, biases)(k.upload(x)))
    assert_agree(backends, lambda k: k.linear(weights[:1], []).lookup(k.ids(tokens)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 33), (1101, 420)])
def test_int8_weights_are_the_nearest_multiples_of_one_scale_an_output(backends, store, dtype, depth, width):
    (cpu, reference), values = backends, noise(2, width, depth) / depth**0.5
    values[0, 0] = 0
    plain = [store(one, dtype) for one in values]
    weights, biases = [Int8.of(one) for one in plain], [store(noise(width), dtype)] * 2
    held = [cpu.download(cpu.linear([one], []).lookup(cpu.ids(np.arange(width)))) for one in weights]
    for rounded, exact in zip(held, (one.widened() for one in plain), strict=True):
        scales = np.maximum(abs(exact).max(1, keepdims=True), 1e-30) / 127
        assert abs((rounded - exact) / scales).max() < 0.5001
        assert abs(rounded / scales - (rounded / scales).round()).max() < 1e-4
    widened, x = [store(one, "float32") for one in held], noise(15, depth)
    for kind in ("linear", "swiglu"):
        ours = getattr(cpu, kind)(weights, biases)
        whole, expected = cpu.download(ours(cpu.upload(x))), getattr(reference, kind)(widened, biases)
        np.testing.assert_allclose(whole, expected(reference.upload(x)), rtol=1e-5, atol=2e-5)
        for rows in (1, 2, 7):
            assert np.array_equal(cpu.download(ours(cpu.upload(x[-rows:]))), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tile_height_gives_the_same_bits(backends, store, dtype):
    cpu, x = backends[0], noise(40, 1100)
    linear = cpu.linear([store(noise(70, 1100), dtype)], [])
    whole = cpu.download(linear(cpu.upload(x)))
    for rows in range(1, 26):
        assert np.array_equal(cpu.download(linear(cpu.upload(x[-rows:]))), whole[-rows:])


@pytest.mark.parametrize(("depth", "width"), [(2, 1), (37, 33), (2102, 47), (96, 870)])
def test_bfloat16_products_are_exact_for_bfloat16_inputs(backends, store, depth, width):
    cpu, x = CpuKernels("bfloat16", threads=3), torch.from_numpy(noise(110, depth)).bfloat16().float().numpy()
    weights = [store(noise(width, depth, seed=seed) / depth**0.5, "bfloat16") for seed in (1, 2)]
    assert_agree((cpu, backends[1]), lambda k: k.linear(weights, [])(k.upload(x)))
    assert_agree((cpu, backends[1]), lambda k: k.swiglu(weights, [])(k.upload(x)))
    assert_agree((cpu, backends[1]), lambda k: k.linear(weights[:1], []).lookup(k.ids(np.arange(width))))
    linear, wide = cpu.linear(weights, []), noise(40, depth)
    whole = cpu.download(linear(cpu.upload(wide)))
    for rows in range(1, 26):
        assert np.array_equal(cpu.download(linear(cpu.upload(wide[-rows:]))), whole[-rows:])


def test_parts_of_different_dtypes_fuse(backends, store):
    weights = [store(noise(9, 20, seed=seed), dtype) for seed, dtype in enumerate(DTYPES)]
    assert_agree(backends, lambda k: k.linear(weights, [])(k.upload(noise(3, 20))))


def quantised(store, form, width, depth, group_size):
    rng = np.random.default_rng([width, depth])
    quant = QuantSpec(
        method="fp8" if form == "fp8" else "gptq", block_rows=24, group_size=group_size, symmetric=False
    )
    size = quant.group_for(depth)
    groups = -(-depth // size)
    if form == "fp8":
        codes = store(np.clip(100 * noise(width, depth), -448, 448), "float8_e4m3fn")
        return Fp8(quant, codes, store(noise(-(-width // 24), groups) / (100 * depth**0.5), "float32"))
    codes, zeros = (
        store(rng.integers(-(2**31), 2**31, shape), "int32")
        for shape in ((depth // 8, width), (groups, -(-width // 8)))
    )
    order = store(rng.permutation(depth) // size, "int32") if form == "shuffled" else None
    return Int4("", quant, codes, store(noise(groups, width) / (7 * depth**0.5), "float16"), zeros, order)


@pytest.mark.parametrize("form", ["fp8", "int4", "shuffled"])
@pytest.mark.parametrize(
    ("depth", "width", "group_size"), [(8, 1, 128), (392, 70, 128), (1104, 33, -1), (400, 64, 168)]
)
def test_quantised_projections_agree_and_give_the_same_bits_at_every_height(
    backends, store, form, depth, width, group_size
):
    cpu, x, residual = backends[0], noise(40, depth), noise(40, 2 * width)
    weights = [
        quantised(store, form, width, depth, group_size),
        store(noise(width, depth) / depth**0.5, "bfloat16"),
    ]
    biases = [store(noise(width, seed=seed), "float16") for seed in (1, 2)]
    assert_agree(backends, lambda k: k.linear(weights, biases)(k.upload(x), add=k.upload(residual)))
    assert_agree(backends, lambda k: k.swiglu(weights[::-1], biases)(k.upload(x)))
    linear = cpu.linear(weights[:1], [])
    whole = cpu.download(linear(cpu.upload(x)))
    for rows in range(1, 14):
        assert np.array_equal(cpu.download(linear(cpu.upload(x[-rows:]))), whole[-rows:])


def test_every_fp8_number_widens_exactly(backends, store):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float().numpy().reshape(-1, 2)
    quant = QuantSpec(method="fp8", block_rows=128, group_size=128)
    weight = Fp8(quant, store(values, "float8_e4m3fn"), store(np.ones((1, 1), np.float32), "bfloat16"))
    for kernels in backends:
        products = kernels.linear([weight], [])(kernels.upload(np.eye(2, dtype=np.float32)))
        assert np.array_equal(kernels.download(products), values.T)


@pytest.mark.parametrize(
    ("rows", "count", "per_token", "renormalise"),
    [(1, 1, 1, True), (1, 37, 5, False), (130, 3, 2, True), (20, 40, 40, True)],
)
def test_experts(backends, store, rows, count, per_token, renormalise):
    hidden, width = (
        2101 if rows > 100 else 45,
        19,
    )  # at the greater width, an expert's rows make several blocks
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    experts = [
        Expert(
            *(
                store(noise(*shape, seed=3 * e + i) / shape[1] ** 0.5, "bfloat16")
                for i, shape in enumerate(shapes)
            )
        )
        for e in range(count)
    ]
    inputs = [noise(rows, hidden), 3 * noise(rows, count), noise(rows, hidden, seed=1)]
    assert_agree(backends, lambda k: k.experts(experts, per_token, renormalise)(*map(k.upload, inputs)))
    inputs[1][0, -1] = np.nan
    for kernels in backends:
        y = kernels.experts(experts, per_token, renormalise)(*map(kernels.upload, inputs))
        assert kernels.finite(y)().tolist() == [False] + [True] * (rows - 1)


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


def test_silu_holds_at_the_extremes(backends, store):
    weights = [store(np.array([row], np.float32), "float32") for row in ([1, 0], [0, 1])]
    x = np.array([[gate, 1] for gate in (-1e30, -100, -87, -20, -1e-30, 0, 20, 100, 1e30)], np.float32)
    assert_agree(backends, lambda k: k.swiglu(weights, [])(k.upload(x)))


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
