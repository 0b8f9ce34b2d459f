"""Each type of code and each way to share its scales, on `cpu` and on the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ninelives.errors import StartupError
from ninelives.kernels.memory import reserve
from ninelives.specs.quantisation import CODE_BITS, SCALE_BYTES
from ninelives.weights.quantised import Quantised
from tests.kernels.comparing import assert_agree, noise
from tests.support.parity.trial import Trial
from tests.support.parity.weights import stored, weight


@pytest.fixture
def trial(backends):
    return Trial(backends[0], "float32")


def widened(kernels, one, rows=slice(None)):
    """The weight's columns, by way of a product."""
    identity = np.eye(one.shape[1], dtype=np.float32)[rows]
    return kernels.download(kernels.linear([one], [])(kernels.upload(identity)))


def in_blocks(one, block_rows):
    """Share the scales, and any zero points, between so many outputs."""
    shared = {
        name: replace(part, shape=(values := part.view()[:, ::block_rows].copy()).shape, values=values)
        for name in ("scales", "zeros")
        if (part := getattr(one, name))
    }
    return replace(one, block_rows=block_rows, **shared)


@pytest.mark.parametrize(
    ("form", "in_features", "out_features", "group_size", "block_rows"),
    [
        ("int8", 1101, 857, -1, 1), ("int8", 37, 70, -1, 70), ("int8", 1, 1, -1, 1), ("int8", 301, 33, 32, 1),
        ("int8", 400, 64, 168, 24), ("fp8 by output", 302, 70, -1, 1), ("fp8 by output", 302, 70, -1, 70),
        ("fp8 by output", 288, 70, 32, 32), ("asymmetric", 296, 70, 32, 1), ("asymmetric", 296, 70, -1, 1000),
        ("nvfp4", 16, 1, 16, 1), ("nvfp4", 1104, 70, 16, 1),
        ("mxfp4", 32, 1, 32, 1), ("mxfp4", 1120, 70, 32, 1),
    ],
)  # fmt: skip
def test_projections_agree_and_give_the_same_bits_at_every_height(
    backends, trial, form, in_features, out_features, group_size, block_rows
):
    weights = [
        in_blocks(weight(trial, form, out_features, in_features, group_size), block_rows) for _ in range(2)
    ]
    biases = [stored(trial, trial.noise(out_features)) for _ in weights]
    cpu, x, residual = backends[0], noise(30, in_features), noise(30, 2 * out_features)
    assert_agree(backends, lambda k: k.linear(weights, biases)(k.upload(x), k.upload(residual)))
    trial.agree("glu", lambda k: k.glu(weights, biases, "swiglu_oai")(k.upload(4 * x)))
    for layer in (cpu.linear(weights, biases), cpu.glu(weights, biases, "swiglu_oai")):
        whole = cpu.download(layer(cpu.upload(x)))
        for rows in range(1, 14):
            assert np.array_equal(cpu.download(layer(cpu.upload(x[-rows:]))), whole[-rows:])


def test_int8_codes_are_signed(backends, trial):
    codes, scales = np.arange(-128, 128).reshape(16, 16), noise(2, 16)
    for groups in (1, 2):
        parts = {"codes": stored(trial, codes, "int8"), "scales": stored(trial, scales[:groups])}
        one = Quantised(name="", code_type="int8", group_size=16 // groups, **parts)
        for kernels in backends:
            expected = codes.T.astype(np.float32) * scales[:groups].repeat(16 // groups, 0)
            assert np.array_equal(widened(kernels, one), expected)


def fp4(trial, code_type, octets, scales, **others):
    """`octets` are [out_features, in_features / 2], as in a checkpoint, and make one group."""
    codes = stored(trial, octets.view(np.int32).T.copy(), "int32")
    return Quantised(
        name="", code_type=code_type, codes=codes, scales=scales, group_size=2 * octets.shape[1], **others
    )


def test_mxfp4_widens_as_transformers_unpacks_it(backends, trial):
    scales = np.arange(241, dtype=np.uint8)
    octets = trial.rng.integers(0, 256, (len(scales), 16), np.uint8)
    blocks, exponents = torch.from_numpy(octets)[None, :, None], torch.from_numpy(scales)[None, :, None]
    expected = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)[0].numpy()
    one = fp4(trial, "mxfp4", octets, stored(trial, scales[None], "uint8"))
    for kernels in backends:
        assert np.array_equal(widened(kernels, one), expected)
        assert np.isnan(
            widened(kernels, fp4(trial, "mxfp4", octets[:1], stored(trial, np.array([[255]]), "uint8")))
        ).all()


def test_nvfp4_widens_every_code_by_every_scale(backends, trial):
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()[None]
    octets = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (256, 1))  # the codes 0 to 15 in order
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    one = fp4(trial, "nvfp4", octets, stored(trial, scales, "float8_e4m3fn"), global_scale=3e-4)
    for kernels in backends:
        expected = np.r_[sizes, -sizes][:, None] * (scales * np.float32(3e-4))
        np.testing.assert_array_equal(widened(kernels, one), expected)


@pytest.mark.parametrize(
    ("form", "group_size"),
    [("int8", -1), ("int8", 32), ("fp8", -1), ("asymmetric", 32), ("nvfp4", 16), ("mxfp4", 32)],
)
def test_a_weight_takes_the_memory_that_is_forecast(trial, form, group_size):
    one, sizes = weight(trial, form, 64, 256, group_size), []
    trial.kernels.place_weights(lambda size: sizes.append(size) or reserve(size))
    trial.kernels.linear([one], [])
    assert sum(sizes) == 64 * (
        256 * CODE_BITS[one.code_type] // 8 + one.num_groups * SCALE_BYTES[one.code_type]
    )


def test_fp8_with_an_odd_number_of_inputs_is_refused(trial):
    with pytest.raises(StartupError, match=r"has 37 inputs, .* use --kernels reference"):
        trial.kernels.linear([weight(trial, "fp8", 4, 37, -1)], [])
