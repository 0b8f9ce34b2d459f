import asyncio
import gc
import threading
from functools import partial
from unittest.mock import Mock
from weakref import WeakSet

import pytest

from ninelives import EngineBusy
from ninelives.actors.memory import MIB, Account, MemoryBudget
from ninelives.actors.threads import LANES, Lanes, Threads
from tests.support.engines import until


def runner(threads, budget=None, tenant="", size_bytes=0):
    budget = budget or MemoryBudget(256 * MIB)
    return lambda work, *arguments: threads.run(
        partial(work, *arguments), Account(budget, tenant), size_bytes
    )


async def test_a_cancelled_callers_thread_keeps_its_place_and_its_error_to_itself(caplog):
    budget, gate, begun = MemoryBudget(MIB), threading.Event(), []
    run = runner(Threads(2), budget, size_bytes=5)

    def work():
        begun.append(None)
        gate.wait(60)
        raise ValueError("a user's text")

    for _ in range(3):
        callers = [asyncio.create_task(run(work)) for _ in range(2)]
        await until(lambda: len(begun) >= 2)
        await asyncio.sleep(0.01)
        for caller in callers:
            caller.cancel()
    assert budget.used_bytes == 10
    gate.set()
    assert await asyncio.gather(run(int), run(str)) == [0, ""]
    assert len(begun) == 2
    with pytest.raises(ValueError, match="text"):
        await run(work)
    gc.collect()
    assert caplog.text == ""


async def test_work_runs_while_every_thread_of_the_loop_waits_for_it():
    run, loop = runner(Threads(1)), asyncio.get_running_loop()

    def ask():
        return asyncio.run_coroutine_threadsafe(run(abs, -1), loop).result(30)

    assert await asyncio.gather(*(asyncio.to_thread(ask) for _ in range(40))) == [1] * 40


async def test_a_thread_that_the_system_refuses_costs_no_place(monkeypatch):
    run = runner(Threads(1))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        await run(int)
    assert await asyncio.wait_for(run(abs, -1), 30) == 1


async def test_large_work_holds_up_no_small_work_and_tenants_take_turns():
    lanes, gate, order = Lanes(), threading.Event(), []
    large = partial(runner, lanes, size_bytes=LANES[-2][0] + 1)
    calls = [
        large(tenant="ann")(gate.wait, 60),
        *(large(tenant="ann")(order.append, "ann") for _ in range(5)),
    ]
    waiting = asyncio.gather(*calls, large(tenant="bob")(order.append, "bob"))
    for most_bytes, _ in LANES[:-1]:
        assert await runner(lanes, tenant="ann", size_bytes=most_bytes)(abs, -1) == 1
    assert order == []
    gate.set()
    await waiting
    assert order == ["bob"] + ["ann"] * 5


async def test_an_error_does_not_keep_what_its_work_made():
    made = WeakSet()

    def render():
        made.add(text := Mock())
        raise KeyError(len(str(text)))

    def work():
        try:
            render()
        except KeyError:
            raise ValueError from None

    with pytest.raises(ValueError) as raised:
        await runner(Threads(1))(work)
    gc.collect()
    assert isinstance(raised.value.__context__, KeyError) and not made


async def test_work_that_cannot_start_in_time_is_refused_and_work_that_has_started_is_not(monkeypatch):
    monkeypatch.setattr("ninelives.actors.threads.QUEUE_TIMEOUT_S", 0.01)
    budget, threads, gate = MemoryBudget(100 * MIB), Threads(1), threading.Event()
    running = asyncio.create_task(runner(threads, budget, "ann", 50 * MIB)(gate.wait, 60))
    await until(lambda: budget.used_bytes)
    no_turn, no_thread = runner(threads, budget, "ann"), runner(threads, budget, "bob")
    no_memory = runner(Threads(1), budget, "bob", 50 * MIB)
    for run in (no_turn, no_thread, no_memory):
        with pytest.raises(EngineBusy, match="for a thread"):
            await run(int)
    gate.set()
    assert await running is True
    assert [await run(int) for run in (no_turn, no_thread, no_memory)] == [0, 0, 0]
    with pytest.raises(TimeoutError, match="its own"):
        await no_turn(Mock(side_effect=TimeoutError("its own")))
