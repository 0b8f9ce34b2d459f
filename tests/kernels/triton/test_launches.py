"""How many kernels a decode step launches, and that a started worker has met every one."""

from collections import Counter

import pytest

from tests.kernels.triton import launches
from tests.support.tiny import write_tiny
from tests.support.tiny_vision import write_tiny_vision

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 192, "intermediate_size": 1152, "head_dim": 128}
MODELS = {
    "llama": ("llama3", {}, 0),
    "biases": ("qwen2", {}, 0),
    "q/k norms": ("qwen3", {}, 0),
    "int4": ("qwen3", {"quant": "gptq"}, 90),
    "fp8, widened": ("qwen3", {"quant": "fp8"}, 80),
    "fp8 arithmetic": ("qwen3", {"quant": "fp8"}, 89),
    "gated attention in fp8": ("qwen3_5", {"quant": "fp8"}, 89),
}


def one_more_layer(interpret, folder, kind, settings, layer_type, *options):
    """Return what the second of two layers adds to a pass."""
    passes = []
    for count in (1, 2):
        kinds = (
            {"layer_types": ["linear_attention", "full_attention", *[layer_type] * count]}
            if kind == "qwen3_5"
            else {}
        )
        layers = len(kinds.get("layer_types", range(count)))
        (own := folder / str(count)).mkdir(exist_ok=True)
        if not any(own.iterdir()):
            write_tiny(own, kind, dtype="float16", num_hidden_layers=layers, **kinds, **SIZES, **settings)
        passes.append(interpret(launches.launches_of_a_decode, own, *options))
    for name in passes[0]:
        passes[1].remove(name)
    return passes[1]


@pytest.mark.parametrize("model", MODELS)
def test_a_dense_layer_decodes_in_at_most_nine_launches(interpret, tmp_path, model):
    kind, settings, capability = MODELS[model]
    for rows, is_deterministic, takes_last in (
        (1, False, False),
        (256, False, False),
        (8, True, False),
        (8, False, True),
    ):
        names = one_more_layer(
            interpret,
            tmp_path,
            kind,
            settings,
            "full_attention",
            rows,
            capability,
            is_deterministic,
            takes_last,
        )
        assert 8 <= len(names) <= 9, names
        assert [names.count(name) for name in ("normalise", "prepare_heads", "attend_tiles")] == [2, 1, 1]


def test_a_layer_of_gemma_4_adds_its_residuals_in_its_norms(interpret, tmp_path):
    passes = []
    for count in (1, 2):
        kinds = [*["sliding_attention"] * count, "full_attention"]
        folder = write_tiny(
            tmp_path / str(count), "gemma4", dtype="float16", num_hidden_layers=len(kinds), layer_types=kinds
        )
        passes.append(Counter(interpret(launches.launches_of_a_decode, folder, 4, 0, False, False)))
    own = {"normalise": 4, "prepare_heads": 1, "attend_tiles": 1, "scale_values": 1}
    assert passes[1] - passes[0] == {"mm": 4, **own}


def test_a_gated_delta_net_decodes_in_one_launch_between_its_projections(interpret, tmp_path):
    names = one_more_layer(interpret, tmp_path, "qwen3_5", {}, "linear_attention", 4, 0, False, False)
    assert sorted(names) == [*["mm"] * 4, *["normalise"] * 2, "recur", "scale_values"]


def test_no_kernel_is_left_to_compile_after_the_warm_up(interpret, tmp_path):
    kinds = ["linear_attention", "full_attention"]
    write_tiny(tmp_path, "qwen3_5_moe", quant="fp8", dtype="float16", num_hidden_layers=2, layer_types=kinds)
    assert interpret(launches.variants_after_start, tmp_path, "mtp", True) == []


def test_nor_is_one_left_for_pictures(interpret, tmp_path):
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    write_tiny_vision(tmp_path, "gemma4", dtype="float16", tower={"num_hidden_layers": 1}, **kinds)
    assert interpret(launches.variants_after_start, tmp_path, None, True, True) == []


def test_without_the_warm_up_some_would_be(interpret, tmp_path):
    write_tiny(
        tmp_path, "llama3", dtype="float16", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )
    assert interpret(launches.variants_after_start, tmp_path, None, False)
