"""The CPU time that a real server takes, workers and spare included, once it has nothing to do."""

import asyncio
import time

import psutil

from bench.host.figures import Figure
from ninelives.chaos.live.server import start_server

SETTLE_S = 8.0  # for the spare to finish its imports
WATCH_S = 10.0
TARGET_PERCENT = 0.1  # one tick of the kernel's accounting


async def measure(model: str) -> list[Figure]:
    async with start_server(["ninelives", "serve", model]) as server:
        async with server.session.post("/v1/completions", json={"prompt": "Once upon"}) as reply:
            reply.raise_for_status()
            await reply.read()
        await asyncio.sleep(SETTLE_S)
        processes = [server.host, *server.host.children(recursive=True)]
        began, before_s = time.monotonic(), _cpu_s(processes)
        await asyncio.sleep(WATCH_S)
        spent_s, span_s = _cpu_s(processes) - before_s, time.monotonic() - began
    detail = f"of a core: {1000 * spent_s:.0f} ms in {span_s:.0f} s, by {len(processes)} processes"
    return [Figure("An idle server", 100 * spent_s / span_s, "%", TARGET_PERCENT, detail)]


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
