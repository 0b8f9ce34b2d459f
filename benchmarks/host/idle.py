"""The CPU time that a real server takes, workers and spare included, once it has nothing to do."""

import asyncio
import time
from pathlib import Path

import psutil

from benchmarks.host.figures import Figure
from ninelives.chaos.live.server import start_server

SETTLE_S = 8.0  # for the spare to finish its imports
WATCH_S = 10.0
TARGET_PERCENT = 0.02  # the log of throughput wakes now and then, to find nothing to say


async def measure(model: str) -> list[Figure]:
    return [
        await _watch("An idle server", model),  # its response store polls the disk for other servers' work
        await _watch("  with --state-dir none", model, "--state-dir", "none"),
    ]


async def _watch(name: str, *arguments: str) -> Figure:
    async with start_server(["ninelives", "serve", *arguments]) as server:
        async with server.session.post("/v1/completions", json={"prompt": "Once upon"}) as reply:
            reply.raise_for_status()
            await reply.read()
        await asyncio.sleep(SETTLE_S)
        processes = [server.host, *server.host.children(recursive=True)]
        began, before_s = time.monotonic(), _cpu_s(processes)
        await asyncio.sleep(WATCH_S)
        spent_s, span_s = _cpu_s(processes) - before_s, time.monotonic() - began
    detail = f"of a core: {1000 * spent_s:.1f} ms in {span_s:.0f} s, by {len(processes)} processes"
    return Figure(name, 100 * spent_s / span_s, "%", TARGET_PERCENT, detail)


def _cpu_s(processes: list[psutil.Process]) -> float:
    """From Linux's scheduler, as psutil counts only ticks of 10 ms."""
    threads = (path for one in processes for path in Path(f"/proc/{one.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
