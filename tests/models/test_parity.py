"""Whole models, through the runner, against transformers in fp32."""

import math
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.gpu.worker.driving import BACKENDS, Host, Request, oracle_logprobs, random_tokens
from tests.support import tiny_families
from tests.support.tiny import write_tiny

YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
TINY = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {"dtype": "bfloat16", "shards": 3}),
    "llama3": ("llama3", {"dtype": "float16"}),
    "yarn": ("yarn", {}),
    "yarn-untruncated": ("yarn", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6, "head_dim": 80}),
    "llama-gptq": ("llama", {"quant": "gptq_asym", "intermediate_size": 104, "attention_bias": True}),
    "smollm3": ("smollm3", {}),
    "smollm3-listed-yarn": ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "rope_parameters": YARN}),
    **{kind: (kind, {}) for kind in tiny_families.KINDS},
    # Under seed 0, two experts' scores tie in fp32 for one token, and the CPU's rounding picks between them.
    "minimax_m2": ("minimax_m2", {"seed": 1}),
    "gemma4_moe-nested": ("gemma4_moe", {"conditional": True, "dtype": "bfloat16", "global_head_dim": 512}),
    "mistral3": ("mistral", {"conditional": True, "sliding_window": None}),
    "ministral3-nested": ("ministral3", {"conditional": True, "tie_word_embeddings": True}),
    "glm4_moe-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1}),
    "qwen2-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3_moe-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
    "qwen3": ("qwen3", {"dtype": "bfloat16"}),
    "qwen3-biases-fp8": ("qwen3", {"attention_bias": True, "quant": "fp8"}),
    "qwen3-act-order": ("qwen3", {"quant": "gptq_act_order"}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe-partly-dense": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_moe-gelu": ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh", "mlp_only_layers": [0]}),
    "qwen3_moe-fp8": ("qwen3_moe", {"quant": "fp8", "decoder_sparse_step": 2}),
    "qwen3_moe-gptq": ("qwen3_moe", {"quant": "gptq_zero7"}),
    "qwen3_5": ("qwen3_5", {"dtype": "bfloat16", "shards": 3}),
    "qwen3_5-text": ("qwen3_5", {"conditional": False, "linear_conv_kernel_dim": 3}),
    "qwen3_5-fp8": ("qwen3_5", {"quant": "fp8"}),
    "qwen3_5-gptq": ("qwen3_5", {"quant": "gptq"}),
    "qwen3_5_moe": ("qwen3_5_moe", {"dtype": "bfloat16"}),
    "qwen3_5_moe-text-v2": ("qwen3_5_moe", {"conditional": False, "quant": "gptq_v2"}),
    **{
        f"qwen3_5_moe-{quant}": ("qwen3_5_moe", {"quant": quant, "dtype": "bfloat16"})
        for quant in ("fp8", "gptq", "gptq_asym", "gptq_act_order")
    },
}
PROSE = (
    "The harbour town woke slowly that morning. Fishing boats came back one after another, low in the water, "
    "and the gulls followed them as far as the market. A woman who had sold bread there for thirty years set "
    "out her baskets and counted her change. She knew that the first customers would be the sailors, then "
    "the teachers, and last of all the tourists, who always asked what time the lighthouse opened. It had "
    "been closed since the storm, but nobody had taken down the sign. By noon the square was full, the bread "
    "was gone, and the wind had turned to the west, which usually meant rain before the evening."
)


def largest_error(folder: Path, requests: list[Request]) -> float:
    return error_against(oracle_logprobs(folder, [request.tokens for request in requests]), requests)


def error_against(logprobs: list[torch.Tensor], requests: list[Request]) -> float:
    errors = []
    for request, expected in zip(requests, logprobs, strict=True):
        rows, tops = expected.numpy(), expected.topk(3).values.numpy()
        for position, score in request.scores.items():
            row = rows[position - 1]
            errors.append(score.logprob - row[request.tokens[position]])
            errors += [a - b for a, b in zip(score.top_logprobs, tops[position - 1], strict=True)]
            errors += [a - b for a, b in zip(score.top_logprobs, row[list(score.top_ids)], strict=True)]
    assert all(math.isfinite(error) for error in errors)
    return max(abs(float(error)) for error in errors)


def serve_cold_and_cached(host: Host, prompts: list[list[int]]) -> list[Request]:
    requests = [Request(prompt, save_at=[17 * host.spec.page_size]) for prompt in prompts]
    host.generate(requests, 3, chunk=140)
    assert all(list(request.scores) == list(range(1, len(request.tokens))) for request in requests)
    cached = host.after_hit(requests[-1], 17)
    host.generate([cached], 3)
    return [*requests, cached]


@pytest.fixture(scope="module")
def smol() -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers(tmp_path, name, kernels):
    kind, settings = TINY[name]
    folder = write_tiny(tmp_path, kind, **settings)
    prompts = [random_tokens(length, length) for length in (1, 2, 15, 16, 17, 300)]
    assert largest_error(folder, serve_cold_and_cached(Host(folder, kernels), prompts)) < 1e-3


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.slow
def test_smollm2_matches_transformers_in_float32(smol, kernels):
    prose = AutoTokenizer.from_pretrained(smol).encode(PROSE * 3)
    prompts = [prose[5:6], random_tokens(33, below=49152), prose[:300]]
    assert largest_error(smol, serve_cold_and_cached(Host(smol, kernels), prompts)) < 1e-3


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity_in_bfloat16(smol):
    tokens = AutoTokenizer.from_pretrained(smol).encode(PROSE)
    request = Request(tokens)
    Host(smol, dtype="bfloat16").step([request])
    (expected,) = oracle_logprobs(smol, [tokens])
    gaps = [request.scores[p].logprob - float(expected[p - 1, tokens[p]]) for p in range(1, len(tokens))]
    assert math.exp(-sum(gaps) / len(gaps)) == pytest.approx(1, abs=0.005)
