"""The code that CUDA graphs replay, with a stand-in that replays launches and no Python."""

import pytest

from tests.kernels.triton.conftest import child
from tests.support.adapters import FOUR, write_adapter
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


def call(name, *arguments):
    from tests.gpu.worker import taping

    return getattr(taping, name)(*arguments)


@pytest.fixture(scope="module")
def scene():
    with child("1") as run:
        yield lambda name, *arguments: run(call, name, *arguments)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), num_hidden_layers=1, **SMALL)


@pytest.mark.parametrize("method", [None, "ngram"])
def test_a_step_replays_with_its_sampler_as_rows_join_leave_and_change_their_settings(scene, dense, method):
    assert scene("replay_against_the_reference", dense, method) == 7


def test_a_step_replays_with_the_drafts_of_a_hybrid_s_own_head(scene, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_tiny(tmp_path, "qwen3_5_moe", num_experts=3, num_experts_per_tok=2, **layers, **SMALL)
    assert scene("replay_against_the_reference", folder, "mtp") == 7


def test_a_step_replays_as_its_rows_and_its_slots_change_their_adapters(scene, dense, tmp_path):
    configs = (FOUR["every"], FOUR["vocabulary"], {"r": 2, "target_modules": ["up_proj"]})
    adapters = [write_adapter(dense, tmp_path / str(at), at, **one) for at, one in enumerate(configs)]
    assert scene("replay_adapters", dense, adapters) == 3


@pytest.mark.parametrize("name", ["seats", "picks", "page_table", "bias"])
def test_an_input_that_is_not_refreshed_is_caught_at_start_up(scene, dense, name):
    refusal = scene("start_with_a_stale_input", dense, name, True)
    assert refusal.startswith("The graph of 2 tokens failed its check: it is")
    assert refusal.endswith("use --enforce-eager.")


def test_under_auto_a_wrong_graph_costs_one_line_and_no_token(scene, dense):
    (line,) = scene("start_with_a_stale_input", dense, "picks", False)
    assert line.startswith("The graph of 2 tokens failed its check")


def test_a_rank_whose_capture_fails_stays_in_step_with_its_peers(scene, dense):
    assert scene("count_passes", dense, True) == scene("count_passes", dense, False) == [2] * 10 + [4]


def test_the_self_check_passes_triton_s_padded_kernels_in_bfloat16(scene, tmp_path):
    scene("check_in_bfloat16", write_tiny(tmp_path, "qwen3_5_moe", dtype="bfloat16", quant="fp8", **SMALL))
