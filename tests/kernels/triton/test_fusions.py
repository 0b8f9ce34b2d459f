"""The self-check of the fused launches passes the real ones, and catches a slip in each."""

from unittest import mock

import pytest

from ninelives.kernels.compare import Disagreement
from ninelives.kernels.interface import CacheShape
from ninelives.kernels.triton import activations, attention_plans
from ninelives.selfcheck.batches import Span
from ninelives.selfcheck.fusions import check_fusions
from ninelives.selfcheck.profile import MARGIN_BYTES
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.interpreted import open_trial, true_floats
from tests.support.parity.trial import open_batches
from tests.support.tiny import write_tiny


def with_itself(self, device, part, residual, real=activations.Sum.__init__):
    real(self, device, part, part)


SLIPS = {
    "none": mock.MagicMock,
    "the residual": lambda: mock.patch.object(activations.Sum, "__init__", with_itself),
    "the gate": lambda: mock.patch.object(attention_plans.Attention, "gated", lambda self, gates: self),
}


def check(folder, slip):
    trial = open_trial("float16", 89)
    with true_floats(), SLIPS[slip]():
        check_fusions(worker_spec(folder, "triton", dtype="float16"), trial.kernels, trial.reference)


def test_the_real_launches_pass_and_slips_do_not(interpret, tmp_path):
    write_tiny(tmp_path, "qwen3_5", quant="fp8", hidden_size=64, head_dim=32)
    interpret(check, tmp_path, "none")
    for slip in ("the residual", "the gate"):
        with pytest.raises(Disagreement):
            interpret(check, tmp_path, slip)


def largest_parts_bytes(counts):
    kernels = open_trial(spec=DeviceSpec(is_deterministic=True)).kernels
    sizes = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": 16}
    planner = attention_plans.Planner(
        kernels.context, CacheShape(num_layers=1, num_pages=1, dtype="float32", **sizes)
    )
    batch = open_batches(kernels, seats=256, tokens=4096).make([Span(0, count) for count in counts])
    launches = planner.plan(batch, "")
    assert sum(len(one.tiles) * one.tokens for one in launches) >= sum(counts)
    return max(4 * len(one.tiles) * one.tokens * 32 * one.splits * 132 for one in launches)


@pytest.mark.parametrize("counts", [[1] * 255 + [16], [16] * 256], ids=["one", "all"])
def test_short_prompts_in_a_full_batch_take_no_more_than_the_profile_s_margin(interpret, counts):
    assert interpret(largest_parts_bytes, counts) <= MARGIN_BYTES / 2
