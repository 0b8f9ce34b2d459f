"""A real worker process, as the host hears of its end."""

import asyncio
import errno
import itertools
import os
import signal
from contextlib import aclosing

import pytest

from ninelives import StartupError
from ninelives.gpu import oom
from ninelives.gpu.process import Processes, WorkerProcess
from ninelives.messages.workers import Exited
from tests.support.engines import open_engine


@pytest.mark.parametrize(
    ("kills", "by_host", "loss"), [(0, False, None), (1, False, oom.LOSS), (1, True, None)]
)
async def test_a_sigkill_is_the_kernels_if_its_count_of_kills_has_risen(monkeypatch, kills, by_host, loss):
    monkeypatch.setattr(oom, "count_kills", itertools.count(5, kills).__next__)
    heard = asyncio.Queue()
    async with aclosing(Processes("ninelives.gpu.worker", "cpu")) as processes, asyncio.timeout(60):
        worker = processes.launch(0)
        worker.listen(heard.put_nowait)
        if by_host:
            worker.kill()
        else:
            os.kill(worker.pid, signal.SIGKILL)
        while not isinstance(message := await heard.get(), Exited):
            pass
    assert message == Exited(-signal.SIGKILL, loss, drops_memory=loss is not None)


async def test_a_worker_that_spoke_on_after_anothers_kill_is_not_taken_for_the_kernels_victim(monkeypatch):
    kills, heard = 5, asyncio.Queue()
    monkeypatch.setattr(oom, "count_kills", lambda: kills)
    monkeypatch.setattr(oom, "RECOUNT_S", 0)
    async with aclosing(Processes("tests.gpu.beating")) as processes, asyncio.timeout(60):
        worker, kills = processes.launch(0), 6
        worker.listen(heard.put_nowait)
        for _ in range(2):
            await heard.get()
            while not heard.empty():  # these came in the same read
                heard.get_nowait()
        os.kill(worker.pid, signal.SIGKILL)
        while not isinstance(message := await heard.get(), Exited):
            pass
    assert message == Exited(-signal.SIGKILL)


@pytest.mark.parametrize("executor", ["mp", "ray"])
async def test_a_machine_that_can_start_no_process_is_refused_in_a_sentence(tiny, monkeypatch, executor):
    def refuse(*arguments, **options):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(WorkerProcess, "__init__", refuse)
    with pytest.raises(StartupError, match=r"process cannot be started: .*temporarily unavailable"):
        async with open_engine(tiny, kernels="reference", distributed_executor_backend=executor):
            pass
