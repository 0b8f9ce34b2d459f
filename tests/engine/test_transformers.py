"""The engine's promises, for a model that runs through transformers' code and is read by a real child."""

import asyncio
import os
import signal

import pytest
import torch

from tests.engine.test_speculation import ask, prompt
from tests.support.engines import until
from tests.support.speculating import counters, drafts, open_drafting
from tests.support.tiny_transformers import write_architecture

pytestmark = pytest.mark.slow


def check(model, result):
    tokens, start = result.prompt_token_ids + result.token_ids, len(result.prompt_token_ids)
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(1)
    expected = logprobs[range(len(logprobs)), result.token_ids].tolist()
    assert [one.logprob for one in result.choices[0].logprobs] == pytest.approx(expected, abs=1e-3)


async def test_caching_preemption_drafts_grammars_and_recovery_hold(tmp_path):
    model, shared = write_architecture(tmp_path, "MiMoV2FlashForCausalLM"), prompt(33, 0)
    sizes = {
        "max_model_len": 96,
        "block_size": 4,
        "num_gpu_blocks_override": 40,
        "max_num_batched_tokens": 24,
    }
    flags = sizes | drafts("ngram", 3, prompt_lookup_min=1) | {"calm": False, "warm_spare": False}
    async with open_drafting(tmp_path, **flags) as engine:
        results = await asyncio.gather(*(ask(engine, shared + prompt(i, i)) for i in range(8)))
        assert engine.status().worker_restarts == 0
        before = counters(engine)["generation_tokens"]
        calls = asyncio.gather(*(ask(engine, shared + prompt(i, i), max_tokens=55) for i in range(6)))
        await until(lambda: counters(engine)["generation_tokens"] > before)
        (tmp_path / "model.safetensors").unlink()  # the weights outlive the worker
        os.kill(engine.status().workers[0].pid, signal.SIGKILL)
        results += await calls
        chosen = await engine.generate("Once", structured_outputs={"choice": ["cat", "time"]})
        seen, status = counters(engine), engine.status()
    for result in results:
        check(model, result)
    assert chosen.text in ("cat", "time")
    assert (status.worker_restarts, status.requests_resumed > 0) == (1, True)
    assert min(seen[name] for name in ("num_accepted_tokens", "prefix_cache_hits", "num_preemptions")) > 0
