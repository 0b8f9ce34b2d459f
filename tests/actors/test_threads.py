import asyncio
import gc
import threading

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
