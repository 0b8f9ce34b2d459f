"""A model's speed through HTTP, and the pause that a killed worker costs its streams."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Checks, Figures, Options, require
from benchmarks.gpu_check.report import FULL_LOAD, KILL, ONE_STREAM, PREFILL, START
from benchmarks.gpu_check.server import Served
from ninelives.bench.client import Client
from ninelives.bench.workloads import Workload, sample_requests

NO_COMPILING = "no kernel is compiled while serving"
_WORKLOADS = {
    ONE_STREAM: Workload(ONE_STREAM, requests=1, concurrency=1, prompt=64, output=1024),
    PREFILL: Workload(PREFILL, requests=4, concurrency=1, prompt=4096, output=1),
    FULL_LOAD: Workload(FULL_LOAD, requests=512, concurrency=256, prompt=256, output=256),
    KILL: Workload(KILL, requests=128, concurrency=128, prompt=256, output=512),
}
_ROUNDS = {ONE_STREAM: 3, PREFILL: 3, FULL_LOAD: 1}


def checks(options: Options, stage: str, model: str) -> Checks:
    served = Served(stage, model, options)
    return {
        START: served.start,
        ONE_STREAM: partial(_one_stream, served),
        PREFILL: partial(measure, served, PREFILL),
        FULL_LOAD: partial(measure, served, FULL_LOAD),
        KILL: partial(served.run, _kill_under_load, served),
        NO_COMPILING: served.stop,
    }


def one_stream_checks(options: Options, stage: str, model: str) -> Checks:
    served = Served(stage, model, options, warm_spare=False)
    return {START: served.start, ONE_STREAM: partial(_one_stream, served), NO_COMPILING: served.stop}


def measure(served: Served, name: str) -> Figures:
    return served.speed(_workload(name, served.options), 1 if served.options.is_tiny else _ROUNDS[name])


def _workload(name: str, options: Options) -> Workload:
    full = _WORKLOADS[name]
    if not options.is_tiny:
        return full
    output = full.output if name == KILL else min(full.output, 16)  # those must outlast the kill
    streams = {"requests": min(full.requests, 4), "concurrency": min(full.concurrency, 4)}
    return replace(full, prompt=full.prompt // 16, output=output, **streams)


def _one_stream(served: Served) -> Figures:
    figures, workload = measure(served, ONE_STREAM), _workload(ONE_STREAM, served.options)
    spec = models.worker_spec(served.model, served.options).model
    size_bytes = models.step_bytes(spec, 1, workload.prompt + workload.output // 2)
    return figures | {"gb_per_s": round(figures["tokens_per_s"] * size_bytes / 1e9, 3)}


async def _kill_under_load(served: Served) -> Figures:
    """The worker dies once the last stream has begun. The client checks that every answer is whole."""
    worker = await served.await_standby()
    requests, _ = sample_requests(_workload(KILL, served.options), served.settings.token_ids, KILL)
    begun: list[float] = []

    def on_output() -> None:
        begun.append(time.perf_counter())
        if len(begun) == len(requests):
            served.kill_worker(worker)

    async with Client(served.target, served.settings) as client:
        timings = await asyncio.gather(
            *(client.stream(one, client.encode(one), on_output) for one in requests)
        )
    await served.require_kills(1)
    require((await served.server.status()).requests_resumed, "the streams had ended before the worker did")
    return pauses([timing.chunk_times for timing in timings], begun[-1])


def pauses(streams: Sequence[Sequence[float]], killed_at: float) -> Figures:
    """A stream's pause is its longest silence after the kill, since tokens on their way still arrive."""
    longest = [
        max(gaps)
        for times in streams
        if (gaps := [later - earlier for earlier, later in pairwise(times) if later > killed_at])
    ]
    return {
        "streams": len(longest),
        "pause_s": round(max(longest), 3),
        "median_pause_s": round(statistics.median(longest), 3),
    }
