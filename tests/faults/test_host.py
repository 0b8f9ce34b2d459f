"""The host's own life: its health probes, giving up, draining, and what it leaves behind."""

import asyncio
import signal

import psutil
import pytest

import ninelives
from ninelives.chaos.live.client import open_session
from tests.faults.harness import (
    HARNESS,
    Streams,
    ask,
    calm_answers,
    eight_calls,
    frozen,
    is_gone,
    kill,
    pids,
    serving,
    spare_pid,
    worker_pid,
)
from tests.http.clients import connect
from tests.support.engines import open_engine, until
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

CALLS = eight_calls()


def paced_server(model, *flags, **options):
    return run_server(model, "--pace", 0.01, *flags, calm=False, command=HARNESS, **options)


def health_probes(server):
    return server.get("/health")[0], server.get("/ready")[0]


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


async def exit_status(server):
    await until(lambda: server.process.poll() is not None)
    return server.process.returncode


async def test_the_health_probes_follow_the_server_from_loading_to_stuck_and_back(tiny):
    with paced_server(tiny, "--step-timeout", 2, wait=False) as server:
        with frozen(server.wait_for(lambda: children(server))[0].pid):
            assert health_probes(server) == (503, 503)
            assert (await ask(server.url, CALLS[0])).status == 503
        server.wait_for(lambda: health_probes(server) == (200, 200))
        streams = await Streams(server.url, CALLS).grow()
        assert health_probes(server) == (200, 200)
        with frozen(spare_pid(server)):
            kill(worker_pid(server))
            await until(lambda: server.status()["state"] == "stuck")
            assert health_probes(server) == (503, 503)
        await streams.answers()
        assert health_probes(server) == (200, 200)


async def test_the_server_gives_up_after_five_restarts_in_a_row(tiny):
    with paced_server(tiny) as server:
        streams = await Streams(server.url, CALLS).grow()
        with frozen(spare_pid(server)):
            kill(last := worker_pid(server))
            waiting = asyncio.create_task(ask(server.url, CALLS[0]))
            await until(lambda: server.status()["requests"]["queued"] == 10)
            for _ in range(5):  # each successor, while it is still starting
                server.wait_for(lambda: pids(server.status()["workers"]) not in ([], [last]))
                kill(last := worker_pid(server))
        assert (await waiting).status == 503
        assert {(reply.error["code"], reply.broken) for reply in await streams.replies()} == {(503, None)}
        assert await exit_status(server) == 1
        causes = [event["cause"] for event in server.events() if event["event"] == "fault"]
        assert causes == ["worker killed"] + ["worker failed to start"] * 5
        assert "gave up after 5 restarts" in server.log().splitlines()[-1]


async def test_a_library_that_gave_up_raises_engine_failed_and_is_unhealthy(tiny):
    others = set(psutil.Process().children())
    async with open_engine(tiny, calm=False, warm_spare=False) as engine, asyncio.timeout(120):
        engine._tree._launcher._arguments = ("no_such_worker",)
        kill(engine.status().workers[0].pid)
        for _ in ("while it restarts", "once it has given up"):
            with pytest.raises(ninelives.EngineFailed, match="5 restarts"):
                await engine.generate("Hello")
        assert (engine.status().state, engine.status().worker_restarts) == ("failed", 5)
        async with serving(engine) as (url, _), open_session(url) as session:
            for path in ("/health", "/ready"):
                async with session.get(path) as response:
                    assert response.status == 503
    assert set(psutil.Process().children()) <= others


async def test_sigterm_drains_even_through_the_death_of_a_worker(tiny):
    with paced_server(tiny, "--shutdown-timeout", 600) as server:
        calm, pid = await calm_answers(server, CALLS), worker_pid(server)
        streams = await Streams(server.url, CALLS).grow()
        with frozen(pid):
            server.process.terminate()
            await until(lambda: health_probes(server) == (200, 503))
            assert (await ask(server.url, CALLS[0])).status == 503
            async with connect(server) as client, client.post("/v1/completions", json=CALLS[0]) as refusal:
                assert (refusal.status, refusal.headers.get("Connection")) == (503, "close")
            family = children(server)
            kill(pid)
        assert await streams.answers() == calm
        assert await exit_status(server) == 0
        assert all(map(is_gone, family))


@pytest.mark.parametrize(("timeout_s", "signals"), [(0.3, 1), (600, 2)])
async def test_the_shutdown_timeout_or_a_second_signal_ends_a_drain(tiny, timeout_s, signals):
    with paced_server(tiny, "--shutdown-timeout", timeout_s) as server:
        streams = await Streams(server.url, CALLS).grow()
        family = children(server)
        with frozen(worker_pid(server)):
            for _ in range(signals):
                server.process.send_signal(signal.SIGTERM)
                await until(lambda: "draining" in server.log())
            assert {(reply.error["code"], reply.broken) for reply in await streams.replies()} == {(503, None)}
            assert await exit_status(server) == 0
            assert all(map(is_gone, family))


async def test_no_child_outlives_a_killed_host_even_if_frozen_at_birth(tiny):
    with run_server(tiny, calm=False) as server:
        kill(spare_pid(server))
        host = psutil.Process(server.process.pid)
        known = set(host.children())
        await until(lambda: any(_is_worker(child) for child in set(host.children()) - known))
        family = host.children()
        assert len(family) == 2
        with frozen(family[0].pid), frozen(family[1].pid):
            await until(lambda: all(child.status() == psutil.STATUS_STOPPED for child in family))
            server.process.kill()
            await until(lambda: all(map(is_gone, family)), timeout_s=20)


def _is_worker(process):
    return "ninelives.gpu.worker" in process.cmdline()
