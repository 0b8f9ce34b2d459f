"""Products of bf16 weights in 16-bit integers, which `cpu` uses under bfloat16 on AVX2."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.target import host_target
from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.reference import ReferenceKernels
from tests.kernels.comparing import noise
from tests.support.parity.weights import stored

pytestmark = pytest.mark.skipif(not host_target().tiles.has_int16, reason="this CPU's kernels have none")


def bfloat16(values):
    return stored(SimpleNamespace(dtype="bfloat16"), values)


def product(kernels, weight, x):
    return kernels.download(kernels.linear([bfloat16(weight)], [])(kernels.upload(x)))


def error(ours, expected):
    return (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("in_features", [24, 768, 4304])
def test_it_errs_less_than_inputs_in_bfloat16_would(in_features):
    weight, x = (
        noise(70, in_features) * np.logspace(-3, 0, 70, dtype=np.float32)[:, None],
        noise(40, in_features),
    )
    x *= np.logspace(-6, 6, 40, dtype=np.float32)[:, None]
    x[:, 3] *= 30
    reference = ReferenceKernels()
    expected, rounded = (
        product(reference, weight, one) for one in (x, torch.tensor(x).bfloat16().float().numpy())
    )
    assert 1e-5 < error(product(CpuKernels("bfloat16"), weight, x), expected) < error(rounded, expected) / 2
    assert error(product(CpuKernels("float32"), weight, x), expected) < 1e-5


def test_an_outlier_costs_only_its_own_block_any_precision():
    weight, x = noise(70, 1024), noise(5, 1024, seed=1)
    weight[:, :256], x[:, 3] = 0, 1e5
    assert error(product(CpuKernels("bfloat16"), weight, x), product(ReferenceKernels(), weight, x)) < 5e-4


@pytest.mark.parametrize("gain", [400, 1 / 150])
def test_an_outlier_that_meets_small_values_errs_less_than_inputs_in_bfloat16_would(gain):
    """The other terms then decide the result, and they share the outlier's scale."""
    weight, x = noise(70, 4096), noise(5, 4096, seed=1)
    weight[:, 3], x[:, 3] = 1 / gain, gain
    expected, rounded = (
        product(ReferenceKernels(), weight, one) for one in (x, torch.tensor(x).bfloat16().float().numpy())
    )
    assert error(product(CpuKernels("bfloat16"), weight, x), expected) < error(rounded, expected)


def test_a_weight_that_is_not_finite_spoils_its_own_output():
    weight = noise(20, 768)
    weight[3, 300], weight[17, 767] = np.nan, np.inf
    is_finite = np.isfinite(product(CpuKernels("bfloat16"), weight, noise(1, 768))[0])
    assert np.flatnonzero(~is_finite).tolist() == [3, 17]


@pytest.mark.parametrize("in_features", [768, 4304])
def test_no_sum_overflows_and_a_broken_row_stays_alone(in_features):
    """A row that equals a weight gives the largest sum that there can be."""
    weight = np.sign(noise(5, in_features))
    weight[1], weight[2, 2:], weight[3], weight[4] = 1, 0, 0, weight[4] * np.eye(1, in_features)
    x = np.concatenate([weight, -weight, noise(2, in_features)])
    x[-2:, 7] = np.nan, np.inf
    ours = product(CpuKernels("bfloat16"), weight, x)
    np.testing.assert_allclose(ours[:-2], x[:-2] @ weight.T, rtol=2e-3, atol=1e-3)
    assert np.isnan(ours[-2:]).all()


def test_biases_residuals_gates_and_lookups_work_and_a_row_has_the_same_bits_in_any_batch():
    weights = [bfloat16(noise(900, 1120, seed=seed) / 32) for seed in range(2)]
    biases, x, add = (
        [bfloat16(noise(900, seed=seed)) for seed in range(2)],
        noise(200, 1120),
        noise(200, 1800),
    )

    def layers(kernels, rows):
        linear, glu = kernels.linear(weights, biases), kernels.glu(weights, biases, "gelu_tanh")
        found = kernels.linear(weights[:1], []).lookup(kernels.ids(np.arange(200, dtype=np.int32)[rows]))
        inputs = kernels.upload(x[rows])
        return [kernels.download(y) for y in (linear(inputs, kernels.upload(add[rows])), glu(inputs), found)]

    ours, alone = (
        layers(CpuKernels("bfloat16", 3), slice(None)),
        layers(CpuKernels("bfloat16", 1), slice(7, 8)),
    )
    for whole, row, expected in zip(ours, alone, layers(ReferenceKernels(), slice(None)), strict=True):
        assert error(whole, expected) < 1e-3
        np.testing.assert_array_equal(whole[7:8], row)


def test_experts_agree_and_give_a_row_the_same_bits_in_any_batch():
    """With few tokens a task takes several blocks of outputs, whether its expert has one row or more."""
    shapes = [(200, 264), (200, 264), (264, 200)]
    experts = [
        Expert(*(bfloat16(noise(*shape, seed=3 * e + i) / 16) for i, shape in enumerate(shapes)))
        for e in range(8)
    ]
    x, logits, cpu = noise(40, 264), noise(40, 8), CpuKernels("bfloat16", 2)

    def run(kernels, rows):
        layer = kernels.experts(experts, Routing(2, "softmax", True), "silu")
        return kernels.download(layer(kernels.upload(x[:rows]), kernels.upload(logits[:rows]), None))

    whole = run(cpu, 40)
    assert error(whole, run(ReferenceKernels(), 40)) < 1e-3
    for rows in (1, 4, 9):
        np.testing.assert_array_equal(run(cpu, rows), whole[:rows])
