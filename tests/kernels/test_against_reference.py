"""Each `cpu` kernel against the reference, on widths that fit no vector, in memory full of NaN."""

import random
from itertools import pairwise, product
from typing import get_args

import numpy as np
import pytest

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.draw import NON_FINITE
from ninelives.kernels.interface import AttentionOptions, CacheShape, DeltaWeights
from ninelives.kernels.reference import ReferenceKernels
from ninelives.selfcheck.batches import Span
from ninelives.specs.model import Activation, RecurrentSpec
from tests.kernels.comparing import DTYPES, assert_agree, noise
from tests.support.parity import Trial, picks, pools, steps
from tests.support.parity.pools import in_slot
from tests.support.parity.trial import ints, open_batches


def planned(kernels, pool, spans, **limits):
    pool.plan(batch := open_batches(kernels, **limits).make(spans))
    return batch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "dim", "taps"), [(1, 1, 1, 1, 1), (2, 6, 21, 37, 4), (2, 2, 128, 64, 2)]
)
def test_recurrence_ignores_what_a_slot_held(backends, dtype, key_heads, heads, key_dim, dim, taps):
    shape = RecurrentSpec(
        layers=(0, 1), key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=dim, taps=taps
    )
    width = shape.channels + shape.value_width + 2 * heads
    states = {kernels: kernels.state_pool(shape, 4, dtype) for kernels in backends}

    def recur(kernels, spans, x):
        small = {
            "taps": noise(taps, shape.channels),
            "decay": abs(noise(2, heads)) / 9,
            "gain": noise(1, dim),
        }
        weights = DeltaWeights(eps=0.01, **{name: kernels.upload(values) for name, values in small.items()})
        batch = planned(kernels, states[kernels], spans, has_saves=True)
        return states[kernels].recur(batch, 1, weights, kernels.upload(x))

    for kernels in backends:
        recur(kernels, [in_slot(0, 5, slot) for slot in range(4)], np.full((20, width), np.nan, np.float32))
    for sources, spans in [
        ({0: -1, 1: -1}, [in_slot(0, 1, 0), in_slot(0, 70, 1, (2, 2), (70, 3))]),
        ({1: 2}, [in_slot(70, 71, 3), in_slot(2, 9, 1), in_slot(1, 3, 0)]),
    ]:
        for pool in states.values():
            pool.initialise(sources)
        x = noise(sum(span.end - span.start for span in spans), width)
        assert_agree(backends, lambda k, s=spans, x=x: recur(k, s, x))


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100])
def test_norm_rope_and_take(backends, width):
    x, angles = noise(19, 6 * width), noise(19, width)
    table, positions = np.hstack([np.cos(angles), np.sin(angles)]), range(17, -2, -1)
    assert_agree(backends, lambda k: k.rms_norm(noise(width), 0.01)(k.upload(x[:, :width])))
    assert_agree(backends, lambda k: k.rope(k.upload(x), ints(k, positions), table, 2, 2 * width))
    assert_agree(backends, lambda k: k.rope(k.upload(x), ints(k, positions), table, 2, 3 * width))
    assert_agree(backends, lambda k: k.head_norm(noise(5, width), 0.01)(k.upload(x)))
    assert_agree(backends, lambda k: k.sigmoid_gate(k.upload(x), k.upload(50 * x[::-1])))
    assert_agree(backends, lambda k: k.sigmoid_gate(k.upload(x), k.upload(angles[:, :1])))
    assert_agree(backends, lambda k: k.columns(k.upload(x), np.arange(6 * width)[::-2].copy()))
    assert_agree(backends, lambda k: k.take(k.upload(x), ints(k, [18, 0, 0, -1, 7])))
    assert_agree(backends, lambda k: k.join(k.upload(angles), k.upload(x)))
    for kernels in backends:
        target, expected = kernels.upload(x), x.copy()
        kernels.put(target, ints(kernels, [18, 0, -1, 7]), kernels.upload(-x[:4]))
        expected[[18, 0, 7]] = -x[[0, 1, 3]]
        assert np.array_equal(kernels.download(target), expected)


@pytest.mark.parametrize("width", [1, 17, 512])
def test_activations_scales_and_soft_caps(backends, width):
    gate, up = 6 * noise(2, 19, width)

    def with_inputs(k, activation):
        """The inputs are joined on, since neither may be overwritten."""
        inputs = k.upload(gate), k.upload(up)
        return k.join(k.activate(*inputs, activation), k.join(*inputs))

    for activation in get_args(Activation):
        assert_agree(backends, lambda k, a=activation: with_inputs(k, a))
    assert_agree(backends, lambda k: k.scale(k.upload(gate), 0.3))
    assert_agree(backends, lambda k: k.scale(k.upload(gate), -53.0, k.upload(up)))
    assert_agree(backends, lambda k: k.soft_cap(k.upload(gate), 5.0))


def test_a_soft_cap_is_exact_at_every_size_and_keeps_nan(backends):
    sizes = np.array([0, *np.geomspace(1e-20, 1e30, 2000), np.inf, np.nan], np.float32)
    x = np.stack([sizes, -sizes])
    for kernels in backends:
        ours = kernels.download(kernels.soft_cap(kernels.upload(x), 30.0))
        np.testing.assert_allclose(ours, 30 * np.tanh(x.astype(float) / 30), rtol=5e-7)


def test_nan_passes_through_every_activation(backends):
    gate, up = np.array([[[np.nan, 1]], [[1, np.nan]]], np.float32)
    for k, activation in product(backends, get_args(Activation)):
        assert np.isnan(k.download(k.activate(k.upload(gate), k.upload(up), activation))).all()


def test_row_operations_chain_at_the_widest_heads(backends):
    x, angles, positions = noise(9, 3 * 512), noise(9, 256), range(9)
    table, repeated = np.hstack([np.cos(angles), np.sin(angles)]), np.r_[0:1536, 1024:1536]

    def heads(k):
        y = k.head_norm(noise(4, 512), 0.01)(k.columns(k.upload(x), repeated))
        y = k.rope(k.rope(y, ints(k, positions), table, 3, 512), ints(k, positions), table, 2, 512)
        return k.rms_norm(noise(2048 + 256), 0.01)(k.join(y, k.upload(angles)))

    assert_agree(backends, heads)


def test_a_value_that_is_not_finite_is_seen_in_every_column(backends):
    x = noise(40, 37)
    x[range(37), range(37)] = ([np.nan, np.inf, -np.inf] * 13)[:37]
    for kernels in backends:
        batch = open_batches(kernels, seats=39).make([*[Span(0, 1)] * 35, Span(0, 3), Span(0, 2)])
        kernels.flag_non_finite(kernels.upload(x), batch)
        assert kernels.fetch(batch.outputs.faults).wait()[0].tolist() == [NON_FINITE] * 36 + [0]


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

    def attend(kernels, spans, layer, qkv, scale=head_dim**-0.5, **options):
        batch = planned(kernels, caches[kernels], spans, page_size=page_size)
        return caches[kernels].attend(
            batch, layer, kernels.upload(qkv), AttentionOptions(scale=scale, **options)
        )

    for kernels in backends:
        for layer in range(2):
            attend(kernels, [Span(0, cells, pages)], layer, np.full((cells, width), np.nan, np.float32))
    for step in [((0, 1), (0, 53)), ((1, 3), (53, 54)), ((3, 90), (54, 59))]:
        spans = [Span(*step[0], pages[:count]), Span(*step[1], pages[count:])]
        qkv = noise(sum(end - start for start, end in step), width)
        assert_agree(backends, lambda k, s=spans, x=qkv: attend(k, s, 1, x))
    assert_agree(backends, lambda k: attend(k, spans, 1, qkv, 0.3 * head_dim**-0.5))
    for kernels, cache in caches.items():
        batch = planned(kernels, cache, [Span(0, 3, pages)], page_size=page_size)
        cache.store(batch, 0, kernels.upload(noise(3, width)), AttentionOptions(scale=1))
    assert_agree(backends, lambda k: attend(k, [Span(3, 40, pages)], 0, noise(37, width), skip_first=True))


@pytest.mark.parametrize("head_dim", [4, 22, 64, 130])
def test_bfloat16_attention_is_within_its_rounding_and_the_same_under_any_page_size_or_cut(head_dim):
    """Queries and weights may each be rounded by 2^-9 of their size, and the values are of size 1."""
    qkv = noise(91, 10 * head_dim)

    def attend(kernels, page_size, cuts):
        pages = np.random.default_rng(0).permutation(100 // page_size + 1)
        sizes = {"num_heads": 6, "num_kv_heads": 2, "head_dim": head_dim, "page_size": page_size}
        cache = kernels.kv_cache(CacheShape(num_layers=1, num_pages=len(pages), dtype="bfloat16", **sizes))
        stale = np.full((len(pages) * page_size, qkv.shape[1]), np.nan, np.float32)

        def step(start, x):
            batch = planned(kernels, cache, [Span(start, start + len(x), pages)], page_size=page_size)
            return kernels.download(
                cache.attend(batch, 0, kernels.upload(x), AttentionOptions(scale=head_dim**-0.5))
            )

        step(0, stale)
        return np.concatenate([step(start, qkv[start:end]) for start, end in pairwise(cuts)])

    cpu = CpuKernels("bfloat16", threads=3)
    whole = attend(cpu, 16, (0, 91))
    np.testing.assert_allclose(whole, attend(ReferenceKernels(), 16, (0, 91)), atol=2**-6, equal_nan=False)
    for page_size in (1, 5, 16, 17, 100):
        np.testing.assert_array_equal(attend(cpu, page_size, (0, 1, 2, 17, 50, 51, 91)), whole)


@pytest.mark.parametrize("vocab", [1, 2, 16, 37, 1001])
def test_both_backends_pick_the_same_tokens(backends, vocab):
    picks.sampling(Trial(backends[0], "float32"), vocab, 400)


@pytest.mark.parametrize("vocab", [1, 21, 1001])
def test_scores(backends, vocab):
    logits = 3 * noise(30, vocab)
    logits[::3] = logits[::3].round()
    logits[1], logits[-1, 0] = 0, -np.inf
    tokens, counts = np.arange(30) * 7 % vocab, np.minimum(np.arange(30), vocab)
    ours, expected = (picks.scores(k, logits, tokens, counts) for k in backends)
    assert ours[0] == expected[0] and ours[0][-1] == [0]
    assert ours[1] == pytest.approx(expected[1], abs=1e-5)


SHARED_CASES = steps.CASES | {
    name: case
    for name, case in (picks.CASES | pools.CASES).items()
    if name.startswith(("score", "processed", "drafts"))
}


@pytest.mark.parametrize("name", SHARED_CASES)
def test_the_cases_that_every_backend_takes(backends, name):
    SHARED_CASES[name](Trial(backends[0], "float32"))


@pytest.mark.parametrize("seed", range(1, 5))
def test_long_runs_of_random_steps(backends, seed):
    steps.steps(Trial(backends[0], "float32"), seed, 6, 18, seed % 2 == 0, seed)


def search(log, shortest, longest, drafts):
    """Try every earlier ending, then copy from the best one token by token."""
    found = [
        (size, end)
        for size in range(shortest, longest + 1)
        for end in range(size, len(log))
        if log[end - size : end] == log[-size:]
    ]
    (size, end), extended = max(found, default=(0, len(log) - 1)), list(log)
    for ahead in range(drafts):
        extended.append(extended[end + ahead])
    return size, extended[len(log) :], extended


@pytest.mark.parametrize(("shortest", "longest", "drafts"), [(1, 1, 1), (1, 4, 3), (2, 3, 7), (3, 40, 2)])
def test_ngrams_are_those_of_a_brute_force_search(backends, shortest, longest, drafts):
    rng = random.Random(longest)
    logs = [rng.choices(range(rng.randint(1, 6)), k=rng.randint(2, 30)) for _ in range(200)]
    expected = [search(log, shortest, longest, drafts) for log in logs]
    for kernels in backends:
        assert steps.ngrams(kernels, logs, shortest, longest, drafts) == expected


def test_a_row_keeps_its_picks_up_to_the_first_that_differs_from_its_draft(backends):
    for kernels in backends:
        spans = [
            Span(1, 5, drafts=3, tokens=[9, 8, 1, 2, 3], saves=[(3, 6), (5, 7)]),
            Span(0, 2, tokens=[4, 5]),
        ]
        batch = open_batches(kernels, seats=2, vocab_size=10, drafts=3, has_saves=True).make(spans)
        kernels.write(batch.outputs.sampled, np.array([1, 7, 3, 4, NON_FINITE], np.int32))
        kernels.accept(batch)
        outputs, leases = batch.outputs, batch.leases
        arrays = (batch.tokens, batch.positions, batch.save_slots, batch.last_tokens, outputs.num_sampled)
        arrays += (outputs.faults, leases.lengths, leases.computed, leases.tokens[:, :4])
        assert [one.tolist() for one in kernels.fetch(*arrays).wait()] == [
            [8, 1, 2, 3, 4, 5],
            [1, 2, 3, 4, 0, 1],
            [-1, 6, -1, -1, -1, -1],
            [1, 5],
            [2, 1],
            [0, NON_FINITE],
            [3, 4],
            [2, 3],
            [[4, 5, 0, 0], [9, 8, 1, 7]],
        ]


def test_a_steps_tables_outlive_a_download_between_its_layers(backends):
    shape = CacheShape(
        num_layers=2, num_heads=1, num_kv_heads=1, head_dim=8, page_size=4, num_pages=3, dtype="float32"
    )

    def second_layer(kernels):
        cache = kernels.kv_cache(shape)
        batch = planned(kernels, cache, [Span(0, 9, range(3))], page_size=4)
        kernels.download(cache.attend(batch, 0, kernels.upload(noise(9, 24)), AttentionOptions(scale=0.3)))
        reusing_freed_memory = [np.zeros(size, np.int64) for size in range(1, 9) for _ in range(20)]
        y = cache.attend(
            batch,
            1,
            kernels.upload(noise(9, 24, seed=len(reusing_freed_memory))),
            AttentionOptions(scale=0.3),
        )
        return kernels.upload(kernels.download(y))

    assert_agree(backends, second_layer)
