"""Each code type in the matmul kernel, under Triton's interpreter: its values, its layout and its memory."""

import contextlib

import numpy as np
import pytest
import torch

from ninelives.gpu.worker.kept_weights import NewWeights
from ninelives.kernels.cuda_segments import CudaMapper
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.specs.device import DeviceSpec
from ninelives.specs.quantisation import CODE_BITS, PACK_FACTORS, SCALE_BYTES
from ninelives.weights.quantised import E2M1, Quantised
from tests.kernels.triton.driver import stand_in
from tests.kernels.triton.interpreted import CPU, open_trial, true_floats
from tests.kernels.triton.quantised_weights import FP4_TYPES, fp4, quantised
from tests.kernels.triton.tape import capture
from tests.kernels.triton.test_deterministic import ordered_sums
from tests.support.parity.weights import stored

pytestmark = pytest.mark.slow

DTYPES = ("float32", "float16", "bfloat16")
FORMS = (*FP4_TYPES, "int8 by output", "int8 by group", "fp8 by tensor", "int4 by output")


def run(check, dtype, *arguments):
    with true_floats() if dtype == "bfloat16" else contextlib.nullcontext():
        return check(open_trial(dtype), *arguments)


def widened(trial, weight):
    k = trial.kernels
    with trial.poisoned():
        return k.download(k.linear([weight], [])(k.upload(np.eye(weight.shape[1], dtype=np.float32)))).T


def every_int8_code(trial):
    codes = np.arange(-128, 128).reshape(8, 32)
    scales = stored(trial, np.ones((1, 8)))
    one = Quantised(
        name="", code_type="int8", codes=stored(trial, codes, "int8"), scales=scales, group_size=32
    )
    np.testing.assert_array_equal(widened(trial, one), codes)


def every_fp4_code_and_scale(trial, code_type):
    """Torch decodes the scales. Float16's results hold only a part of MXFP4's range."""
    octets = np.arange(256, dtype=np.uint8)
    if code_type == "mxfp4":
        octets = np.r_[104:141, 255] if trial.dtype == "float16" else np.r_[:253, 255]
    kind = torch.float8_e4m3fn if code_type == "nvfp4" else torch.float8_e8m0fnu
    scales = torch.tensor(octets, dtype=torch.uint8).view(kind).float().numpy()
    codes = trial.rng.permuted(np.tile(np.arange(32)[:, None] % 16, len(octets)), axis=0)
    one = fp4(trial, code_type, codes, np.tile(octets, (32 // PACK_FACTORS[code_type], 1)))
    np.testing.assert_array_equal(widened(trial, one), (E2M1[codes] * scales).T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_and_every_byte_of_scale_is_exact(interpret, dtype):
    interpret(run, every_int8_code, dtype)
    for code_type in FP4_TYPES:
        interpret(run, every_fp4_code_and_scale, dtype, code_type)


def far_exponents(trial, exponent):
    codes, octets = trial.rng.integers(16, size=(64, 5)), trial.rng.integers(3, size=(2, 5)) + 127 + exponent
    one, x = fp4(trial, "mxfp4", codes, octets), trial.noise(2, 64, spread=2.0 ** (-exponent / 2 - 3))
    trial.agree("linear", lambda k: k.linear([one], [])(k.upload(x)))


@pytest.mark.parametrize("exponent", [-27, 18])
def test_mxfp4_scales_may_lie_outside_float16(interpret, exponent):
    interpret(run, far_exponents, "float16", exponent)


def stack(trial, form):
    """The parts have uneven heights. The inputs end within a run, and are split among programs."""
    sizes, in_features = (12, 6, 9), 1120
    weights = [quantised(trial, form, size, in_features) for size in sizes]
    biases = [stored(trial, trial.noise(size)) for size in sizes]
    x, add = trial.noise(3, in_features), trial.noise(3, sum(sizes))
    trial.agree("linear", lambda k: k.linear(weights, biases)(k.upload(x), k.upload(add)))
    return len({one.shape for one in trial.kernels.linear(weights, biases).candidates()})


@pytest.mark.parametrize(("form", "dtype"), [*zip(FORMS, 2 * DTYPES, strict=True), ("nvfp4", "bfloat16")])
def test_parts_with_their_own_scales_are_one_matrix(interpret, form, dtype):
    assert interpret(run, stack, dtype, form) == 1


def experts(trial, forms, rows):
    """Three of five experts are held. Their gates and ups reach past the activation's limits."""
    shapes = [(32, 96), (32, 96), (96, 32)]
    weights = [
        Expert(*(quantised(trial, forms[(at + part) % len(forms)], *shapes[part]) for part in range(3)))
        for at in range(3)
    ]
    biases = ExpertBiases(*(trial.noise(3, shape[0], spread=4) for shape in shapes))
    x, logits = trial.noise(rows, 96, spread=3), trial.noise(rows, 5)

    def mix(k):
        loaded = k.experts(weights, Routing(3, "softmax", True), "swiglu_oai", 1, biases)
        return loaded(k.upload(x), k.upload(logits), None)

    trial.agree("experts", mix)


@pytest.mark.parametrize(
    ("forms", "rows", "dtype"),
    [
        (["mxfp4"], 1, "bfloat16"),
        (["mxfp4"], 4, "float16"),
        (["nvfp4"], 4, "float32"),
        (["int8 by tensor", "nvfp4", "plain"], 3, "float32"),
    ],
)
def test_each_expert_has_its_own_scales_and_biases(interpret, forms, rows, dtype):
    interpret(run, experts, dtype, forms, rows)


def last_rows(form):
    """Of steps of several heights, by each tiling that is offered for them."""
    trial = open_trial("float16", spec=DeviceSpec(is_deterministic=True))
    k, x = trial.kernels, trial.noise(70, 1120)
    linear, results = k.linear([quantised(trial, form, 20, 1120)], []), []
    with ordered_sums(), trial.poisoned():
        for candidate in (one for one in linear.candidates() if one.rows in (1, 256)):
            k.choose([candidate])
            results.append(k.download(linear(k.upload(x[-min(candidate.rows, 70) :])))[-1].tobytes())
    return results


@pytest.mark.parametrize("form", ["nvfp4", "int8 by output"])
def test_under_deterministic_a_row_has_the_same_bits_in_every_step(interpret, form):
    results = interpret(last_rows, form)
    assert len(results) > 2 and len(set(results)) == 1


def keep_and_replay(trial):
    """The experts go through the journal, and a pass that was captured on zeros runs on other rows."""
    k, shapes = trial.kernels, [(32, 64), (32, 64), (64, 32)]
    weights = [Expert(*(quantised(trial, "nvfp4", *shape) for shape in shapes)) for _ in range(4)]
    routing = Routing(2, "sigmoid", True, 4, trial.noise(4, spread=0.3), trial.noise(4), 2, 1)
    biases = ExpertBiases(*(trial.noise(4, shape[0]) for shape in shapes))
    arguments, inputs = (weights, routing, "swiglu_oai", 0, biases), [trial.noise(3, 64), trial.noise(3, 4)]
    with stand_in(), k.guard():
        kept = NewWeights(k, CudaMapper(CPU), 1 << 16).once(lambda: k.experts(*arguments))
        held = [k.upload(0 * one) for one in inputs]
        replay = capture(lambda: kept(*held, None))
        for target, values in zip(held, inputs, strict=True):
            k.write(target, values)
        ours = k.download(replay())
    trial.close(
        "experts", ours, trial.reference.experts(*arguments)(*map(torch.tensor, inputs), None).numpy()
    )


def test_kept_weights_and_a_graph_hold_all_that_experts_need(interpret):
    interpret(run, keep_and_replay, "float32")


def held_bytes(trial, form, out_features, in_features):
    linear = trial.kernels.linear([quantised(trial, form, out_features, in_features)], [])
    (packed,) = (matrix.packed for matrix in linear._matrices)
    return sum(getattr(getattr(packed, name), "nbytes", 0) for name in packed.__slots__)


@pytest.mark.parametrize(("form", "groups"), [("nvfp4", 180), ("mxfp4", 90), ("int8 by output", 1)])
def test_the_memory_held_is_the_forecast(interpret, form, groups):
    code_type = form.split()[0]
    forecast = 10 * (2880 * CODE_BITS[code_type] // 8 + groups * SCALE_BYTES[code_type])
    global_scale_bytes = 4 * (form in FP4_TYPES)
    assert interpret(run, held_bytes, "float16", form, 10, 2880) == forecast + global_scale_bytes
