"""A worker dies or freezes under open streams."""

import asyncio
import os
import signal
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.faults.harness import (
    SECRET,
    Streams,
    calm_answers,
    changes,
    eight_calls,
    frozen,
    harness_engine,
    kill,
    pids,
    spare_pid,
    status_of,
    worker_pid,
)
from tests.support.engines import SMOL, check_calm, is_at_rest, open_engine, until
from tests.support.servers import run_server

CALLS = eight_calls()
CHOICES = 9
LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def calm(shared_server):
    return asyncio.run(calm_answers(shared_server, CALLS))


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "worker killed"), (signal.SIGSEGV, "worker crashed"), (signal.SIGSTOP, "worker hung")],
)
async def test_streams_end_as_if_the_worker_had_not_been_signalled(server, calm, number, cause):
    before, pid = server.status(), worker_pid(server)
    streams = await Streams(server.url, CALLS).grow()
    os.kill(pid, number)
    assert await streams.answers() == calm
    wanted = {"worker_restarts": 1, "requests_resumed": CHOICES, "causes": [cause]}
    assert changes(before, server.status()) == wanted
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
async def test_more_kills_than_the_budget_lose_nothing_if_steps_come_between(server):
    calls = eight_calls(max_tokens=200)
    calm, before = await calm_answers(server, calls), server.status()
    streams = await Streams(server.url, calls).grow()
    for _ in range(7):
        pid = worker_pid(server)
        kill(pid)
        await until(lambda: not psutil.pid_exists(pid) and server.get("/ready")[0] == 200)  # noqa: B023
        await streams.grow(by=6)
    assert await streams.answers() == calm
    assert changes(before, server.status())["causes"] == ["worker killed"] * 7


async def test_a_worker_killed_while_it_loads_is_replaced_too(server, calm):
    before, pid, spare = server.status(), worker_pid(server), spare_pid(server)
    streams = await Streams(server.url, CALLS).grow()
    with frozen(spare):
        kill(pid)
        await until(lambda: pids(server.status()["workers"]) == [spare])
        kill(spare)
    assert await streams.answers() == calm
    assert changes(before, server.status())["causes"] == ["worker killed", "worker failed to start"]


async def test_a_dead_spare_is_reported_and_replaced_and_touches_nobody(server, calm):
    before, spare = server.status(), spare_pid(server)
    streams = await Streams(server.url, CALLS).grow()
    kill(spare)
    assert await streams.answers() == calm
    await until(lambda: pids(server.status()["spares"]) not in ([], [spare]))
    assert changes(before, server.status()) == {"causes": ["spare lost"]}


async def test_a_fault_is_one_log_event_and_shows_in_the_metrics_and_the_status(server, calm):
    def faults():
        return [event for event in server.events() if event["event"] == "fault"]

    def metrics():
        families = text_string_to_metric_families(server.get("/metrics")[1].decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    spare, logged, counted, before = spare_pid(server), len(faults()), metrics(), server.status()
    streams = await Streams(server.url, CALLS).grow()
    assert server.status()["requests"]["running"] == CHOICES
    kill(before["workers"][0]["pid"])
    await streams.answers()

    (event,) = faults()[logged:]
    assert (event["cause"], len(set(event["requests"]))) == ("worker killed", CHOICES)
    assert event["recovery_s"] > 0
    growth = {
        name.removeprefix("ninelives:"): value - counted.get(name, 0) for name, value in metrics().items()
    }
    assert growth["worker_restarts_total"] == growth["recovery_seconds_count"] == 1
    assert growth["requests_resumed_total"] == CHOICES
    assert growth["core_restarts_total"] == growth["requests_quarantined_total"] == 0
    after = server.status()
    assert pids(after["workers"]) == [spare]
    assert after["epoch"] == before["epoch"] + 1
    assert after["incidents"][-1]["requests"] == event["requests"]
    assert SECRET not in server.log() + str(after)


@pytest.mark.slow
async def test_a_real_model_holds_its_streams_open_and_queues_new_ones_while_it_recovers():
    calls = eight_calls(max_tokens=40)
    with run_server(SMOL, "--sse-keep-alive-interval", 0.1, calm=False) as server:
        calm, spare, before = await calm_answers(server, calls), spare_pid(server), server.status()
        streams = await Streams(server.url, calls).grow()
        with frozen(spare):  # the recovery lasts for as long as the test needs
            kill(before["workers"][0]["pid"])
            await until(lambda: server.status()["state"] == "recovering")
            assert (server.get("/health")[0], server.get("/ready")[0]) == (200, 503)
            late = Streams(server.url, calls[:1])
            await until(lambda: server.status()["requests"]["queued"] == CHOICES + 1)
            await streams.grow("keep_alives")
        assert await streams.answers() == calm
        assert await late.answers() == calm[:1]
        assert (server.get("/health")[0], server.get("/ready")[0]) == (200, 200)
        wanted = {"worker_restarts": 1, "requests_resumed": CHOICES, "causes": ["worker killed"]}
        assert changes(before, server.status()) == wanted
        server.wait_for(lambda: is_at_rest(server.status()))


async def test_with_the_spare_turned_off_there_is_one_child_and_recovery_still_works(tiny):
    others = set(psutil.Process().children())
    async with open_engine(tiny, calm=False, warm_spare=False) as engine:
        calm = await engine.generate("Once upon", **LONG)
        kill(engine.status().workers[0].pid)
        assert (await engine.generate("Once upon", **LONG)).logprobs == calm.logprobs
        status = engine.status()
        assert (status.worker_restarts, status.spares) == (1, [])
        assert [child.pid for child in set(psutil.Process().children()) - others] == [status.workers[0].pid]


@pytest.mark.parametrize(("variable", "flags"), [("0.75", {}), ("9999", {"step_timeout": 0.75})])
async def test_the_watchdog_obeys_the_flag_or_else_the_variable(tiny, monkeypatch, variable, flags):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", variable)
    async with open_engine(tiny, calm=False, **flags) as engine, asyncio.timeout(60):
        with frozen(engine.status().workers[0].pid):
            assert len((await engine.generate("Once", max_tokens=4, ignore_eos=True)).token_ids) == 4
        (incident,) = engine.status().incidents
        assert incident.cause == "worker hung"
        assert "0.75 s" in incident.detail


@pytest.mark.slow
async def test_a_stalled_host_loop_is_not_taken_for_a_hung_worker(tiny):
    async with harness_engine(tiny, pace_s=0.01, step_timeout=1, warm_spare=False) as engine:
        async with engine.stream("Once upon", **LONG) as stream:
            await anext(stream)
            time.sleep(2)  # noqa: ASYNC251 (this is the stall)
            assert (await stream.result()).finish_reason == "length"
        check_calm(status_of(engine))
