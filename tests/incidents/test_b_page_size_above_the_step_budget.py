"""Incident B: a hybrid's page was raised to match its state, past the step budget, and it would not start."""

import openai
import pytest

from tests.gpu.worker.driving import random_tokens
from tests.http.clients import CHAT, HELLO, connect, metrics, post
from tests.incidents import lines
from tests.incidents.tiny_models import complete_and_check, write_hybrid
from tests.support.servers import run_server
from tests.support.tiny import write_tiny


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the package marks completions
@pytest.mark.slow
def test_any_step_budget_starts_and_finishes_a_hybrid_with_prefix_caching(tmp_path):
    model = write_tiny(tmp_path, "qwen3_5_moe", quant="gptq")
    flags = ["--served-model-name", "qwen", "--gpu-memory-utilization", 0.9, "--max-model-len", 512]
    flags += ["--max-num-seqs", 16, "--enable-prefix-caching", "--enable-prompt-tokens-details"]
    texts = set()
    for budget in (1, 7, 2048):
        with (
            run_server(model, *flags, "--max-num-batched-tokens", budget) as server,
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        ):
            assert b'block_size="16"' in server.get("/metrics")[1]
            for cached in (0, 96):
                reply = client.completions.create(
                    model="qwen", prompt=list(range(3, 103)), n=2, seed=1, extra_body={"ignore_eos": True}
                )
                assert reply.usage.completion_tokens == 32
                assert reply.usage.prompt_tokens_details.cached_tokens == cached
                texts.add(tuple(choice.text for choice in reply.choices))
    assert len(texts) == 1


@pytest.mark.slow
async def test_its_own_command_line_starts_and_matches_transformers(tmp_path):
    model, prompt = write_hybrid(tmp_path, quant="gptq"), random_tokens(100)
    with run_server(model, *lines.with_value(lines.B, "--port", "0")) as server:
        assert len(server.status()["workers"]) == 2
        async with connect(server) as client:
            for _ in range(2):
                await complete_and_check(client, model, prompt)
            chat = await post(client, CHAT, {"model": "qwen", "messages": HELLO, "max_tokens": 8, "seed": 1})
        assert chat.json()["choices"][0]["message"]["reasoning"]
        assert metrics(server)["vllm:prefix_cache_hits_total"] == 96
