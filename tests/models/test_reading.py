"""Configurations that are refused, and the operations of those that are not."""

import json

import numpy as np
import pytest

from ninelives.config.files import file_notices, read_model
from ninelives.config.operations import chosen_kernels
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.manifest import manifest
from ninelives.models.rope import frequencies
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny import IM_END, write_tiny
from tests.support.tiny_quant import PUBLISHED_FP8, PUBLISHED_GPTQ

NATIVE = EngineSettings(model_impl="vllm")
NEWER_KINDS = ("gemma4_moe", "gemma4_e2b", "gpt_oss", "ministral3", "glm4_moe", "minimax_m2")


def read_changed(folder, kind, changes):
    path = write_tiny(folder, kind, conditional=False) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return read_model(folder, NATIVE)


@pytest.mark.parametrize(
    ("quantisation", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "method bitsandbytes is not supported"),
        (PUBLISHED_FP8 | {"weight_block_size": [0, 128]}, "even, positive"),
        (PUBLISHED_GPTQ | {"bits": 8}, "8 bits"),
        (PUBLISHED_GPTQ | {"group_size": 0}, "group size 0"),
        (PUBLISHED_GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
        (PUBLISHED_GPTQ | {"dynamic": {"-:(": {}}}, "invalid pattern"),
        (PUBLISHED_GPTQ | {"sym": "yes"}, "not supported"),
    ],
)
def test_a_format_that_is_not_served_is_named(tmp_path, quantisation, words):
    with pytest.raises(StartupError, match=words):
        read_changed(tmp_path, "qwen3", {"quantization_config": quantisation})


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation gelu is not native; those are silu, swish"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "Leave out --model-impl vllm"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "DeltaNet layers need the activation silu"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "3 linear key heads do not divide 4"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "no full_attention layer"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "8 of 7 experts"),
        ("llama", {"use_sliding_window": True, "sliding_window": 64}, "LlamaForCausalLM does not have"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "sliding_window must be above 0"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "is for encoders"),
        ("gemma4_e2b", {"num_kv_shared_layers": 4}, "must leave a layer of each type"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "only give the full_attention layers"),
        ("gpt_oss", {"swiglu_limit": 9.0}, "swiglu_limit of 7.0"),
        ("glm4_moe", {"n_group": 5}, "12 experts do not make 5 groups"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "only 'per_layer'"),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 4}, "1 entries.*4 layers"),
        ("llama", {"architectures": ["Qwen3MoeForCausalLM"]}, "lacks decoder_sparse_step.*model_type llama"),
        (
            "llama",
            {"model_type": "mistral", "sliding_window": None},
            "lacks attention_bias.*model_type mistral",
        ),
    ],
)
def test_shapes_that_cannot_work_are_named(tmp_path, kind, changes, words):
    with pytest.raises(StartupError, match=words):
        read_changed(tmp_path, kind, changes)


@pytest.mark.parametrize("model_type", ["minimax_m2", "minimax", "mixtral"])
def test_minimax_s_rope_turns_part_of_a_head_under_any_model_type(tmp_path, model_type):
    published = {"mlp_intermediate_size": 8192, "shared_moe_mode": "sigmoid", "layernorm_mlp_beta": 1.0}
    spec, _ = read_changed(tmp_path, "minimax_m2", published | {"model_type": model_type})
    assert (spec.rotary_dim, spec.head_dim) == (10, 20)
    assert file_notices(tmp_path, spec, EngineSettings()) == []


def test_mistral_4_is_refused_for_its_latent_attention(tmp_path):
    config = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": {"model_type": "mistral4"}}))
    with pytest.raises(StartupError, match="latent attention"):
        read_model(tmp_path)


@pytest.mark.slow
def test_what_a_native_family_lacks_is_left_to_transformers(tmp_path):
    assert read_model(write_tiny(tmp_path, hidden_act="relu"))[0].family == "transformers"


def spoilt(config):
    """Yield the configuration with one value at a time made wrong, also in its nested parts."""
    for key, value in config.items():
        inner = spoilt(value) if isinstance(value, dict) else ()
        yield from (config | {key: wrong} for wrong in (0, -1, None, "x", *inner))


@pytest.mark.parametrize(
    ("kind", "quant"),
    [
        ("yarn", None),
        ("qwen3_moe", "gptq_v2"),
        ("qwen3_5_moe", None),
        *((kind, None) for kind in NEWER_KINDS),
    ],
)
def test_a_wrong_value_is_refused_or_leaves_a_model_that_can_be_built(tmp_path, kind, quant):
    path, refused = write_tiny(tmp_path, kind, quant=quant) / "config.json", 0
    for config in spoilt(json.loads(path.read_text())):
        path.write_text(json.dumps(config))
        try:
            spec, _ = read_model(tmp_path, NATIVE)
        except StartupError:
            refused += 1
            continue
        assert all(min(tensor.shape) > 0 for tensor in manifest(spec) if "visual" not in tensor.name), config
        angles = np.float32(spec.max_length) * frequencies(spec.rope, spec.rotary_dim)
        assert np.isfinite([*angles, spec.rope.attention_factor]).all(), config
    assert refused > 40


def test_every_end_of_text_id_is_returned(tmp_path):
    write_tiny(tmp_path, "qwen3_5", eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [IM_END, 9]}))
    assert read_model(tmp_path)[1]["eos_token_id"] == [IM_END, 9]
    (tmp_path / "generation_config.json").unlink()
    assert read_model(tmp_path)[1]["eos_token_id"] == [7]


@pytest.mark.parametrize(
    ("kind", "quant", "beyond_llama"),
    [
        ("qwen3", "fp8", {"q/k norm", "fp8 matmul"}),
        ("qwen3_moe", None, {"q/k norm", "experts"}),
        ("qwen3_5", "gptq", {"encoder", "q/k norm", "gate", "convolution", "recurrence", "int4 matmul"}),
    ],
)
def test_the_kernel_table_lists_what_the_model_uses(tmp_path, tiny, kind, quant, beyond_llama):
    llama = chosen_kernels(worker_spec(tiny))
    table = chosen_kernels(worker_spec(write_tiny(tmp_path, kind, quant=quant), "reference"))
    assert set(table) - set(llama) == beyond_llama
    assert all(kernel.startswith("reference") for kernel in table.values())
