"""Real workers die, and the weights and the cache stay."""

import asyncio
import os
import shutil
import signal
import struct
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ninelives import EngineFailed
from ninelives.gpu import supervisor
from ninelives.gpu.vault import FIRST_MEMORY
from ninelives.kernels.memory import libc
from ninelives.scheduler.sequence import Sequence
from tests.faults.harness import HARNESS, frozen, harness_engine, is_gone, kill
from tests.gpu.worker.driving import random_tokens
from tests.support.engines import until
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(length, length) for length in (3, 37, 110, 200)]
OPTIONS = {"max_tokens": 120, "seed": 1, "ignore_eos": True, "logprobs": 1}
IN_DELETE_SELF = 0x400
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.fixture
def recomputed(monkeypatch):
    """For each request that came back with output: the tokens that it had computed, and does again."""
    counts, admit = [], Sequence.admit

    def counting(sequence, cached_tokens, *rest):
        if len(sequence.tokens) > sequence.job.prompt_length:
            counts.append(len(sequence.tokens) - 1 - cached_tokens)
        return admit(sequence, cached_tokens, *rest)

    monkeypatch.setattr(Sequence, "admit", counting)
    return counts


async def run(engine, faults=()):
    """Each fault comes after further tokens of every stream."""
    faults, logprobs, due = list(faults), [[] for _ in PROMPTS], 10
    async with engine.stream(PROMPTS, **OPTIONS) as stream:
        async for delta in stream:
            logprobs[delta.index] += delta.logprobs
            if faults and min(map(len, logprobs)) >= due:
                faults.pop(0)()
                due += 25
    assert not faults
    return logprobs


def signalling(engine, number):
    return lambda: os.kill(engine.status().workers[-1].pid, number)


def causes(engine):
    return [incident.cause for incident in engine.status().incidents]


def segments(pid, access):
    """The inodes of the shared memory that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:ninelives" in line and f" {access} " in line}


@pytest.mark.parametrize(
    ("kind", "flags", "most"),
    [
        ("llama", {}, 0),
        ("llama", {"enable_prefix_caching": False, "warm_spare": False}, 0),
        ("qwen3_5", DRAFTS, 64),
        ("qwen3_5", {"enable_prefix_caching": False}, 64),
        ("llama", {"tensor_parallel_size": 2}, 0),
    ],
)
async def test_a_death_costs_no_reload_and_no_recompute(tmp_path, recomputed, kind, flags, most):
    folder = write_tiny(tmp_path / "model", kind)
    async with harness_engine(folder, 0.005, **flags) as engine:
        calm = await run(engine)
        await engine.generate(prefix := random_tokens(100, 5), max_tokens=1)
        write_tiny(folder, kind, seed=1)
        faults = (
            signalling(engine, signal.SIGKILL),
            lambda: shutil.rmtree(folder),
            signalling(engine, signal.SIGSEGV),
        )
        assert await run(engine, faults) == calm
        assert causes(engine) == ["worker killed", "worker crashed"]
        assert len(recomputed) >= 8 and max(recomputed) <= most
        hit = (await engine.generate(prefix, max_tokens=1)).usage.cached_tokens
        assert hit == (96 if flags.get("enable_prefix_caching", True) else 0)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", {}),
        ("qwen3_5", {}),
        ("llama", {"tensor_parallel_size": 2}),
    ],
)
async def test_what_a_dying_worker_spoils_is_recomputed(tmp_path, kind, flags):
    def spoil():
        """As a stray write of the last rank would: every 997th byte of its pools."""
        pid = engine.status().workers[-1].pid
        with frozen(pid):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                if str(link.stat().st_ino) in segments(pid, "rw-s") and "ninelives" in str(link.readlink()):
                    with link.open("r+b", buffering=0) as pool:
                        for at in range(0, min(link.stat().st_size, 4 << 20), 997):
                            os.pwrite(pool.fileno(), b"\xff", at)
            kill(pid)

    async with harness_engine(write_tiny(tmp_path, kind), 0.005, **flags) as engine:
        calm = await run(engine)
        assert await run(engine, [spoil]) == calm
        assert set(causes(engine)) == {"worker killed", "cache spoilt"}
        assert await run(engine) == calm


def lose_the_memory(engine):
    """As the loss of a node does."""
    engine._tree._launcher.release(*FIRST_MEMORY)
    kill(engine.status().workers[0].pid)


async def test_weights_that_must_be_read_again_are_waited_for(tmp_path):
    folder = write_tiny(tmp_path / "model")
    async with harness_engine(folder, warm_spare=False) as engine:
        calm, first = await run(engine), engine.status().workers[0].pid
        away = folder.rename(tmp_path / "away")
        lose_the_memory(engine)
        running = asyncio.create_task(run(engine))
        await until(lambda: [one for one in engine.status().workers if one.pid != first])
        await asyncio.wait([running], timeout=4)
        away.rename(folder)
        assert await running == calm
        assert causes(engine) == ["worker killed"]


async def test_missing_weights_are_not_waited_for_past_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "STORAGE_WAIT_S", 0.1)
    async with harness_engine(folder := write_tiny(tmp_path / "model"), warm_spare=False) as engine:
        shutil.rmtree(folder)
        lose_the_memory(engine)
        assert "model.safetensors is missing" in await engine.wait_failed()


async def test_other_weights_are_refused_by_name(tmp_path):
    async with harness_engine(folder := write_tiny(tmp_path), warm_spare=False) as engine:
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            last = file.read(1)[0]
            file.seek(-4, os.SEEK_END)
            file.write(bytes([last ^ 1]))  # too little for the canary to show
        lose_the_memory(engine)
        with pytest.raises(
            EngineFailed, match=r"changed since they were first loaded: model.norm.weight differs"
        ):
            await run(engine)


async def test_a_frozen_standby_is_found_before_it_is_needed(tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "PING_S", 0.05)
    monkeypatch.setattr(supervisor, "PING_TIMEOUT_S", 2.0)
    async with harness_engine(tiny) as engine:
        await until(lambda: engine.status().replicas[0].has_standby)
        with frozen(pid := engine.status().spares[0].pid):
            await until(lambda: causes(engine))
        await until(lambda: engine.status().replicas[0].has_standby)
        assert causes(engine) == ["spare lost"] and not psutil.pid_exists(pid)


def test_replicas_share_their_weights_and_all_is_freed_when_the_host_is_killed(tiny):
    with run_server(tiny, "--data-parallel-size", 2, calm=False, command=HARNESS) as server:
        server.wait_for(lambda: all(one["has_standby"] for one in server.status()["replicas"]))
        status, host = server.status(), psutil.Process(server.process.pid)
        pids = [one["pid"] for one in status["workers"] + status["spares"]]
        weights, pools = ([segments(pid, access) for pid in pids] for access in ("r--s", "rw-s"))
        assert weights == [weights[0]] * 4 and weights[0]
        assert pools[:2] == pools[2:] and pools[0].isdisjoint(pools[1])
        assert not segments(host.pid, "r--s") | segments(host.pid, "rw-s")
        # An inode reports IN_DELETE_SELF when its last reference goes, wherever that was held.
        links = [
            one for one in Path(f"/proc/{pids[0]}/fd").iterdir() if "memfd:ninelives" in str(one.readlink())
        ]
        watcher = libc.inotify_init1(os.O_NONBLOCK)
        watches = {libc.inotify_add_watch(watcher, bytes(link), IN_DELETE_SELF) for link in links}
        assert len(watches) >= 3 and -1 not in watches
        family = host.children()
        host.kill()
        asyncio.run(until(lambda: all(map(is_gone, family))))

    def is_all_freed():
        with suppress(BlockingIOError):
            watches.difference_update(
                event[0] for event in struct.iter_unpack("iIII", os.read(watcher, 4096))
            )
        return not watches

    asyncio.run(until(is_all_freed))
    os.close(watcher)
