"""Drafts never change output: every result is compared, bit for bit, with that of an engine without them."""

import asyncio
import os
import random
import signal

import pytest
from safetensors.torch import load_file

import ninelives
from tests.support.engines import SMOL, open_engine
from tests.support.speculating import counters, drafts, open_drafting
from tests.support.tiny import write_tiny, write_weights
from tests.support.tiny_mtp import sentence, write_trained

pytestmark = pytest.mark.slow

K, CONTEXT = 3, 96
FEW = list(range(70, 74))  # letters; so few that n-grams often hit
VARIANTS = [
    {"temperature": 0},
    {"temperature": 3},
    {"temperature": 1, "top_k": 3, "top_p": 0.9, "n": 2},
    {"temperature": 2, "repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"temperature": 3, "logit_bias": {70: 4}, "stop": ["ed", "fd"], "min_tokens": 9},
    {"temperature": 3, "stop_token_ids": [71], "min_tokens": 14},
    {"temperature": 3, "max_tokens": None},  # to the end of the context
    {"temperature": 3, "prompt_logprobs": 1, "logprobs": None},
    *({"temperature": 5, "max_tokens": count} for count in range(1, 2 * K + 4)),
]


def prompt(length, seed):
    return random.Random(seed).choices(FEW, k=length)


def ask(engine, tokens, **options):
    usual = {"max_tokens": 40, "seed": len(tokens), "logprobs": 2, "allowed_token_ids": FEW, "temperature": 3}
    return engine.generate(tokens, **usual | options)


async def exercise(engine):
    shared, results = prompt(33, 0), []
    for _ in range(2):  # the second time from the cache
        calls = (ask(engine, shared + prompt(i, i), **variant) for i, variant in enumerate(VARIANTS))
        results += await asyncio.gather(*calls)
    for length in range(1, 2 * K + 3):
        results.append(await ask(engine, prompt(length, 1), max_tokens=12))
        results.append(await ask(engine, [prompt(length, seed) for seed in range(3)], max_tokens=12))
    first = results[1]
    results.append(await ask(engine, first.prompt_token_ids + first.token_ids))
    return [result.choices for result in results]


@pytest.mark.parametrize(
    ("kind", "method", "flags"),
    [
        ("llama", "ngram", {"num_gpu_blocks_override": 40}),
        ("qwen3_5", "ngram", {"async_scheduling": False}),
        ("qwen3_5_moe", "mtp", {"num_gpu_blocks_override": 40, "max_num_batched_tokens": 24}),
    ],
)
async def test_drafts_change_nothing(kind, method, flags, tmp_path):
    write_tiny(tmp_path, kind, dtype="bfloat16")
    async with open_engine(tmp_path, max_model_len=CONTEXT) as engine:
        expected = await exercise(engine)
    assert {choice.stop_reason for choices in expected for choice in choices} > {None, 71}
    flags = flags | drafts(method, K, prompt_lookup_min=1) | {"max_model_len": CONTEXT, "block_size": 4}
    async with open_drafting(tmp_path, **flags) as engine:
        assert await exercise(engine) == expected
        seen = counters(engine)
    assert seen["num_drafts"] > seen[0] > seen[1] > seen[2] > 0  # some rows accepted none, one, two and all
    assert seen["num_accepted_tokens"] == seen[0] + seen[1] + seen[2] < seen["num_draft_tokens"]
    assert seen["generation_tokens"] == sum(len(one.token_ids) for choices in expected for one in choices)
    assert seen["prefix_cache_hits"] > 0
    assert (seen["num_preemptions"] > 0) == ("num_gpu_blocks_override" in flags)


async def test_streams_with_drafts_survive_a_killed_worker(tmp_path):
    write_tiny(tmp_path, "qwen3_5_moe")
    options = {"max_tokens": 300, "n": 3, "frequency_penalty": 0.1}
    async with open_drafting(tmp_path, calm=False, **drafts("mtp")) as engine:
        expected = await ask(engine, prompt(9, 9), **options)
        before = counters(engine)["generation_tokens"]
        hurt = asyncio.create_task(ask(engine, prompt(9, 9), **options))
        while counters(engine)["generation_tokens"] < before + 30:
            await asyncio.sleep(0)
        os.kill(engine.status().workers[0].pid, signal.SIGKILL)
        assert (await hurt).choices == expected.choices
        assert engine.status().requests_resumed == 3


async def test_a_trained_head_is_accepted_cold_and_after_a_hit(tmp_path):
    text = sentence(random.Random(1), 120)
    async with open_engine(write_trained(tmp_path), **drafts("qwen3_5_mtp")) as engine:
        for cached in (0, 64):
            before = counters(engine)
            result = await engine.generate(text[:65], max_tokens=55, temperature=0)
            seen = counters(engine) - before
            assert (result.token_ids, result.usage.cached_tokens) == (text[65:], cached)
            assert seen["num_accepted_tokens"] >= max(36, 0.9 * seen["num_draft_tokens"])


async def test_a_head_that_misses_is_held_back(tmp_path):
    async with open_engine(write_tiny(tmp_path, "qwen3_5_moe"), **drafts("mtp")) as engine:
        await engine.generate(prompt(5, 0), max_tokens=300, temperature=0, ignore_eos=True)
        assert 0 < counters(engine)["num_draft_tokens"] < 100  # of the 900 that were allowed


async def test_a_real_model_copies_text_from_its_drafts():
    text = "The committee met on Tuesday and agreed to postpone the vote until the new budget was published."
    messages, results = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}], []
    for flags in ({}, drafts("ngram", 5)):
        async with open_engine(SMOL, **flags) as engine:
            results.append(await engine.chat(messages, temperature=0, max_tokens=24, logprobs=3))
            accepted = counters(engine)["num_accepted_tokens"]
    assert results[0] == results[1]
    assert accepted >= 10


async def test_a_checkpoint_without_its_head_is_refused_by_name(tmp_path):
    tensors = load_file(write_tiny(tmp_path, "qwen3_5") / "model.safetensors")
    write_weights(tmp_path, {name: x.clone() for name, x in tensors.items() if "mtp." not in name}, 1)
    with pytest.raises(ninelives.StartupError, match=r"needs the mtp\.\* head.*use the method ngram"):
        async with open_engine(tmp_path, **drafts("mtp")):
            pass
