"""Every call to FlashInfer, through the installed package's own signatures and checks."""

import importlib.util
import os

import pytest

from tests.kernels.triton.conftest import child
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("flashinfer") and "NINELIVES_REQUIRE_FLASHINFER" not in os.environ,
    reason="`make flashinfer-check` installs FlashInfer",
)


def call(name, arguments, options):
    from tests.kernels import flashinfer_on_cpu

    return getattr(flashinfer_on_cpu, name)(*arguments, **options)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FLASHINFER_DISABLE_JIT", "1")
        patch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
        with child("1") as run:
            yield lambda name, *arguments, **options: run(call, name, arguments, options)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), "qwen3", head_dim=64, num_hidden_layers=1)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Eight ranks get experts of width 96, as they do of Qwen3-30B-A3B."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 768, "num_experts": 9, "num_attention_heads": 8}
    return write_tiny(
        tmp_path_factory.mktemp("moe"), "qwen3_moe", dtype="bfloat16", num_hidden_layers=1, **sizes
    )


@pytest.mark.parametrize("page_size", [1, 16])
def test_attention_matches_the_reference(scene, dense, page_size):
    assert scene("check_operation", dense, "attention", "float16", 90, page_size=page_size) == {
        "plan",
        "paged_run",
    }


def test_a_replayed_step_reads_its_own_plan(scene, dense):
    assert scene("replay_steps", dense, None) == (7, True)


def test_it_shares_a_pool_with_triton_which_takes_the_rows_that_drafts_may_move(scene, dense):
    assert scene("replay_steps", dense, "ngram") == (7, True)


def test_a_scale_is_passed_on_and_a_skipped_key_is_left_to_triton(scene):
    assert scene("attend_in_every_way") == 1


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"window": 7}, (4, 5)),
        ({"soft_cap": 1.5, "dtype": "float8_e4m3fn", "k_scale": 0.01, "v_scale": 1.7}, (4, 9)),
        ({"sinks": True}, (0, 0)),
    ],
    ids=str,
)
def test_it_takes_windows_caps_and_an_fp8_cache_and_leaves_sinks_to_triton(scene, options, served):
    assert scene("attend_with", options) == served


def test_it_leaves_to_triton_only_the_steps_in_which_a_span_s_tokens_see_one_another(scene):
    assert scene("attend_in_a_span") == (0, 2)


def test_what_it_does_not_take_goes_to_triton(scene, dense, tiny, tmp_path):
    assert scene("heads_that_it_refuses") == [80]
    assert not scene("check_operation", tiny, "attention", "float16", 90)
    assert not scene("check_operation", dense, "attention", "float16", 90, is_named=False)
    assert not scene(
        "check_operation", write_tiny(tmp_path, "qwen3_moe", quant="fp8"), "experts", "float16", 90
    )


@pytest.mark.parametrize(("capability", "kernel"), [(90, "cutlass_fused_moe"), (100, "trtllm_bf16_moe")])
@pytest.mark.parametrize("changes", [{"ranks": 8}, {"ranks": 2, "expert_parallel": True}], ids=str)
def test_experts_of_width_96_and_uneven_shares_match_the_reference(scene, moe, capability, kernel, changes):
    assert scene("check_operation", moe, "experts", "bfloat16", capability, **changes) == {kernel}


def test_without_the_padding_a_width_of_96_breaks_the_block_layout(scene, moe):
    assert scene("check_unpadded", moe) == "K must be divisible by blockK"


def test_under_auto_its_attention_and_experts_are_candidates_that_pass_their_trials(scene, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 64, "num_hidden_layers": 1}
    folder = write_tiny(tmp_path, "qwen3_moe", dtype="float16", **sizes)
    assert scene("try_its_candidates", folder, "float16", 90) == {"plan", "paged_run", "cutlass_fused_moe"}


def test_its_fp8_product_matches_the_reference(scene):
    assert scene("multiply_fp8") == 1
