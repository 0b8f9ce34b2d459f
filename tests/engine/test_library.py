"""The embedded library: lifetimes, queueing and the prefix cache."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from ninelives import Engine, EngineBusy, EngineFailed, InvalidRequest
from tests.gpu.worker.driving import oracle_logprobs, random_tokens
from tests.observe.scraping import scrape
from tests.support.engines import SMOL, open_engine

LONG = {"max_tokens": 480, "ignore_eos": True}
SCRIPT = f"""
import asyncio
import ninelives

async def main():
    async with ninelives.Engine.open("{SMOL}", max_model_len=2048) as engine:
        result = await engine.generate("Once upon", max_tokens=32, temperature=0)
        reply = await engine.chat([{{"role": "user", "content": "Hi"}}], max_tokens=32)
        async with engine.stream("Once upon", max_tokens=32, temperature=0) as stream:
            deltas = [delta async for delta in stream]
    assert "".join(delta.text for delta in deltas) == result.text
    assert sum((delta.token_ids for delta in deltas), []) == result.token_ids
    assert reply.token_ids and result.finish_reason == "length"
    print(result.prompt_token_ids + result.token_ids)

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = json.loads(done.stdout)
    assert log[-32:-28] == oracle_logprobs(SMOL, [log])[0][-33:-29].argmax(1).tolist()
    assert "Traceback" not in done.stderr


async def test_leaving_a_stream_or_cancelling_its_task_frees_it_within_two_steps(tiny):
    async def leave():
        async with engine.stream([11], n=2, **LONG) as stream:
            async for _ in stream:
                break

    async def cancel():
        task = asyncio.create_task(engine.generate([12], n=2, **LONG))
        while engine.status().requests["running"] < 3:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    def tokens_made():
        return scrape(engine.metrics())["vllm:generation_tokens_total"]

    async with open_engine(tiny, block_size=512) as engine:
        for count, abandon in enumerate((leave, cancel), 1):
            async with engine.stream([10], **LONG):  # makes one token a step, and holds one page
                await abandon()
                status, before = engine.status(), tokens_made()
                assert (status.requests["running"], status.pool.held) == (1, 1)
                assert status.requests["cancelled"] == 3 * count - 1
                while True:
                    draining, steps = engine.status().pool.draining, tokens_made() - before
                    assert not (draining and steps >= 2)
                    if steps >= 2:
                        break
                    await asyncio.sleep(0)

        task = asyncio.create_task(engine.stream(["a long list of prompts"] * 200, **LONG).__aenter__())
        await asyncio.sleep(0)
        assert engine.status().requests["preparing"] == 1
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    with pytest.raises(EngineFailed):
        await engine.generate([10])


@pytest.mark.parametrize(("policy", "expected"), [("fcfs", [5, -3, 9, 0]), ("priority", [-3, 0, 5, 9])])
async def test_the_queue_is_bounded_and_served_in_the_order_of_its_policy(tiny, policy, expected):
    order = []

    async def read(priority, stream):
        await stream.result()
        order.append(priority)

    async with (
        open_engine(tiny, max_num_seqs=1, max_num_queued_reqs=4, scheduling_policy=policy) as engine,
        AsyncExitStack() as held,
    ):
        async with engine.stream([10], priority=-9, **LONG):
            streams = {
                priority: await held.enter_async_context(
                    engine.stream([11], priority=priority, max_tokens=20, ignore_eos=True)
                )
                for priority in (5, -3, 9, 0)
            }
            with pytest.raises(EngineBusy):
                await engine.generate([12], wait=False)
        await asyncio.gather(*map(read, streams, streams.values()))
        with pytest.raises(InvalidRequest, match="n makes 6 choices"):
            await engine.generate([12], n=6)
    assert order == expected


@pytest.mark.parametrize(("caching", "expected"), [(True, [0, 48, 0, 48, 0, 48]), (False, [0] * 6)])
async def test_prefixes_are_shared_only_under_one_salt(tiny, caching, expected):
    async with open_engine(tiny, enable_prefix_caching=caching) as engine:
        results = [
            await engine.generate(random_tokens(50), max_tokens=1, cache_salt=salt)
            for salt in (None, None, "a", "a", "b", "a")
        ]
    assert [result.usage.cached_tokens for result in results] == expected


async def test_a_stream_that_was_left_unfinished_cannot_be_read_as_if_it_were_whole(tiny):
    async with open_engine(tiny) as engine:
        async with engine.stream("Once", **LONG) as stream:
            await anext(stream)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="left before its end"):
                await stream.result()


async def test_a_call_from_another_event_loop_is_refused_with_the_way_out(tiny):
    async with open_engine(tiny) as engine:
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(asyncio.run, asyncio.wait_for(engine.generate("a", max_tokens=1), 10))
        call = asyncio.run_coroutine_threadsafe(engine.generate("a", **LONG), asyncio.get_running_loop())
        assert len((await asyncio.to_thread(call.result, 60)).token_ids) == 480


async def test_each_call_that_an_engine_fails_gets_an_error_of_its_own(tiny):
    async with Engine.open(tiny, warm_spare=False) as engine:
        calls = [asyncio.create_task(engine.generate("a", **LONG)) for _ in range(3)]
        await asyncio.sleep(0)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in set(errors)] == [EngineFailed] * 3
