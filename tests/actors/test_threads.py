import asyncio
import gc
import threading
from unittest.mock import Mock

import pytest

from ninelives.actors.threads import Threads
from tests.support.engines import until


async def test_a_cancelled_callers_thread_keeps_its_place_and_its_error_to_itself(caplog):
    threads, gate, begun = Threads(2), threading.Event(), []

    def work():
        begun.append(None)
        gate.wait(60)
        raise ValueError("a user's text")

    for _ in range(3):
        callers = [asyncio.create_task(threads.run(work)) for _ in range(2)]
        await until(lambda: len(begun) >= 2)
        await asyncio.sleep(0.01)
        for caller in callers:
            caller.cancel()
    gate.set()
    assert await asyncio.gather(threads.run(int), threads.run(str)) == [0, ""]
    assert len(begun) == 2
    with pytest.raises(ValueError, match="text"):
        await threads.run(work)
    gc.collect()
    assert caplog.text == ""


async def test_work_runs_while_every_thread_of_the_loop_waits_for_it():
    threads, loop = Threads(1), asyncio.get_running_loop()

    def ask():
        return asyncio.run_coroutine_threadsafe(threads.run(abs, -1), loop).result(30)

    assert await asyncio.gather(*(asyncio.to_thread(ask) for _ in range(40))) == [1] * 40


async def test_a_thread_that_the_system_refuses_costs_no_place(monkeypatch):
    threads = Threads(1)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        await threads.run(int)
    assert await asyncio.wait_for(threads.run(abs, -1), 30) == 1
