"""Each family and format, through the whole engine, against transformers."""

import asyncio
import os
import random
import shutil
import signal

import pytest
import torch

import ninelives
from tests.support.engines import open_engine
from tests.support.tiny import write_tiny
from tests.support.tiny_oracle import load_oracle

pytestmark = pytest.mark.slow

CHECKPOINTS = [
    ("qwen3", {}),
    ("qwen3", {"quant": "fp8"}),
    ("qwen3", {"quant": "gptq_act_order"}),
    ("qwen3_moe", {}),
    ("qwen3_moe", {"quant": "fp8"}),
    ("qwen3_moe", {"quant": "gptq_zero7"}),
    ("qwen3_5", {"dtype": "bfloat16"}),
    ("qwen3_5", {"quant": "fp8", "conditional": False}),
    ("qwen3_5", {"quant": "gptq_asym"}),
    ("qwen3_5_moe", {"conditional": False}),
    ("qwen3_5_moe", {"quant": "fp8", "shards": 3}),
    ("qwen3_5_moe", {"quant": "gptq"}),
    ("gemma4", {"quant": "modelopt_nvfp4", "conditional": True}),
    ("gemma4_moe", {"conditional": True, "dtype": "bfloat16"}),
    ("gemma4_moe", {"quant": "ct_w4a16"}),
    ("gemma4_e2b", {"quant": "ct_mxfp4"}),
    ("gpt_oss", {"quant": "mxfp4"}),
    ("mistral", {"quant": "awq"}),
    ("ministral", {"quant": "ct_w8a8"}),
    ("ministral3", {"quant": "fp8_mistral", "conditional": True}),
    ("glm4_moe", {"quant": "ct_fp8_channel"}),
    ("glm4_moe", {"quant": "ct_nvfp4"}),
    ("minimax_m2", {"quant": "fp8"}),
    ("qwen3_5_moe", {"quant": "modelopt_mixed"}),
]
TIGHT = {"max_model_len": 160, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 23}
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "seed": 3, "logprobs": 0}


def draw_prompts(lengths):
    draw = random.Random(0)
    return [[draw.randrange(3, 250) for _ in range(length)] for length in lengths]


def check(oracle, result):
    prompt, output = result.prompt_token_ids, result.token_ids
    with torch.no_grad():
        logprobs = oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = logprobs[range(len(output)), output].tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=1e-3)


async def generate_all(engine, prompts):
    return await asyncio.gather(*(engine.generate(prompt, **OPTIONS) for prompt in prompts))


@pytest.mark.parametrize(("kind", "layout"), CHECKPOINTS, ids=str)
async def test_it_matches_transformers_chunked_preempted_cached_and_after_a_kill(kind, layout, tmp_path):
    oracle = load_oracle(write_tiny(tmp_path, kind, **layout))
    prompts = draw_prompts([70, 33, 100, 17, 1, 2, 3, 4, 5])  # the short ones come to used slots
    async with open_engine(tmp_path, calm=False, dtype="float32", num_state_slots=5, **TIGHT) as engine:
        results = await generate_all(engine, prompts)
        assert 'vllm:num_preemptions_total{engine="0"' in engine.metrics()
        assert not any(
            line.startswith("vllm:num_preemptions_total") and line.endswith(" 0.0")
            for line in engine.metrics().splitlines()
        )
        for result in results:
            check(oracle, result)

        await engine.generate(prompts[0], **OPTIONS)
        cached = await engine.generate(prompts[0], **OPTIONS)
        assert cached.usage.cached_tokens == 64
        assert cached.logprobs == results[0].logprobs
        assert engine.status().incidents == []

        async with engine.stream(prompts[:4], **OPTIONS) as stream:
            first = await anext(stream)
            os.kill(engine.status().workers[0].pid, signal.SIGKILL)
            resumed = (await stream.result()).choices
        resumed[first.index].logprobs[:0] = first.logprobs
        assert [choice.logprobs for choice in resumed] == [result.logprobs for result in results[:4]]
        assert (engine.status().worker_restarts, engine.status().core_restarts) == (1, 0)
        assert engine.status().requests_resumed > 0


async def test_one_slot_serves_everyone_in_turn(tmp_path):
    oracle = load_oracle(write_tiny(tmp_path, "qwen3_5"))
    async with open_engine(tmp_path, num_state_slots=1) as engine:
        for result in await generate_all(engine, draw_prompts([40, 1, 40, 5])):
            check(oracle, result)


async def test_an_image_is_refused_by_name_without_the_tower(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    async with open_engine(write_tiny(tmp_path, "qwen3_5"), language_model_only=True) as engine:
        with pytest.raises(ninelives.InvalidRequest, match="reads no image input"):
            await engine.chat([{"role": "user", "content": [image]}])


async def test_dummy_weights_need_only_a_config(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(write_tiny(tmp_path / "whole", "qwen3_5_moe", quant="gptq") / "config.json", bare)
    async with open_engine(bare, load_format="dummy") as engine:
        result = await engine.generate("é!", **OPTIONS)
    assert result.prompt_token_ids == [0xC3, 0xA9, 0x21]
    assert len(result.token_ids) == 40
    async with open_engine(bare, load_format="dummy", tokenizer=tmp_path / "whole") as engine:
        assert (
            await engine.chat([{"role": "user", "content": "Hello"}], **OPTIONS)
        ).finish_reason == "length"
