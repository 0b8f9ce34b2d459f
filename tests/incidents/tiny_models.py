"""Tiny models with the head counts of those in the reports, and a check of what a server makes of them."""

import pytest

from tests.gpu.worker.driving import oracle_logprobs
from tests.http.clients import COMPLETIONS, post
from tests.text.support import write_thinker

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 2, "linear_num_key_heads": 16}
HEADS |= {"linear_num_value_heads": 64}


def write_hybrid(folder, **changes):
    """Qwen3.5-122B-A10B and -397B-A17B have the same heads."""
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_experts": 16, "num_hidden_layers": 2}
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "max_position_embeddings": 262144}
    return write_thinker(folder, "qwen3_5_moe", **HEADS | sizes | changes)


async def complete_and_check(client, model, prompt, count=6, tolerance=1e-3):
    """Every token's logprob must be that of transformers. Returns the reply."""
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "seed": 1, "logprobs": 0}
    reply = (await post(client, COMPLETIONS, body | {"return_token_ids": True})).json()
    (choice,) = reply["choices"]
    tokens = choice["token_ids"]
    (expected,) = oracle_logprobs(model, [prompt + tokens])
    wanted = [float(expected[at, token]) for at, token in enumerate(tokens, len(prompt) - 1)]
    assert len(tokens) == count
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=tolerance)
    return reply
