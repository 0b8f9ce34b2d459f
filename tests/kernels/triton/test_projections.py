"""The matmul and expert kernels under Triton's interpreter, beyond the parity cases."""

from dataclasses import replace
from unittest import mock

from ninelives.kernels.projections import Expert
from ninelives.kernels.triton import experts
from tests.kernels.triton.interpreted import open_trial, untouched
from tests.support.parity.weights import weight


def reach_far_experts():
    trial, make = open_trial("float16"), experts.Matrix

    def moved(device, packed, places):
        far = 2**31 // packed.codes[0].numel() + 1
        codes = untouched(device, far + len(packed.codes), *packed.codes.shape[1:])
        codes[far:] = packed.codes
        return make(device, replace(packed, codes=codes), places + far)

    weights = [Expert(*(weight(trial, "plain", 16, 16) for _ in range(3))) for _ in range(2)]
    inputs = [trial.noise(1, 16), trial.noise(1, 2), trial.noise(1, 16)]
    with mock.patch.object(experts, "Matrix", moved):
        trial.agree("experts", lambda k: k.experts(weights, 2, True)(*map(k.upload, inputs)))


def test_offsets_of_experts_pass_32_bits(interpret):
    interpret(reach_far_experts)
