"""Lists of any length, `map`, and calls that wait for room."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from itertools import count

import msgspec
import pytest
import pytest_asyncio

from ninelives import EngineBusy, EngineFailed, InvalidRequest, RequestFailed
from ninelives.actors.memory import MIB
from ninelives.actors.window import MIN_WINDOW
from ninelives.lifecycle import waiting
from tests.support.engines import is_at_rest, open_engine, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PLACES = 6
LONG = {"max_tokens": 480, "ignore_eos": True}
SHORT = {"max_tokens": 2, "temperature": 0}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny):
    sizes = {"max_num_seqs": 4, "max_num_queued_reqs": PLACES - 4, "host_memory_budget": 16 * MIB}
    async with open_engine(tiny, **sizes) as engine:
        yield engine


def said(text):
    return [{"role": "user", "content": text}]


def is_empty(engine):
    return is_at_rest(msgspec.to_builtins(engine.status())) and not engine.memory_budget.used_bytes


@pytest.mark.slow
async def test_a_list_past_every_limit_gives_what_one_call_gives(engine):
    options = {"max_tokens": 2, "n": 2, "seed": 7, "logprobs": 1}
    prompts = [[10 + i % 3, 20] if i % 2 else "ab" * (1 + i % 3) for i in range(600)]
    result = await engine.generate(prompts, **options)
    async with engine.stream(prompts[:3], **options) as stream:
        as_one = await stream.result()
    assert [choice.index for choice in result.choices] == list(range(1200))
    assert result.choices[:6] == as_one.choices and result.token_ids == as_one.token_ids
    assert [one.token_ids for one in result.choices[-12:]] == [one.token_ids for one in result.choices[:12]]
    assert result.usage.completion_tokens == sum(len(choice.token_ids) for choice in result.choices)
    assert result.usage.prompt_tokens == sum(len(choice.prompt_token_ids) for choice in result.choices[::2])


async def test_each_of_a_list_of_conversations_is_answered(engine):
    chats = [said("a" * size) for size in range(1, 9)]
    result = await engine.chat(chats, **SHORT)
    alone = [await engine.chat(one, **SHORT) for one in chats]
    assert [(one.prompt_token_ids, one.token_ids) for one in result.choices] == [
        (one.prompt_token_ids, one.token_ids) for one in alone
    ]
    samples = await engine.generate(["a"] * 8, max_tokens=8, ignore_eos=True)
    assert len({tuple(choice.token_ids) for choice in samples.choices}) == 8


@pytest.mark.parametrize("bad", ["x" * 2000, 5, ["a", "b"], [10**9]], ids=["long", "int", "nested", "id"])
async def test_a_bad_item_is_named_before_anything_runs(engine, bad):
    before = engine.status().tokens
    with pytest.raises(InvalidRequest, match=r"^Item 99: ") as refusal:
        await engine.generate(["a"] * 99 + [bad], **SHORT)
    assert refusal.value.index == 99 and engine.status().tokens == before


async def test_an_item_that_fails_as_it_runs_is_named_and_ends_the_rest(engine):
    call = asyncio.create_task(engine.generate([[5] * size for size in (1, 2, 3)], **LONG))
    await until(lambda: len(engine.open_requests()) == 3)
    engine.abort(next(one.id for one in engine.open_requests() if one.prompt_tokens == 2))
    with pytest.raises(RequestFailed, match=r"^Item 1: An operator"):
        await call
    assert not engine.open_requests()


@pytest.mark.parametrize("options", [{}, {"priority": 0}], ids=["plain", "priority"])
async def test_a_list_has_one_calls_share_so_a_newcomer_gets_a_seat_at_once(engine, options):
    call = asyncio.create_task(engine.generate(["a"] * 4, **LONG, **options))
    await until(lambda: engine.status().requests["running"] == 4)
    await engine.generate("b", **SHORT)
    assert len(engine.open_requests()) == 4
    call.cancel()
    await until(lambda: is_empty(engine))


async def test_an_item_of_another_tenant_gets_that_tenants_share(engine):
    async def items():
        for _ in range(4):
            yield {"prompt": "a", "tenant": "ann", **LONG}
        await until(lambda: engine.status().requests["running"] == 4)
        yield {"prompt": "b", "tenant": "bob", **SHORT}

    async with aclosing(engine.map(items())) as outcomes:
        assert (await anext(outcomes))[0] == 4
    await until(lambda: is_empty(engine))


async def test_map_yields_every_kind_of_item_with_its_index(engine):
    async def items():
        for item in (
            "a",
            [10, 11],
            said("a"),
            {"prompt": "a", "max_tokens": 5},
            {"messages": said("a")},
            {},
            3,
        ):
            yield item
        raise OSError("the source broke")

    got = {}
    with pytest.raises(OSError, match="source broke"):
        async for index, outcome in engine.map(items(), ignore_eos=True, **SHORT):
            got[index] = outcome
    assert [len(got[index].token_ids) for index in range(5)] == [2, 2, 2, 5, 2]
    assert got[0].token_ids == got[3].token_ids[:2] and got[2].choices == got[4].choices
    assert [(type(got[index]), got[index].index) for index in (5, 6)] == [
        (InvalidRequest, 5),
        (InvalidRequest, 6),
    ]
    with pytest.raises(InvalidRequest, match="not str"):
        engine.map("one prompt")


async def test_map_takes_only_a_window_of_an_endless_source_and_leaving_frees_it(engine):
    numbers, tasks = count(), len(asyncio.all_tasks())
    async for index, _ in engine.map({"prompt": "a", **(LONG if i else SHORT)} for i in numbers):
        assert index == 0
        await asyncio.sleep(0.05)
        break
    await until(lambda: is_empty(engine) and len(asyncio.all_tasks()) == tasks)
    assert next(numbers) == MIN_WINDOW + 1


async def test_calls_wait_in_order_and_a_tenant_with_less_goes_first(engine):
    entered = []

    async def call(name, tenant):
        async with engine.stream([11], tenant=tenant, **LONG):
            entered.append(name)
            await asyncio.Event().wait()

    held = [asyncio.create_task(call("held", "ann")) for _ in range(PLACES)]
    calls = {name: asyncio.create_task(call(name, name[:3])) for name in ("ann1", "ann2", "ann3", "bob1")}
    await asyncio.sleep(0)
    with pytest.raises(EngineBusy, match="open requests"):
        await engine.generate([12], tenant="ann", wait=False)
    assert entered == ["held"] * PLACES
    for task in (calls["ann2"], *held[:3]):
        task.cancel()
    await until(lambda: len(entered) == PLACES + 3)
    assert entered[PLACES:] == ["bob1", "ann1", "ann3"]
    for task in (*held, *calls.values()):
        task.cancel()
    await until(lambda: is_empty(engine))


async def test_a_caller_may_open_more_streams_than_there_are_places_before_it_reads_any(engine):
    async with AsyncExitStack() as held:
        streams = [await held.enter_async_context(engine.stream([11], n=n, **SHORT)) for n in (1, 6, 2) * 4]
        assert [len((await stream.result()).choices) for stream in streams] == [1, 6, 2] * 4


async def test_calls_that_outgrow_the_memory_budget_together_all_finish(engine):
    before, options = engine.memory_budget.shortages, {"prompt_logprobs": 20, "n": 3, "max_tokens": 1}
    results = await asyncio.gather(*(engine.generate([5 + i] * 500, **options) for i in range(6)))
    assert all(len(result.prompt_logprobs) == 499 for result in results)
    assert engine.memory_budget.shortages > before


async def test_a_caller_whose_own_streams_hold_the_memory_is_told_so(engine, monkeypatch):
    monkeypatch.setattr(waiting, "STUCK_S", 0.05)
    with pytest.raises(EngineBusy, match="leave the streams"):
        async with AsyncExitStack() as held:
            for _ in range(10):
                await held.enter_async_context(
                    engine.stream([5] * 500, prompt_logprobs=20, n=6, max_tokens=1)
                )
    assert is_empty(engine)


async def test_a_list_outlasts_the_queues_timeout_and_map_ends_with_the_engine(tiny):
    async with open_engine(tiny, max_num_seqs=1, max_num_queued_reqs=2, queue_timeout=0.01) as engine:
        assert len((await engine.generate(["a"] * 6, max_tokens=200, ignore_eos=True)).choices) == 6
        endless = engine.map(("a" for _ in count()), **SHORT)
        await anext(endless)
    with pytest.raises(EngineFailed):
        async for _ in endless:
            pass
