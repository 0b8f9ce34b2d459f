"""Two replicas behind one port, and one of them dies."""

import asyncio

import pytest

import ninelives
from ninelives.chaos.live.catalogue import FAULT_CALL
from ninelives.chaos.live.marks import Mark
from tests.faults.harness import (
    HARNESS,
    Streams,
    ask,
    calm_answers,
    changes,
    eight_calls,
    frozen,
    harness_engine,
    kill,
    serving,
)
from tests.support.engines import is_at_rest, until
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

CALLS = eight_calls()


@pytest.fixture(scope="module")
def shared_pair(tiny):
    with run_server(tiny, "--pace", 0.01, "--data-parallel-size", 2, calm=False, command=HARNESS) as server:
        yield server


@pytest.fixture(scope="module")
def calm(shared_pair):
    return asyncio.run(calm_answers(shared_pair, CALLS))


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    shared_pair.wait_for(lambda: each(shared_pair, "state") == ["serving"] * 2)
    shared_pair.wait_for(lambda: is_at_rest(shared_pair.status()))


def each(server, name):
    return [replica[name] for replica in server.status()["replicas"]]


def pid_of(server, kind, replica):
    return server.wait_for(
        lambda: [one["pid"] for one in server.status()[kind] if one["replica"] == replica]
    )[0]


@pytest.mark.parametrize("victim", [0, 1])
async def test_the_streams_of_a_killed_replica_finish_on_the_other_before_it_restarts(pair, calm, victim):
    before, spare = pair.status(), pid_of(pair, "spares", victim)
    streams = await Streams(pair.url, CALLS).grow()
    running = each(pair, "running")
    assert min(running) >= 1
    with frozen(spare):  # so the restart cannot be what resumes them
        kill(pid_of(pair, "workers", victim))
        await until(lambda: each(pair, "state")[victim] == "recovering")
        assert (pair.get("/health")[0], pair.get("/ready")[0]) == (200, 200)
        pinned = Streams(pair.url, [CALLS[0]._replace(replica=victim)])
        assert await streams.answers() == calm
        assert await pinned.answers() == calm[:1]
    after = pair.status()
    wanted = {"worker_restarts": 1, "requests_resumed": running[victim], "causes": ["worker killed"]}
    assert changes(before, after) == wanted
    assert after["incidents"][-1]["replica"] == victim


async def test_poison_its_choices_and_its_repeats_crash_one_replica_only(pair, calm):
    poison = FAULT_CALL.with_fields(**Mark("segfault", 2).fields(), n=3, temperature=1)._replace(replica=0)
    elsewhere = poison._replace(replica=1)
    pair.wait_for(lambda: all(each(pair, "has_standby")))
    before, safe = each(pair, "worker_restarts"), pid_of(pair, "workers", 1)
    streams = await Streams(pair.url, CALLS).grow()
    with frozen(pid_of(pair, "spares", 0)):
        first = asyncio.create_task(ask(pair.url, poison))
        await until(lambda: each(pair, "state")[0] == "recovering")
        waiting = each(pair, "waiting")[0]
        repeat = asyncio.create_task(ask(pair.url, elsewhere))
        await until(lambda: each(pair, "waiting")[0] == waiting + 3)
        stranger = CALLS[0].with_fields(cache_salt="the duplicate of no suspect")
        assert (await ask(pair.url, stranger)).answers == calm[0]
    assert [(await reply).status for reply in (first, repeat, ask(pair.url, elsewhere))] == [422] * 3
    assert await streams.answers() == calm
    assert each(pair, "worker_restarts") == [before[0] + 4, before[1]]
    assert pid_of(pair, "workers", 1) == safe


async def test_the_engine_outlives_one_replica_but_not_both(tiny):
    async with (
        harness_engine(tiny, data_parallel_size=2, warm_spare=False) as engine,
        serving(engine) as (url, _),
    ):
        calm = await Streams(url, CALLS).answers()
        engine._tree._launcher._arguments = ("no_such_worker",)
        kill(engine.status().workers[1].pid)
        await until(lambda: engine.status().replicas[1].state == "failed", timeout_s=180)
        assert (engine.status().state, engine.status().incidents[-1].cause) == ("serving", "replica gave up")
        assert await Streams(url, CALLS).answers() == calm
        kill(engine.status().workers[0].pid)
        with pytest.raises(ninelives.EngineFailed, match="Replica 0 gave up"):
            await engine.generate("Hello")
