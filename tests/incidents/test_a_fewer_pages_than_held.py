"""Incident A: after rejected drafts a request needed 4 pages while it held 5, and that ended the engine."""

import asyncio
import random

import msgspec
import pytest

import ninelives
from ninelives.blocks.pool import BlockPool
from ninelives.scheduler.sequence import Sequence
from tests.support.engines import open_engine
from tests.support.speculating import counters, drafts, open_drafting
from tests.support.tiny import write_tiny

PAGE = 4
FLAGS = drafts("qwen3_5_mtp", 3, enforce_eager=True) | {
    "enable_prefix_caching": True,
    "async_scheduling": True,
    "block_size": PAGE,
    "num_gpu_blocks_override": 120,
    "max_model_len": 160,
    "max_num_seqs": 8,
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")


def call(number):
    prompt = random.Random(number % 3).choices(range(10, 256), k=40) + [10 + number] * (1 + number % 5)
    return prompt, {"seed": number, "temperature": 0.9, "max_tokens": 110, "ignore_eos": True, "logprobs": 0}


def generate(engine, number):
    prompt, options = call(number)
    return engine.generate(prompt, **options)


async def leave_early(engine, number):
    prompt, options = call(number)
    async with engine.stream(prompt, **options) as stream:
        for _ in range(number % 17 + 1):
            await anext(stream)


@pytest.mark.slow
async def test_needing_fewer_pages_than_are_held_costs_nothing(hybrid, monkeypatch):
    async with open_engine(hybrid) as engine:
        expected = await asyncio.gather(*(generate(engine, number) for number in range(48)))
    pools, rejections_at_edges, retire, handle = set(), [], Sequence.retire, BlockPool.handle

    def watched_retire(sequence, row, tokens):
        if tokens and row.drafts:
            kept, written = sequence.known + len(tokens) - 1, sequence.known + row.drafts
            rejections_at_edges.append(-(-written // PAGE) > -(-kept // PAGE))
        return retire(sequence, row, tokens)

    monkeypatch.setattr(Sequence, "retire", watched_retire)
    monkeypatch.setattr(BlockPool, "handle", lambda pool, message: pools.add(pool) or handle(pool, message))
    async with open_drafting(hybrid, **FLAGS) as engine:  # which requires no restart, rebuild or replay
        calls = [visit(engine, number) for number in range(48) for visit in (generate, leave_early)]
        results = (await asyncio.gather(*calls))[::2]
        seen, status = counters(engine), engine.status()
    assert [result.choices for result in results] == [result.choices for result in expected]
    (pool,) = pools
    assert pool.over_allocations > 100
    assert sum(rejections_at_edges) > 2000
    assert min(seen["num_preemptions"], seen["prefix_cache_hits"], seen[2], status.requests["cancelled"]) > 0


async def test_a_true_violation_touches_only_its_request(hybrid, monkeypatch):
    extend_lease, violations = Sequence.extend_lease, {tuple(call(1)[0]): 1, tuple(call(2)[0]): 2}

    def illegal_extension(sequence, end):
        prompt = sequence.tokens[: sequence.job.prompt_length]
        if sequence.slack and violations.get(prompt):
            violations[prompt] -= 1
            return msgspec.structs.replace(extend_lease(sequence, end), slack=10_000)
        return extend_lease(sequence, end)

    async with open_drafting(hybrid, calm=False, **FLAGS | {"num_gpu_blocks_override": 400}) as engine:
        expected = await asyncio.gather(*(generate(engine, number) for number in range(6)))
        monkeypatch.setattr(Sequence, "extend_lease", illegal_extension)
        results = await asyncio.gather(*(generate(engine, n) for n in range(6)), return_exceptions=True)
        status = engine.status()
    failure = results.pop(2)
    assert isinstance(failure, ninelives.RequestFailed)
    assert "revoked twice" in str(failure)
    assert [result.choices for result in results] == [one.choices for one in expected[:2] + expected[3:]]
    assert (status.worker_restarts, status.core_restarts) == (0, 0)
    assert sorted(incident.requests for incident in status.incidents) == [[8], [9], [9]]
