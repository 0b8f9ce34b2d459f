"""The triton kernels against the reference, under Triton's interpreter."""

import importlib.util
import re

import pytest

from ninelives.errors import StartupError
from ninelives.kernels.compare import Disagreement
from tests.kernels.triton import interpreted
from tests.support.parity import CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CASES)
def test_float32(interpret, name):
    interpret(interpreted.run_case, name, "float32")


@pytest.mark.parametrize(
    "name", [name for name in CASES if not re.match("sampling|common|scores|.*steps|far|.*w8a8", name)]
)
def test_bfloat16(interpret, name):
    interpret(interpreted.run_case, name, "bfloat16")


@pytest.mark.parametrize(
    "name", ["every fp8 code", "projections: act-order", "attention (5, 7, 1, 22)", "drafts (1, 2, 5, 9, 3)"]
)
def test_float16(interpret, name):
    interpret(interpreted.run_case, name, "float16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in CASES if "w8a8" in name])
def test_fp8_arithmetic(interpret, name, dtype):
    interpret(interpreted.run_case, name, dtype, 89)


def test_a_value_that_no_kernel_wrote_is_a_mismatch(interpret):
    with pytest.raises(Disagreement, match="nan"):
        interpret(interpreted.run_case_with_a_dropped_store, "rows of 17")


@pytest.mark.parametrize("longest", [1, 4])
def test_a_captured_pass_attends_for_later_steps_and_padding_writes_nothing(interpret, longest):
    interpret(interpreted.replay_attention, longest)


def test_a_captured_pass_verifies_saves_and_commits_for_later_steps(interpret):
    interpret(interpreted.replay_recurrence)


@pytest.mark.parametrize(
    "reach", [interpreted.reach_far_pages, interpreted.reach_far_slots, interpreted.reach_far_seats]
)
def test_offsets_pass_32_bits(interpret, reach):
    interpret(reach)


@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="fla-core is not installed")
def test_the_call_of_fla_core_binds_and_means_what_its_own_rule_means(interpret):
    interpret(interpreted.prefill_through_fla)


def test_the_interpreter_refuses_bfloat16(interpret):
    with pytest.raises(StartupError, match="--dtype float32"):
        interpret(interpreted.open_backend, "bfloat16")
