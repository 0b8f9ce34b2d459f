"""`ninelives serve --kernels triton` under the interpreter, against transformers."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.support.servers import run_server
from tests.support.tiny import write_tiny
from tests.support.tiny_oracle import load_oracle

pytestmark = pytest.mark.slow
# With two tokens to choose from and shared noise, a random head is right often enough, and not always.
OPTIONS = {"max_tokens": 8, "seed": 1, "temperature": 2, "logprobs": 0, "allowed_token_ids": [70, 71]}


def complete(server, model, prompt):
    body = json.dumps(OPTIONS | {"model": model, "prompt": prompt, "return_token_ids": True}).encode()
    request = urllib.request.Request(
        f"{server.url}/v1/completions", body, {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=600) as reply:
        return json.load(reply)["choices"][0]


def test_a_quantised_hybrid_moe_with_drafts_matches_transformers(tmp_path, interpreter):
    kinds = ["linear_attention", "full_attention"]
    write_tiny(tmp_path, "qwen3_5_moe", quant="fp8", num_hidden_layers=2, layer_types=kinds)
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    flags = ["--kernels", "triton", "--dtype", "float32", "--speculative-config", drafts]
    sizes = [
        "--max-model-len",
        96,
        "--max-num-seqs",
        2,
        "--max-num-batched-tokens",
        96,
        "--step-timeout",
        600,
    ]
    prompts = [[3 + 37 * at % 250 for at in range(length)] for length in (70, 3)]
    with (
        run_server(tmp_path, *flags, *sizes) as server,
        ThreadPoolExecutor() as pool,
    ):
        choices = list(pool.map(partial(complete, server, str(tmp_path)), prompts))
        metrics = server.get("/metrics")[1].decode()
    oracle = load_oracle(tmp_path)
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = choice["token_ids"]
        with torch.no_grad():
            logprobs = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(8), tokens].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    accepted, drafted = (
        float(re.search(rf"(?m)^vllm:spec_decode_num_{name}_tokens_total.* (\S+)$", metrics)[1])
        for name in ("accepted", "draft")
    )
    assert 0 < accepted < drafted
