"""Incident B: a hybrid's page was raised to match its state, past the step budget, and it would not start."""

import openai
import pytest

from tests.support.servers import run_server
from tests.support.tiny import write_tiny


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the package marks completions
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
