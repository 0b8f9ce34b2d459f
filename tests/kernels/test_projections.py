"""The `cpu` matmuls and experts against the reference, on sizes that fit no vector, in memory full of NaN."""

from functools import partial

import numpy as np
import pytest
import torch

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.target import host_target
from ninelives.kernels.projections import Expert, Routing
from ninelives.weights.quantised import Quantised, RoundedOnLoad
from ninelives.weights.stored import Stored
from tests.kernels.comparing import DTYPES, assert_agree, noise
from tests.kernels.mlp_oracles import (
    ACTIVATIONS,
    ROUTINGS,
    check_activation,
    check_routing,
    check_saturated_scores,
)
from tests.support.parity.trial import Trial


@pytest.fixture
def store(tmp_path):
    def write(values, dtype):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        narrow = torch.from_numpy(values).to(getattr(torch, dtype))
        path.write_bytes(bytes(8) + narrow.view(torch.uint8).numpy().tobytes())
        return Stored(path, 8, values.shape, dtype)

    return write


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "in_features", "out_features"),
    [(1, 1, 1), (13, 37, 33), (110, 2101, 47), (5, 64, 64), (1, 70, 857)],
)
def test_projections(backends, store, dtype, rows, in_features, out_features):
    weights = [
        store(noise(out_features, in_features, seed=seed) / in_features**0.5, dtype) for seed in (1, 2)
    ]
    biases = [store(noise(out_features, seed=seed), dtype) for seed in (1, 2)]
    x, residual, tokens = (
        noise(rows, in_features),
        noise(rows, 2 * out_features),
        np.arange(out_features, dtype=np.int32)[::-1].copy(),
    )
    assert_agree(backends, lambda k: k.linear(weights, biases)(k.upload(x), add=k.upload(residual)))
    assert_agree(backends, lambda k: k.linear(weights[:1], [])(k.upload(x)))
    assert_agree(backends, lambda k: k.glu(weights, biases, "silu")(k.upload(x)))
    assert_agree(backends, lambda k: k.linear(weights[:1], []).lookup(k.ids(k.send(tokens))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("in_features", "out_features"), [(1, 1), (37, 33), (1101, 420)])
def test_int8_weights_are_the_nearest_multiples_of_one_scale_an_output(
    backends, store, dtype, in_features, out_features
):
    (cpu, reference), values = backends, noise(2, out_features, in_features) / in_features**0.5
    values[0, 0] = 0
    plain = [store(one, dtype) for one in values]
    weights, biases = [RoundedOnLoad.of(one) for one in plain], [store(noise(out_features), dtype)] * 2
    tokens = cpu.send(np.arange(out_features, dtype=np.int32))
    held = [cpu.download(cpu.linear([one], []).lookup(cpu.ids(tokens))) for one in weights]
    for rounded, exact in zip(held, (one.widened() for one in plain), strict=True):
        scales = np.maximum(abs(exact).max(1, keepdims=True), 1e-30) / 127
        assert abs((rounded - exact) / scales).max() < 0.5001
        assert abs(rounded / scales - (rounded / scales).round()).max() < 1e-4
    widened, x = [store(one, "float32") for one in held], noise(15, in_features)
    for kind, others in {"linear": [biases], "glu": [biases, "silu"]}.items():
        ours = getattr(cpu, kind)(weights, *others)
        whole, expected = cpu.download(ours(cpu.upload(x))), getattr(reference, kind)(widened, *others)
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


@pytest.mark.parametrize(("in_features", "out_features"), [(2, 1), (37, 33), (2102, 47), (96, 870)])
def test_bfloat16_products_are_exact_for_bfloat16_inputs(backends, store, in_features, out_features):
    if host_target().tiles.has_int16 and in_features % 8 == 0:
        in_features += 2  # the other widths are multiplied in integers, which have their own tests
    cpu, x = (
        CpuKernels("bfloat16", threads=3),
        torch.from_numpy(noise(110, in_features)).bfloat16().float().numpy(),
    )
    weights = [
        store(noise(out_features, in_features, seed=seed) / in_features**0.5, "bfloat16") for seed in (1, 2)
    ]
    assert_agree((cpu, backends[1]), lambda k: k.linear(weights, [])(k.upload(x)))
    assert_agree((cpu, backends[1]), lambda k: k.glu(weights, [], "silu")(k.upload(x)))
    tokens = np.arange(out_features, dtype=np.int32)
    assert_agree((cpu, backends[1]), lambda k: k.linear(weights[:1], []).lookup(k.ids(k.send(tokens))))
    linear, wide = cpu.linear(weights, []), noise(40, in_features)
    whole = cpu.download(linear(cpu.upload(wide)))
    for rows in range(1, 26):
        assert np.array_equal(cpu.download(linear(cpu.upload(wide[-rows:]))), whole[-rows:])


def test_parts_of_different_dtypes_fuse(backends, store):
    weights = [store(noise(9, 20, seed=seed), dtype) for seed, dtype in enumerate(DTYPES)]
    assert_agree(backends, lambda k: k.linear(weights, [])(k.upload(noise(3, 20))))


def quantised(store, form, out_features, in_features, group_size):
    rng = np.random.default_rng([out_features, in_features])
    size = in_features if group_size < 0 else min(group_size, in_features)
    groups, make = -(-in_features // size), partial(Quantised, name=form, group_size=size)
    if form == "fp8":
        codes = store(np.clip(100 * noise(out_features, in_features), -448, 448), "float8_e4m3fn")
        scales = store(noise(groups, -(-out_features // 24)) / (100 * in_features**0.5), "float32")
        return make(code_type="fp8", codes=codes, scales=scales, block_rows=24)
    block_rows, dtype = (5, "float32") if form == "int4 in blocks" else (1, "float16")
    blocks = (groups, -(-out_features // block_rows))
    return make(
        code_type="int4",
        codes=store(rng.integers(-(2**31), 2**31, (in_features // 8, out_features)), "int32"),
        scales=store(noise(*blocks) / (7 * in_features**0.5), dtype),
        block_rows=block_rows,
        zeros=store(rng.integers(0, 16, blocks), "uint8"),
        g_idx=store(rng.permutation(in_features) // size, "int32") if form == "shuffled" else None,
    )


@pytest.mark.parametrize("form", ["fp8", "int4", "int4 in blocks", "shuffled"])
@pytest.mark.parametrize(
    ("in_features", "out_features", "group_size"),
    [(8, 1, 128), (392, 70, 128), (1104, 33, -1), (400, 64, 168)],
)
def test_quantised_projections_agree_and_give_the_same_bits_at_every_height(
    backends, store, form, in_features, out_features, group_size
):
    cpu, x, residual = backends[0], noise(40, in_features), noise(40, 2 * out_features)
    weights = [
        quantised(store, form, out_features, in_features, group_size),
        store(noise(out_features, in_features) / in_features**0.5, "bfloat16"),
    ]
    biases = [store(noise(out_features, seed=seed), "float16") for seed in (1, 2)]
    assert_agree(backends, lambda k: k.linear(weights, biases)(k.upload(x), add=k.upload(residual)))
    assert_agree(backends, lambda k: k.glu(weights[::-1], biases, "gelu_tanh")(k.upload(x)))
    linear = cpu.linear(weights[:1], [])
    whole = cpu.download(linear(cpu.upload(x)))
    for rows in range(1, 14):
        assert np.array_equal(cpu.download(linear(cpu.upload(x[-rows:]))), whole[-rows:])


def test_every_fp8_number_widens_exactly(backends, store):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float().numpy().reshape(-1, 2)
    codes, scales = store(values, "float8_e4m3fn"), store(np.ones((1, 1), np.float32), "bfloat16")
    weight = Quantised(name="", code_type="fp8", codes=codes, scales=scales, group_size=2, block_rows=128)
    for kernels in backends:
        products = kernels.linear([weight], [])(kernels.upload(np.eye(2, dtype=np.float32)))
        assert np.array_equal(kernels.download(products), values.T)


@pytest.mark.parametrize(
    ("rows", "count", "routing", "activation"),
    [
        (1, 1, Routing(1, "softmax", True), "silu"),
        (1, 37, Routing(5, "softmax", False), "silu"),
        (130, 3, Routing(2, "softmax", True), "silu"),
        (20, 40, Routing(40, "softmax", True), "silu"),
        (9, 37, Routing(5, "sigmoid", True), "gelu_tanh"),
    ],
)
def test_experts(backends, store, rows, count, routing, activation):
    hidden, out_features = (
        2101 if rows > 100 else 45,
        19,
    )  # at the greater size, an expert's rows make several blocks
    shapes = [(out_features, hidden), (out_features, hidden), (hidden, out_features)]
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
    assert_agree(backends, lambda k: k.experts(experts, routing, activation)(*map(k.upload, inputs)))
    inputs[1][0, -1] = np.nan
    for kernels in backends:
        y = kernels.experts(experts, routing, activation)(*map(kernels.upload, inputs))
        assert np.isfinite(kernels.download(y)).all(1).tolist() == [False] + [True] * (rows - 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_transformers_out_to_the_extremes(backends, activation):
    for kernels in backends:
        check_activation(Trial(kernels, "float32"), activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_routing_matches_transformers(backends, routing, activation):
    for kernels in backends:
        check_routing(Trial(kernels, "float32"), routing, activation)


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_the_logits_choose_the_experts_where_their_scores_round_alike(backends, routing):
    check_saturated_scores(Trial(backends[0], "float32"), routing)
