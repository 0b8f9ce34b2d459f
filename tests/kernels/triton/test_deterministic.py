"""Under --deterministic, each row's sums are taken in one order, whatever else is in the step.

Here a product adds its terms one by one in fp32, so that any other order or split shows in the bits.
Without the flag, they must differ.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ninelives.kernels.compare import Disagreement
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.projections import Expert, Routing
from ninelives.selfcheck.batches import Span, graph_shape
from ninelives.selfcheck.invariance import check_invariance
from ninelives.specs.device import DeviceSpec
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.interpreted import open_trial, true_floats
from tests.support.parity import CASES
from tests.support.parity.pools import States, drafted, in_slot, picks_accepting
from tests.support.parity.trial import open_batches
from tests.support.parity.weights import weight
from tests.support.tiny import write_tiny
from tests.support.tiny_pooling import write_encoder

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def ordered_sums():
    def dot(self, a, b, total, *_):
        sums = total.data.copy()
        for left, right in zip(a.data.T.astype(np.float32), b.data.astype(np.float32), strict=True):
            sums += left[:, None] * right
        return TensorHandle(sums, total.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot), true_floats():
        yield


def count_results(compute, is_deterministic, dtype, *arguments):
    trial = open_trial(dtype, 89, DeviceSpec(is_deterministic=is_deterministic))
    with ordered_sums(), trial.poisoned():
        results = list(compute(trial, trial.kernels, *arguments))
    assert len(results) > 2 and np.isfinite(results).all()
    return len({one.tobytes() for one in results})


def products(trial, k, form):
    """The last row of steps of several heights, by every kernel that tuning may choose."""
    linear, x = k.linear([weight(trial, form, 60, 1152)], []), trial.noise(70, 1152)
    for candidate in linear.candidates():
        if candidate.rows <= 256 and candidate.kernel.startswith("triton"):
            k.choose([candidate])
            yield k.download(linear(k.upload(x[-min(candidate.rows, 70) :])))[-1]


def experts(trial, k):
    shapes = [(40, 320), (40, 320), (320, 40)]
    weights = [Expert(*(weight(trial, "int4", *shape) for shape in shapes)) for _ in range(3)]
    mix = k.experts(weights, Routing(2, "softmax", True), "silu")
    inputs = [trial.noise(70, width) for width in (320, 3, 320)]
    for rows in (1, 3, 70):
        yield k.download(mix(*(k.upload(one[-rows:]) for one in inputs)))[-1]


def attention(trial, k, window=0):
    """One token, late enough that the stripes have come round to the first split again."""
    position, sizes = 2200, {"num_heads": 2, "num_kv_heads": 1, "head_dim": 16, "page_size": 16}
    cache = k.kv_cache(CacheShape(num_layers=1, num_pages=160, dtype="float32", window=window, **sizes))
    cache.pool.normal_()
    sinks = k.send(np.array([3, -1], np.float32))
    options = AttentionOptions(scale=0.25, **({"soft_cap": 2.0, "sinks": sinks} if window else {}))
    batches, qkv, pages = open_batches(k, length=2400, drafts=2), trial.noise(120, 64), range(150)

    def attend(before, after, others=(), padded=None, drafts=0):
        span = Span(position - before, position + 1 + after, pages, drafts=drafts)
        cache.plan(batch := batches.make([span, *others], padded))
        rows = np.resize(qkv[20 - before :], (batch.shape.tokens, 64))
        return k.download(cache.attend(batch, 0, k.upload(rows), options))[before]

    yield attend(20, 0)  # it also stores the keys before the token
    yield attend(0, 0)
    yield attend(3, 5)
    yield attend(0, 2, drafts=2)
    yield attend(2, 110 - 20)  # its tile reaches into later blocks
    yield attend(0, 0, [Span(5, 6, [150 + row]) for row in range(4)], graph_shape(8, 0))


def recurrence(trial, k):
    """The last of 70 tokens: in one step, in chunks, from a snapshot, and after accepted drafts."""
    states = States(trial, 1, 2, 5, 9, 4)
    pool, batches, x = states.of[k], states.batches[k], trial.noise(70, states.width)

    def run(*spans):
        for span in spans:
            pool.plan(batch := batches.make([span]))
            y = [
                pool.recur(batch, at, states.weights[k][at], k.upload(x[span.start : span.end]))
                for at in range(1 + bool(span.drafts))
            ]
            if span.drafts:
                k.write(batch.outputs.sampled, picks_accepting([span], [span.drafts]))
                k.accept(batch)
                pool.commit(batch)
        return k.download(y[0])[-1]

    pool.initialise({0: -1, 1: -1})
    yield run(in_slot(0, 70, 0, (66, 2)))
    yield run(in_slot(0, 1, 1), in_slot(1, 60, 1, (60, 3)), in_slot(60, 69, 1), in_slot(69, 70, 1))
    yield run(in_slot(66, 70, 2))
    yield run(in_slot(60, 66, 3), drafted(66, 69, 3), in_slot(69, 70, 3))


@pytest.mark.parametrize(
    ("compute", "arguments"),
    [
        (products, ("float32", "plain")),
        (products, ("float32", "int4")),
        (attention, ("float32",)),
        (attention, ("float32", 405)),  # its window begins a stripe after that of the tokens before it
        (recurrence, ("float32",)),
    ],
)
def test_a_row_has_the_same_bits_in_every_step(interpret, compute, arguments):
    assert interpret(count_results, compute, True, *arguments) == 1
    assert interpret(count_results, compute, False, *arguments) > 1


@pytest.mark.parametrize(
    ("compute", "arguments"),
    [(products, ("float16", "w8a8")), (products, ("float16", "int4")), (experts, ("float32",))],
)
def test_so_it_has_with_every_tiling_and_among_other_tokens_of_its_experts(interpret, compute, arguments):
    assert interpret(count_results, compute, True, *arguments) == 1


def run_case(name):
    CASES[name](open_trial(spec=DeviceSpec(is_deterministic=True)))


@pytest.mark.parametrize("name", ["long contexts (5, 7, 1, 22)", "attention block (3, 1, 22, 6)"])
def test_the_results_are_still_right(interpret, name):
    interpret(run_case, name)


def compare_bits(folder, is_deterministic):
    device, speculation = DeviceSpec(is_deterministic=is_deterministic), Speculation(method="mtp", drafts=2)
    with ordered_sums():
        check_invariance(worker_spec(folder, "triton", device=device, speculation=speculation))


def test_the_self_check_passes_a_hybrid_moe_with_drafts_and_catches_the_usual_kernels(interpret, tmp_path):
    kinds = ["linear_attention", "full_attention"]
    write_tiny(tmp_path, "qwen3_5_moe", num_hidden_layers=2, layer_types=kinds)
    interpret(compare_bits, tmp_path, True)
    with pytest.raises(Disagreement, match="other logprobs in"):
        interpret(compare_bits, tmp_path, False)


def compare_an_encoders_bits(folder, is_deterministic):
    with ordered_sums():
        check_invariance(worker_spec(folder, "triton", device=DeviceSpec(is_deterministic=is_deterministic)))


def test_the_self_check_passes_an_encoder_and_catches_the_usual_kernels(interpret, tmp_path):
    write_encoder(tmp_path, "BertModel")
    interpret(compare_an_encoders_bits, tmp_path, True)
    with pytest.raises(Disagreement, match="other values behind"):
        interpret(compare_an_encoders_bits, tmp_path, False)
