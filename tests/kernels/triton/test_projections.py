"""The matmul and expert kernels under Triton's interpreter, beyond the parity cases."""

from dataclasses import replace
from unittest import mock

import pytest

from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.triton import experts
from tests.kernels.mlp_oracles import (
    ACTIVATIONS,
    ROUTINGS,
    check_activation,
    check_routing,
    check_saturated_scores,
)
from tests.kernels.triton import compiling
from tests.kernels.triton.compiling_projections import gelu_and_sigmoid, new_codes
from tests.kernels.triton.interpreted import open_trial, untouched
from tests.support.parity.weights import weight


def reach_far_experts():
    trial, multiply = open_trial("float16"), experts.multiply

    def moved(device, packed, *given, places, **options):
        far = 2**31 // packed.codes[0].numel() + 1
        codes = untouched(device, far + len(packed.codes), *packed.codes.shape[1:])
        codes[far:] = packed.codes
        multiply(device, replace(packed, codes=codes), *given, places=places + far, **options)

    weights = [Expert(*(weight(trial, "plain", 16, 16) for _ in range(3))) for _ in range(2)]
    inputs = [trial.noise(1, 16), trial.noise(1, 2), trial.noise(1, 16)]
    with mock.patch.object(experts, "multiply", moved):
        trial.agree(
            "experts",
            lambda k: k.experts(weights, Routing(2, "softmax", True), "silu")(*map(k.upload, inputs)),
        )


def compare(check, *arguments):
    check(open_trial(), *arguments)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_transformers_out_to_the_extremes(interpret, activation):
    interpret(compare, check_activation, activation)


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_routing_matches_transformers(interpret, routing):
    interpret(compare, check_routing, routing, "silu" if routing.renormalise else "gelu_tanh")
    interpret(compare, check_saturated_scores, routing)


def test_offsets_of_experts_pass_32_bits(interpret):
    interpret(reach_far_experts)


@pytest.mark.gpu_build
def test_gelu_and_sigmoid_routing_compile(natively):
    (builds,) = natively(compiling.build, 90, "bfloat16", gelu_and_sigmoid)
    assert {one.kernel for one in builds if "gelu_tanh" in one.constants} == {
        "multiply_tiles",
        "scale_values",
    }
    assert {one.kernel for one in builds if "sigmoid" in one.constants} == {"choose_experts"}


@pytest.mark.gpu_build
@pytest.mark.parametrize(("capability", "dtype"), [(80, "float16"), (90, "bfloat16"), (100, "bfloat16")])
def test_the_other_code_types_and_routing_by_groups_compile_without_spills(natively, capability, dtype):
    """A tile that overfills Blackwell's tensor memory compiles too, but to a kernel with no product."""
    (builds,) = natively(compiling.build, capability, dtype, new_codes)
    products = [one for one in builds if one.kernel == "multiply_tiles"]
    assert {one.products for one in products} == {({80: "mma", 90: "wgmma", 100: "tcgen05"}[capability],)}
    assert max(one.shared_bytes for one in builds) <= compiling.CHIPS[capability].shared_bytes
    assert not any(one.spilled_bytes for one in builds)
