"""Real ranks die and freeze under open streams. The streams must end as if nothing had happened."""

import asyncio
import ipaddress
import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from ninelives.chaos.live.catalogue import COMPLETIONS, Call
from ninelives.chaos.live.marks import NO_FAULT, Mark
from tests.faults.harness import HARNESS, Streams, ask, calm_answers, changes, eight_calls, frozen, kill, pids
from tests.support.engines import is_at_rest, open_engine, until
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

CALLS = eight_calls(max_tokens=40)[:4]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")
    flags = ("-tp", 2, "--pace", 0.02, "--step-timeout", 8, "--speculative-config", '{"method": "mtp"}')
    stray = {"GLOO_SOCKET_IFNAME": "eth0"}  # as a cluster's image might set it
    with run_server(model, *flags, calm=False, command=HARNESS, env=os.environ | stray) as server:
        yield server
        server.wait_for(lambda: is_at_rest(server.status()), timeout_s=60)


@pytest.fixture(scope="module")
def calm(server):
    return asyncio.run(calm_answers(server, CALLS))


def ranks_of(server, kind="workers"):
    return pids(server.wait_for(lambda: server.status()[kind]))


def listening(pid):
    return {one.laddr for one in psutil.Process(pid).net_connections() if one.status == psutil.CONN_LISTEN}


def check_replaced(server, before, ranks, cause, detail=""):
    after = server.status()
    wanted = {"worker_restarts": 1, "requests_resumed": len(CALLS), "causes": [cause]}
    assert changes(before, after) == wanted, server.log()
    assert after["incidents"][-1]["detail"].startswith(detail)
    assert not any(map(psutil.pid_exists, ranks))


def test_every_socket_is_on_loopback_and_every_group_has_its_own_rendezvous(server):
    ranks, spares = ranks_of(server), ranks_of(server, "spares")
    server.wait_for(lambda: server.status()["replicas"][0]["has_standby"])
    assert [len(listening(pid)) for pid in (*ranks, *spares)] == [2, 1, 2, 1]  # the store, and gloo
    assert [address.port for address in listening(server.process.pid)] == [urlsplit(server.url).port]
    for pid in (server.process.pid, *ranks, *spares):
        for one in psutil.Process(pid).net_connections():
            for address in filter(None, (one.laddr, one.raddr)):
                assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def socket_threads(pid):
    """A thread that ends meanwhile may be listed and then missing, or make the kernel skip another."""
    found = []
    for path in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (path / "comm").read_text() == "gloo_tcp_loop\n":
                found.append(int(path.name))
    return found


def test_the_socket_thread_of_a_rank_never_displaces_the_one_that_computes(server):
    server.wait_for(lambda: server.get("/ready")[0] == 200)  # all of a rank is batch work while it joins
    for pid in ranks_of(server):
        threads = server.wait_for(partial(socket_threads, pid), timeout_s=30)
        assert set(map(os.sched_getscheduler, threads)) == {os.SCHED_BATCH}
        assert os.sched_getscheduler(pid) == os.sched_getscheduler(0)


@pytest.mark.parametrize(
    ("rank", "number", "cause", "detail"),
    [
        (1, signal.SIGKILL, "worker killed", "rank 1: it got signal 9"),
        (0, signal.SIGSEGV, "worker crashed", "rank 0: it got signal 11"),
        (1, signal.SIGSTOP, "worker hung", ""),
    ],
)
async def test_streams_outlive_a_signalled_rank(server, calm, rank, number, cause, detail):
    before, ranks, spares = server.status(), ranks_of(server), ranks_of(server, "spares")
    streams = await Streams(server.url, CALLS).grow()
    os.kill(ranks[rank], number)
    assert await streams.answers() == calm
    check_replaced(server, before, ranks, cause, detail)
    assert ranks_of(server) == spares


@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (0, signal.SIGKILL, "worker killed"),
        (1, signal.SIGKILL, "worker killed"),
        (0, signal.SIGSTOP, "worker hung"),
    ],
)
async def test_streams_outlive_a_signal_inside_a_collective(server, calm, rank, number, cause):
    """While rank 1 is frozen, rank 0 can only come to rest in a collective."""
    before, ranks = server.status(), ranks_of(server)
    streams = await Streams(server.url, CALLS).grow()
    with frozen(ranks[1]):
        await asyncio.sleep(1)
        os.kill(ranks[rank], number)
    assert await streams.answers() == calm
    check_replaced(server, before, ranks, cause, f"rank {rank}" if number == signal.SIGKILL else "")


async def test_a_rank_killed_at_the_rendezvous_is_replaced_too(server, calm):
    before, ranks, spares = server.status(), ranks_of(server), ranks_of(server, "spares")
    streams = await Streams(server.url, CALLS).grow()
    with frozen(spares[1]):
        kill(ranks[0])
        await until(lambda: pids(server.status()["workers"]) == spares)
        await asyncio.sleep(0.5)
        kill(spares[1])
    assert await streams.answers() == calm
    assert changes(before, server.status())["causes"] == ["worker killed", "worker failed to start"]


async def test_ranks_that_run_out_of_memory_together_are_kept(server):
    body = {"prompt": "x" * 60, "max_tokens": 4, "seed": 1}
    before, ranks = server.status(), ranks_of(server)
    short = await ask(server.url, Call("short", COMPLETIONS, body | Mark("out of memory", 40).fields()))
    assert short.failure is None
    assert short.answers == (await ask(server.url, Call("calm", COMPLETIONS, body | NO_FAULT))).answers
    assert set(changes(before, server.status())["causes"]) == {"out of memory"}
    assert ranks_of(server) == ranks


async def test_a_request_that_crashes_one_rank_is_quarantined(server, calm):
    before, streams = server.status(), await Streams(server.url, CALLS).grow()
    body = {"prompt": "poison", "max_tokens": 9, "ignore_eos": True} | Mark("segfault", 2).fields()
    assert (await ask(server.url, Call("poison", COMPLETIONS, body))).failure
    assert await streams.answers() == calm
    found = changes(before, server.status())
    assert (found["requests_quarantined"], set(found["causes"])) == (
        1,
        {"worker crashed", "request quarantined"},
    )


async def test_a_lone_rank_loads_no_torch(tiny):
    async with open_engine(tiny, distributed_executor_backend="uni") as engine:
        (worker,) = engine.status().workers
        mapped = [mapping.path for mapping in psutil.Process(worker.pid).memory_maps()]
        assert any("numpy" in path for path in mapped)
        assert not any("libtorch" in path for path in mapped)
        assert not psutil.Process(worker.pid).net_connections()
