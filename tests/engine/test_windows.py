"""Whole engines on models with windows, far past the window, against transformers in fp32."""

import asyncio
import os
import signal

import pytest

from ninelives.blocks.pool import BlockPool
from ninelives.text.prefixes import common_prefix_length
from tests.faults.harness import harness_engine
from tests.gpu.worker.driving import oracle_logprobs, random_tokens
from tests.observe.scraping import scrape
from tests.support.engines import open_engine
from tests.support.speculating import drafts, open_drafting
from tests.support.tiny import write_tiny

PAGE, STEP = 4, 16
SPAN = 6  # pages, for the tiny models' window of 21
FLAGS = {"dtype": "float32", "block_size": PAGE, "max_num_batched_tokens": STEP, "max_model_len": 300}
OPTIONS = {"max_tokens": 60, "ignore_eos": True, "logprobs": 0, "seed": 2}
PROMPTS = [random_tokens(length, length) for length in (3, 22, 70, 201)]


@pytest.fixture
def most_held(monkeypatch):
    """The most window pages that any lease has held, as a list of one."""
    most, handle = [0], BlockPool.handle

    def watching(pool, message):
        effects = handle(pool, message)
        most[0] = max([*most, *(len(lease.window.pages) for lease in pool._leases.values())])
        return effects

    monkeypatch.setattr(BlockPool, "handle", watching)
    return most


async def serve(engine, prompts, **options):
    return await asyncio.gather(*(engine.generate(prompt, **OPTIONS | options) for prompt in prompts))


def check(folder, prompts, outputs):
    """`outputs` are the logprobs of each prompt's tokens."""
    logs = [
        prompt + [one.token_id for one in output] for prompt, output in zip(prompts, outputs, strict=True)
    ]
    for prompt, output, rows in zip(prompts, outputs, oracle_logprobs(folder, logs), strict=True):
        expected = [float(rows[at, one.token_id]) for at, one in enumerate(output, len(prompt) - 1)]
        assert [one.logprob for one in output] == pytest.approx(expected, abs=1e-3)
        assert len(output) == OPTIONS["max_tokens"]


@pytest.mark.parametrize(("kind", "pages"), [("ministral", 80), ("mistral", 2 * SPAN + 2)])
async def test_chunked_preempted_and_cached_requests_hold_only_their_windows(
    tmp_path, most_held, kind, pages
):
    folder = write_tiny(tmp_path, kind)
    async with open_engine(folder, num_gpu_blocks_override=pages, **FLAGS) as engine:
        prompts = [*PROMPTS, *([token] for token in range(20, 24))]
        results = await serve(engine, prompts)
        assert scrape(engine.metrics())["vllm:num_preemptions_total"] > 0
        (first,) = await serve(engine, PROMPTS[2:3])
        prompts.append(PROMPTS[2] + first.token_ids + random_tokens(30))
        results += await serve(engine, prompts[-1:])
        assert results[-1].usage.cached_tokens == 128
        assert (engine.status().pool.total == 0) == (kind == "mistral")
    check(folder, prompts, [result.logprobs for result in results])
    assert SPAN < most_held[0] <= SPAN + 2 * STEP // PAGE


async def test_chats_hit_a_system_prompt_that_lies_far_before_their_ends(tmp_path):
    def chat(question):
        return [{"role": "system", "content": "Be brief. " * 9}, {"role": "user", "content": question * 100}]

    async with open_engine(write_tiny(tmp_path, "mistral"), num_gpu_blocks_override=40, **FLAGS) as engine:
        first, second = [await engine.chat(chat(question), max_tokens=1) for question in "xy"]
    shared = common_prefix_length(first.prompt_token_ids, second.prompt_token_ids)
    assert second.usage.cached_tokens == shared // PAGE * PAGE > 2 * SPAN * PAGE


async def test_drafts_that_are_accepted_and_rejected_change_nothing(tmp_path, most_held):
    folder = write_tiny(tmp_path, "ministral")
    prompts = [[10, 11] * 30, [11, 10, 10] * 9]
    async with open_drafting(folder, **drafts("ngram", prompt_lookup_min=1), **FLAGS) as engine:
        results = await serve(engine, prompts, allowed_token_ids=[10, 11], logit_bias={10: 2.0})
        metrics = scrape(engine.metrics())
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_total"]
    assert 0 < accepted < metrics["vllm:spec_decode_num_draft_tokens_total"]
    check(folder, prompts, [result.logprobs for result in results])
    assert most_held[0] <= SPAN + 2 * STEP // PAGE


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("mistral", 1), ("ministral", 2)])
async def test_a_successor_goes_on_from_the_windows_that_are_sound(tmp_path, kind, ranks):
    """The first worker is killed, and the second scribbles on its pools before it dies."""
    folder, outputs = write_tiny(tmp_path, kind), [[] for _ in PROMPTS]
    deaths = {15: signal.SIGKILL, 35: signal.SIGUSR1}
    flags = FLAGS | {"num_gpu_blocks_override": 200, "tensor_parallel_size": ranks}
    async with harness_engine(folder, 0.005, **flags) as engine, engine.stream(PROMPTS, **OPTIONS) as stream:
        async for delta in stream:
            outputs[delta.index] += delta.logprobs
            if deaths and min(map(len, outputs)) >= min(deaths):
                assert "cache spoilt" not in [incident.cause for incident in engine.status().incidents]
                os.kill(engine.status().workers[-1].pid, deaths.pop(min(deaths)))
        assert engine.status().worker_restarts == 2
    check(folder, PROMPTS, outputs)
