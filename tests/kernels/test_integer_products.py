"""Quantised weights by quantised rows on `cpu`, against the reference that quantises its rows alike."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.reference import ReferenceKernels
from ninelives.weights.quantised import RoundedOnLoad, pack_int4, unpack_int4
from tests.kernels.comparing import assert_agree, noise
from tests.support.parity.trial import Trial
from tests.support.parity.weights import stored, weight


@pytest.fixture
def trial():
    return Trial(CpuKernels("float16", threads=3), "float32")


def make(trial, form, out_features, in_features, group_size):
    if form != "rounded":
        return weight(trial, form, out_features, in_features, group_size)
    plain = weight(trial, "narrow", out_features, in_features)
    return RoundedOnLoad.of(plain.computed(plain.shape, plain.dtype, lambda *_: plain.view()))


def product(kernels, one, x):
    return kernels.download(kernels.linear([one], [])(kernels.upload(x)))


@pytest.mark.parametrize(
    ("form", "in_features", "out_features", "group_size"),
    [
        ("rounded", 1120, 857, -1), ("rounded", 24, 5, -1), ("int8", 320, 70, -1), ("int8", 416, 857, 128),
        ("int8", 48, 70, 16), ("int4", 1120, 857, 32), ("asymmetric", 416, 70, 128),
        ("asymmetric", 320, 1, -1), ("asymmetric", 296, 70, 24), ("asymmetric", 48, 70, 16),
        ("asymmetric", 288, 70, 24), ("act-order", 416, 70, 128), ("nvfp4", 1104, 857, 16),
        ("mxfp4", 1120, 857, 32),
    ],
)  # fmt: skip
def test_they_agree_and_give_the_same_bits_at_every_height(
    trial, form, in_features, out_features, group_size
):
    weights = [make(trial, form, out_features, in_features, group_size) for _ in range(2)]
    if form == "act-order":  # a gate and its up projection have the same inputs, and so the same order
        weights[1] = replace(weights[1], g_idx=weights[0].g_idx)
    biases = [stored(trial, trial.noise(out_features)) for _ in weights]
    cpu, x, residual = trial.kernels, noise(30, in_features), noise(30, 2 * out_features)
    x[3, :32] = 0
    assert_agree(trial.backends, lambda k: k.linear(weights, biases)(k.upload(x), k.upload(residual)))
    trial.agree("glu", lambda k: k.glu(weights, biases, "silu")(k.upload(x)))
    for layer in (cpu.linear(weights, biases), cpu.glu(weights, biases, "silu")):
        whole = cpu.download(layer(cpu.upload(x)))
        for rows in range(1, 14):
            assert np.array_equal(cpu.download(layer(cpu.upload(x[-rows:]))), whole[-rows:])
    exact = product(CpuKernels("float32", threads=1), weights[0], x)
    np.testing.assert_allclose(exact, product(ReferenceKernels(), weights[0], x), atol=2e-5)
    assert 2e-6 < (product(cpu, weights[0], x) - exact).std() < 1e-2


@pytest.mark.parametrize(
    ("form", "code", "zero"),
    [
        ("asymmetric", -1, 0),
        ("asymmetric", 0, 15),
        ("mxfp4", 0x77777777, 0),
        ("mxfp4", -1, 0),
        ("int8", -128, 0),
        ("int8", 127, 0),
    ],
)
def test_the_largest_codes_on_both_sides_do_not_saturate(trial, form, code, zero):
    one = weight(trial, form, 20, 64, 32)
    one = replace(one, codes=stored(trial, np.full(one.codes.shape, code), one.codes.dtype))
    if one.zeros:
        one = replace(one, zeros=stored(trial, np.full(one.zeros.shape, zero), "uint8"))
    x = np.array([[1] * 64, [-1] * 64, [1, 1, -1, -1] * 15 + [1] * 4], np.float32)
    np.testing.assert_allclose(product(trial.kernels, one, x), product(ReferenceKernels(), one, x), rtol=1e-4)


@pytest.mark.parametrize("form", ["int8", "asymmetric", "nvfp4"])
def test_a_value_that_is_not_finite_spoils_its_own_row(trial, form):
    x = noise(4, 64)
    x[0, 5], x[2, 63] = np.nan, -np.inf
    is_finite = np.isfinite(product(trial.kernels, weight(trial, form, 20, 64, 32), x))
    assert is_finite.sum(1).tolist() == [0, 20, 0, 20]


def test_weights_of_several_forms_share_their_inputs(trial):
    forms = [("int4", 32), ("plain", 0), ("int8", 32), ("nvfp4", 16), ("act-order", 32), ("asymmetric", 64)]
    forms.append(("sliced act-order", 32))
    weights, x = [weight(trial, form, 20, 128, size) for form, size in forms], noise(7, 128)
    assert_agree(trial.backends, lambda k: k.linear(weights, [])(k.upload(x)))
    for other in weights[1:]:
        assert_agree(
            trial.backends, lambda k, other=other: k.glu([weights[0], other], [], "silu")(k.upload(x))
        )


def test_act_order_gives_the_bits_of_its_sorted_inputs(trial):
    plain, x = weight(trial, "asymmetric", 20, 128, 32), noise(7, 128)
    g_idx = trial.rng.permutation(128) // 32
    places = g_idx.argsort(kind="stable").argsort()
    codes = unpack_int4(plain.codes.view().T).T[places]
    shuffled = replace(
        plain, codes=stored(trial, pack_int4(codes), "int32"), g_idx=stored(trial, g_idx, "int32")
    )
    assert np.array_equal(product(trial.kernels, shuffled, x[:, places]), product(trial.kernels, plain, x))


def test_act_order_is_sorted_without_widening_the_codes(trial):
    """A large model's matrix has 100 MiB of codes, and no plan leaves room for many times that."""
    one = weight(trial, "act-order", 1024, 1024, 128)
    codes_bytes = one.codes.view().nbytes
    tracemalloc.start()
    try:
        trial.kernels.linear([one], [])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert codes_bytes < peak_bytes < 4 * codes_bytes


def test_a_rounded_table_is_looked_up(trial):
    table, tokens = make(trial, "rounded", 70, 96, -1), np.array([69, 0, 17], np.int32)
    assert_agree(trial.backends, lambda k: k.linear([table], []).lookup(k.ids(k.send(tokens))))


@pytest.mark.parametrize("form", ["rounded", "asymmetric", "mxfp4"])
def test_experts_agree_and_give_a_row_the_same_bits_alone(trial, form):
    shapes = [(96, 64), (96, 64), (64, 96)]
    experts = [Expert(*(make(trial, form, *shape, 32) for shape in shapes)) for _ in range(4)]
    x, logits = noise(20, 64), noise(20, 6)

    def run(kernels, rows=slice(None)):
        layer = kernels.experts(experts, Routing(2, "softmax", True), "silu", 1)
        return layer(kernels.upload(x[rows]), kernels.upload(logits[rows]), None)

    cpu = trial.kernels
    trial.agree("experts", run)
    for rows in (slice(0, 1), slice(5, 12)):
        assert np.array_equal(cpu.download(run(cpu, rows)), cpu.download(run(cpu))[rows])
