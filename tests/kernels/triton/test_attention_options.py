"""Windows, sinks, soft caps, shared KV, wide heads and the FP8 cache, under Triton's interpreter."""

import contextlib
from dataclasses import replace
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch

from ninelives.kernels.checksums import cell_labels
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.triton import attention, attention_plans
from ninelives.selfcheck.batches import Span, graph_shape, with_spans
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.checksums import check_checksums
from ninelives.selfcheck.fusions import check_fusions
from ninelives.selfcheck.trials import Trials
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker import taping
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.interpreted import Replay, open_trial, true_floats
from tests.support.parity.pools import count_rows
from tests.support.parity.trial import open_batches
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

FP8 = "float8_e4m3fn"


class Pools:
    """A cache on each backend with two leases, and a last page that is full of NaN."""

    def __init__(
        self, trial, heads, kv_heads, dim, *, length, window=0, dtype=None, sinks=False, drafts=3, **options
    ):
        self.size, self.window, self.visible_ends = 5, window, None
        count = -(-length // self.size)
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "page_size": self.size}
        shape = CacheShape(
            num_layers=1, num_pages=2 * count + 1, dtype=dtype or trial.dtype, window=window, **sizes
        )
        self.trial, self.width, self.q_width = trial, (heads + 2 * kv_heads) * dim, heads * dim
        self.pages, self.spoilt = trial.rng.permutation(2 * count).reshape(2, count), 2 * count
        self.of = {k: k.kv_cache(shape) for k in trial.backends}
        limits = {"page_size": self.size, "drafts": drafts, "length": length + 5, "tokens": length + 5}
        self.batches = {k: open_batches(k, **limits) for k in trial.backends}
        logits = np.linspace(5, -2, heads, dtype=np.float32)
        self.options = {
            k: AttentionOptions(scale=dim**-0.5, sinks=k.send(logits) if sinks else None, **options)
            for k in trial.backends
        }
        self.write(Span(0, self.size, [self.spoilt]), np.nan)

    def plan(self, kernels, spans):
        """Only the table for this cache is sound, and of that only the entries in the window."""
        firsts = [max(one.start + 1 - self.window, 0) // self.size * bool(self.window) for one in spans]
        spans = [
            replace(one, pages=[*[self.spoilt] * first, *one.pages[first:]])
            for one, first in zip(spans, firsts, strict=True)
        ]
        batch = self.batches[kernels].make(spans)
        other = kernels.send(np.full(batch.leases.page_table.shape, self.spoilt, np.int32))
        leases = batch.leases._replace(**{"page_table" if self.window else "window_table": other})
        self.of[kernels].plan(batch := replace(batch, leases=leases, plans={}))
        return batch

    def write(self, span, spread=1.0):
        qkv = self.trial.noise(span.end - span.start, self.width, spread=spread)
        self.trial.both(lambda k: self.of[k].store(self.plan(k, [span]), 0, k.upload(qkv), self.options[k]))

    def attend(self, *spans):
        """A second layer shares the keys and values, and is read first."""
        qkv, q = (self.trial.noise(count_rows(spans), width) for width in (self.width, self.q_width))
        for one in spans:
            if self.window and one.start >= self.window:
                self.write(Span(one.start - self.window, one.start - self.window + 1, one.pages), np.nan)

        def layers(k):
            batch, cache, options = self.plan(k, spans), self.of[k], self.options[k]
            if self.visible_ends:
                batch = with_spans(k, batch, self.visible_ends)
            y = cache.attend(batch, 0, k.upload(qkv), options)
            return k.join(cache.attend(batch, 0, k.upload(q), replace(options, is_shared=True)), y)

        self.trial.agree(f"attention at {[(one.start, one.end) for one in spans]}", layers)


def attend(dtype, capability, is_deterministic, sizes, context, options):
    trial = open_trial(dtype, capability, DeviceSpec(is_deterministic=is_deterministic))
    with true_floats() if capability or dtype == "bfloat16" else contextlib.nullcontext():
        pools = Pools(trial, *sizes, length=context + 30, **options)
        one, other = pools.pages
        first = max(context - options.get("window", context), 0)
        pools.write(Span(first, context, one))
        pools.attend(Span(context, context + 19, one), Span(0, 2, other))
        pools.attend(Span(2, 3, other), Span(context + 19, context + 22, one, drafts=2))
    assert not trial.kernels.context.counters.any()


ALL = {"sinks": True, "soft_cap": 1.5}
SCALED = {"dtype": FP8, "k_scale": 0.006, "v_scale": 1.7}
# A stripe is 128 keys of these narrow heads. At 500, the stripes of a window of 200 come round to split 0.
STEPS = {
    "a window of 1": ("float32", 0, False, (2, 1, 6), 9, {"window": 1}),
    "a window inside a tile": ("float32", 0, False, (6, 2, 6), 120, {"window": 7, **ALL}),
    "a window over splits": ("float32", 0, False, (2, 1, 6), 500, {"window": 200, **ALL}),
    "a window over fixed splits": ("float32", 0, True, (2, 1, 6), 500, {"window": 200, **ALL}),
    "sinks and a cap over splits": ("float32", 0, False, (3, 1, 6), 140, ALL),
    "heads of 512": ("float16", 0, False, (4, 1, 512), 33, {}),
    "heads of 300 in float32": ("float32", 0, True, (2, 1, 300), 33, {}),
    "FP8 as bytes": ("float32", 0, False, (2, 1, 7), 20, SCALED),
    "FP8 as bytes, in bfloat16": ("bfloat16", 80, False, (4, 2, 6), 20, {**SCALED, "window": 9, **ALL}),
    "FP8 as a type": ("float16", 89, False, (2, 1, 6), 20, {**SCALED, **ALL}),
    "scales without FP8": ("float32", 0, False, (2, 1, 6), 3, {"k_scale": 0.1, "v_scale": 3.0}),
}


@pytest.mark.parametrize("name", STEPS)
def test_prompts_and_drafts_match_the_reference(interpret, name):
    interpret(attend, *STEPS[name])


def attend_in_spans(is_deterministic, window, length):
    """Long and short rows have spans, and one starts inside its own. The next step has none."""
    trial = open_trial(spec=DeviceSpec(is_deterministic=is_deterministic))
    pools = Pools(trial, 2, 1, 6, length=130 + length, window=window, is_bidirectional=True)
    one, other = pools.pages
    pools.write(Span(0, 100, one))
    pools.write(Span(0, 122, other))
    pools.visible_ends = [0, 0, *[102 + length] * length, 0, *[106 + length] * 3, *[131] * 9, 0]
    pools.attend(Span(100, 106 + length, one), Span(122, 132, other))
    pools.visible_ends = None
    pools.attend(Span(106 + length, 109 + length, one))


@pytest.mark.parametrize("sizes", [(False, 7, 40), (True, 50, 40), (False, 0, 30)])
def test_the_tokens_of_a_span_see_one_another(interpret, sizes):
    interpret(attend_in_spans, *sizes)


def store_and_read(dtype, capability):
    """Each code, each tie and the values beside that. A lone key's weight is 1, so its value comes back."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = np.concatenate(
        [codes, ties, ties * (1 - 2**-7), ties * (1 + 2**-7), [464, 500, 6e4, np.inf, np.nan]]
    )
    given = torch.tensor(np.resize([sizes, -sizes], (4, 256))).to(getattr(torch, dtype)).float()
    k = open_trial(dtype, capability).kernels
    shape = CacheShape(
        num_layers=1, num_heads=1, num_kv_heads=1, head_dim=256, page_size=1, num_pages=4, dtype=FP8
    )
    with true_floats(), k.guard():
        cache = k.kv_cache(shape)
        cache.plan(batch := open_batches(k, page_size=1).make([Span(0, 1, [page]) for page in range(4)]))
        qkv = k.upload(np.pad(given.numpy(), ((0, 0), (512, 0))))
        read = k.download(cache.attend(batch, 0, qkv, AttentionOptions(scale=1)))
    np.testing.assert_array_equal(read, given.clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy())


@pytest.mark.parametrize(("dtype", "capability"), [("float32", 80), ("bfloat16", 80), ("float16", 89)])
def test_an_fp8_cache_rounds_as_torch_does(interpret, dtype, capability):
    interpret(store_and_read, dtype, capability)


def labels_in_a_window():
    """The cells have an odd number of bytes."""
    trial = open_trial()
    pools, k = Pools(trial, 1, 1, 3, length=10, window=4, dtype=FP8), trial.kernels
    cache, pages, tokens = pools.of[k], pools.pages[0].tolist(), [1, 0, 0, 1, 1, 1, 0, 1, 0, 0]

    def wrong_cells():
        return np.flatnonzero(cache.read_labels(pages).ravel() != cell_labels(tokens)).tolist()

    pools.write(span := Span(0, 10, pages, tokens=tokens))
    cache.write_checksums(pools.plan(k, [span]))
    found = [wrong_cells()]
    cache.pool.view(torch.uint8)[0, pages[0], 1, 2, 0, 2] ^= 0x80
    cache.zero(pages[1:], 4)
    return [*found, wrong_cells()]


def test_checksums_go_through_the_window_s_table(interpret):
    assert interpret(labels_in_a_window) == [[], [2, 9]]


def replay_in_a_window():
    trial = open_trial()
    pools = Pools(trial, 2, 1, 6, length=300, window=70, **SCALED, **ALL)
    one, other = pools.pages

    def work(k, batch, x):
        y = pools.of[k].attend(batch, 0, x, pools.options[k])
        shared = pools.of[k].attend(batch, 0, k.scale(y, 3), replace(pools.options[k], is_shared=True))
        return k.soft_cap(shared, 0.2)

    pools.write(Span(0, 290, one))
    replay = Replay(pools, 2, 2, work)
    replay.step([Span(0, 1, other), Span(127, 129, one, drafts=1)])
    replay.step([Span(290, 291, one)])


def test_a_captured_pass_follows_the_window_of_later_steps(interpret):
    interpret(replay_in_a_window)


def work_of_a_decode(window, context, is_deterministic):
    """Return its splits, and how many blocks of keys it loads."""
    k = open_trial(spec=DeviceSpec(is_deterministic=is_deterministic)).kernels
    sizes = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 16, "page_size": 16}
    shape = CacheShape(num_layers=1, num_pages=1, dtype="float32", window=window, **sizes)
    batch = open_batches(k, length=context + 1).make([Span(context, context + 1)], graph_shape(1, 0))
    cache = k.kv_cache(shape)
    cache.plan(batch)
    with mock.patch.object(attention, "load_cells", wraps=attention.load_cells) as load, k.guard():
        k.download(cache.attend(batch, 0, k.upload(np.ones((1, 48), np.float32)), AttentionOptions(scale=1)))
    (launch,) = attention_plans.Planner(k.context, shape).plan(batch, "")
    return launch.splits, load.call_count // 2


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_work_follows_the_window_and_not_the_context(interpret, is_deterministic):
    assert interpret(work_of_a_decode, 128, 100_000, is_deterministic) == (2, 3)


def self_check(folder):
    """A false alarm would refuse to start on sound kernels."""
    spec = worker_spec(folder, "triton", dtype="bfloat16", device=DeviceSpec(graph_sizes=(4,)))
    model = msgspec.structs.replace(spec.model, attention_sinks=True, attention_soft_cap=50.0, kv_dtype=FP8)
    spec, trial = msgspec.structs.replace(spec, model=model), open_trial("bfloat16", 80)
    with true_floats():
        check("attention", spec, *trial.backends)
        check_fusions(spec, *trial.backends)
        check_checksums(spec, trial.kernels)
        trials = Trials(spec, *trial.backends)
        return {one.shape for one in trials.candidates() if "attention" in one.operation}


def test_the_self_check_passes_every_option_and_tunes_each_group(interpret, tmp_path):
    write_tiny(tmp_path, "gemma4_e2b", dtype="bfloat16", num_attention_heads=2, num_key_value_heads=1)
    assert interpret(self_check, tmp_path) == {"2 heads of 12 on 1, windowed, FP8", "2 heads of 40 on 1, FP8"}


def test_gemma_4_replays_as_the_reference_runs_it(interpret, tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3}
    write_tiny(tmp_path, "gemma4_e2b", **layers, **heads)
    assert interpret(taping.replay_against_the_reference, tmp_path, None) == 7
