"""Whole engines against transformers in fp32, and against themselves bit for bit."""

import asyncio
import json
import math
from collections import Counter

import pytest
import torch
import transformers

from tests.gpu.worker.driving import oracle_logprobs, random_tokens
from tests.observe.scraping import scrape
from tests.support.engines import SMOL, open_engine
from tests.support.tiny import write_tiny

LENGTHS = (1, 2, 15, 16, 17, 33, 130, 300)
PROSE = (
    "The old mill stood at the bend of the river, where the water ran fastest in spring. For two hundred "
    "years it had ground the valley's wheat, and for the last forty it had done nothing at all. When the "
    "council offered it for sale, only one person came to look: a retired engineer who had grown up in the "
    "next village. She measured the wheel, tapped the beams with a small hammer, and wrote three pages of "
    "notes. Then she paid the full price without bargaining. Her neighbours expected a restaurant or a "
    "hotel. Instead she spent two winters cutting new teeth for the wooden gears, and on a wet morning in "
    "March she opened the sluice. The wheel groaned, hesitated, and began to turn. By evening she had "
    "eleven kilograms of coarse flour and no idea what to do with it, so she gave it to the school."
)


async def check_cold_and_cached(engine, model, prompts):
    async def serve(**options):
        calls = (engine.generate(p, max_tokens=3, logprobs=3, ignore_eos=True, **options) for p in prompts)
        return await asyncio.gather(*calls)

    cold = await serve(temperature=0, prompt_logprobs=3)
    cached = await serve(temperature=0)
    assert [result.usage.cached_tokens for result in cold] == [0] * len(prompts)
    assert [result.usage.cached_tokens for result in cached] == [(len(p) - 1) // 16 * 16 for p in prompts]
    logs = [prompt + result.token_ids for prompt, result in zip(prompts, cold, strict=True)]
    for log, rows, first, second in zip(logs, oracle_logprobs(model, logs), cold, cached, strict=True):
        scored = first.prompt_logprobs + first.logprobs
        assert [entry.token_id for entry in scored] == log[1:]
        assert second.token_ids == first.token_ids
        for entry, row in zip(scored + second.logprobs, [*rows[:-1], *rows[-4:-1]], strict=True):
            for one in (entry, *entry.top):
                assert one.logprob == pytest.approx(float(row[one.token_id]), abs=1e-3)
            assert [one.logprob for one in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.slow
async def test_smollm2_in_float32_matches_transformers_cold_and_cached():
    prose = transformers.AutoTokenizer.from_pretrained(SMOL).encode(PROSE * 2)
    prompts = [prose[start : start + length] for start, length in enumerate(LENGTHS)]
    assert tuple(map(len, prompts)) == LENGTHS
    async with open_engine(SMOL, dtype="float32", max_model_len=512) as engine:
        await check_cold_and_cached(engine, SMOL, prompts)


@pytest.mark.parametrize("kind", ["qwen2", "llama3", "yarn"])
async def test_tiny_models_match_transformers_cold_and_cached(tmp_path, kind):
    folder = write_tiny(tmp_path, kind, shards=2)
    async with open_engine(folder, dtype="float32") as engine:
        await check_cold_and_cached(engine, folder, [random_tokens(length, length) for length in LENGTHS])


@pytest.mark.slow
async def test_an_fp8_cache_raises_the_perplexity_of_smollm2_by_under_two_percent():
    async with open_engine(SMOL, kv_cache_dtype="fp8") as engine:
        scored = await engine.generate(PROSE, max_tokens=0, prompt_logprobs=0)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(PROSE)
    (rows,) = oracle_logprobs(SMOL, [tokens])
    gaps = [
        float(rows[at, tokens[at + 1]]) - entry.logprob for at, entry in enumerate(scored.prompt_logprobs)
    ]
    assert math.exp(sum(gaps) / len(gaps)) < 1.02


@pytest.mark.slow
async def test_smollm2_at_default_settings_keeps_its_perplexity_and_chats_as_transformers_does():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    async with open_engine(SMOL) as engine:
        scored = await engine.generate(PROSE, max_tokens=0, prompt_logprobs=0)
        reply = await engine.chat(messages, max_tokens=12, temperature=0)
    tokens = tokenizer.encode(PROSE)
    (rows,) = oracle_logprobs(SMOL, [tokens])
    expected = math.exp(-float(rows[range(len(tokens) - 1), tokens[1:]].mean()))
    perplexity = math.exp(-sum(entry.logprob for entry in scored.prompt_logprobs) / (len(tokens) - 1))
    assert perplexity == pytest.approx(expected, rel=0.005)
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert reply.prompt_token_ids == rendered
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert "Paris" in reply.text


async def test_logprobs_are_bit_identical_alone_batched_cached_chunked_and_preempted(tmp_path):
    folder = write_tiny(tmp_path, dtype="bfloat16")
    prompts = [random_tokens(length, length) for length in (1, 17, 40, 64, 90, 99)]
    options = {"max_tokens": 60, "ignore_eos": True, "seed": 4, "logprobs": 5, "frequency_penalty": 0.3}

    async def together(engine, **more):
        return await asyncio.gather(*(engine.generate(prompt, **options, **more) for prompt in prompts))

    async with open_engine(folder) as engine:
        alone = [await engine.generate(p, cache_salt="a", prompt_logprobs=2, **options) for p in prompts]
        batched = await together(engine, prompt_logprobs=2)
        cached = await together(engine)
    async with open_engine(
        folder, max_num_batched_tokens=7, block_size=4, num_gpu_blocks_override=48, max_model_len=160
    ) as engine:
        squeezed = await together(engine, prompt_logprobs=2)
        assert scrape(engine.metrics())["vllm:num_preemptions_total"] > 0
    assert all(result.usage.cached_tokens for result in cached[1:])
    assert all(len(result.logprobs) == 60 for result in alone)
    for results in (batched, cached, squeezed):
        assert [result.logprobs for result in results] == [result.logprobs for result in alone]
    for results in (batched, squeezed):
        assert [result.prompt_logprobs for result in results] == [result.prompt_logprobs for result in alone]


async def test_frequencies_follow_transformers_with_defaults_from_generation_config(tmp_path):
    folder, prompt = write_tiny(tmp_path), random_tokens(60)
    defaults = {"temperature": 1.6, "top_k": 25, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.9}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 1}))
    async with open_engine(folder, seed=0) as engine:
        by_default = await engine.generate([prompt] * 8, n=128)
        overridden = await engine.generate([prompt] * 8, n=128, top_k=3, temperature=0.4, min_p=0, top_p=1)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        raw = model(torch.tensor([prompt])).logits[:, -1]
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.9)
    temperature, top_k = transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper
    cuts = [transformers.MinPLogitsWarper(0.3), transformers.TopPLogitsWarper(0.8)]
    for result, processors in (
        (by_default, [penalty, temperature(1.6), top_k(25), *cuts]),
        (overridden, [penalty, temperature(0.4), top_k(3)]),
    ):
        logits = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), raw.clone())
        counts = Counter(token for choice in result.choices for token in choice.token_ids)
        assert counts.total() == 1024
        assert len(counts) > 1
        for token, mean in enumerate((1024 * logits[0].softmax(0)).tolist()):
            assert abs(counts[token] - mean) <= (4 * math.sqrt(mean) + 1 if mean else 0)


async def test_a_prefix_is_computed_once_for_requests_that_arrive_together(tiny):
    shared = list(range(10, 210))
    async with open_engine(tiny, max_num_batched_tokens=64) as engine:
        results = await asyncio.gather(*(engine.generate([*shared, own], max_tokens=2) for own in range(6)))
    assert [result.usage.cached_tokens for result in results] == [0] + [192] * 5
