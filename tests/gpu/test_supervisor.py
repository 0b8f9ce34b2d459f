"""The worker supervisor gives the true reason for a loss."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from ninelives.gpu import supervisor as module
from ninelives.gpu.first_load import FirstLoad
from ninelives.messages.workers import Dying, Exited, Loaded, Starting
from tests.gpu.worker.driving import worker_spec


class Puppet:
    def listen(self, listener):
        self.say = listener

    def send(self, message):
        pass

    def kill(self):
        asyncio.get_running_loop().call_soon(self.say, Exited(-9))


@pytest.fixture
def posted():
    return []


@pytest.fixture
async def worker_supervisor(tiny, posted, monkeypatch):
    monkeypatch.setattr(module, "MAX_START_S", 0.001)
    made = module.WorkerSupervisor(
        0,
        worker_spec(tiny),
        SimpleNamespace(launch=lambda replica, memory: Puppet()),
        posted.append,
        FirstLoad(worker_spec(tiny)),
        warm_spare=True,
        step_timeout_s=600,
    )
    with closing(made):
        made.start()
        yield made


async def test_a_load_that_beats_but_never_ends_is_not_called_silent(worker_supervisor, posted):
    while worker_supervisor.worker:
        worker_supervisor.worker.say(Starting(1, 2))
        await asyncio.sleep(0.01)
    assert posted[-1].detail.endswith("s to load")


async def test_a_spares_last_words_are_its_incidents_detail(worker_supervisor, posted):
    worker_supervisor.worker.say(Loaded([0.0]))
    spare = worker_supervisor.spare
    spare.say(Dying("a package is missing"))
    spare.say(Exited(1))
    assert (posted[-1].cause, posted[-1].detail) == ("spare lost", "a package is missing")


@pytest.mark.parametrize(("first_load_s", "limit_s"), [(10, 120), (100, 400)])
async def test_a_standby_that_hangs_in_its_load_is_replaced_soon_though_it_has_taken_over(
    worker_supervisor, posted, monkeypatch, first_load_s, limit_s
):
    def beat_at(seconds):
        clock.time = lambda: seconds
        worker_supervisor.worker.say(Starting(0, 0))

    def replace_worker():
        worker_supervisor.worker.say(Exited(-9))
        worker_supervisor.start()

    monkeypatch.setattr(module, "MAX_START_S", 3600)
    worker_supervisor._loop = clock = SimpleNamespace(time=lambda: 0.0)
    replace_worker()
    beat_at(first_load_s)
    worker_supervisor.worker.say(Loaded([0.0], memory="kept"))
    replace_worker()
    beat_at(first_load_s + limit_s - 1)
    await asyncio.sleep(0)
    assert worker_supervisor.worker
    beat_at(first_load_s + limit_s + 1)
    await asyncio.sleep(0)
    assert posted[-1].detail == f"it took over {limit_s} s to load"
