"""Samples the servers while a run lasts, and tells each fault and violation as it comes."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import psutil
from tqdm import tqdm

from ninelives.chaos.live.fleet import TOKENS, Fleet
from ninelives.chaos.live.record import Record, Sample
from ninelives.chaos.live.server import Server, ServerLost
from ninelives.observe.status import Status

MIN_SAMPLE_INTERVAL_S = 0.25
MAX_SAMPLES = 600  # over the stated duration


async def monitor(fleet: Fleet, record: Record) -> None:
    """Until it is cancelled. Raises ServerLost."""
    duration_s, told = record.options.duration_s, set[str]()
    with tqdm(total=duration_s, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=None) as bar:
        try:
            while True:
                record.samples.append(await _sample(fleet, record))
                _show_progress(bar, record, told)
                await asyncio.sleep(max(MIN_SAMPLE_INTERVAL_S, duration_s / MAX_SAMPLES))
        finally:
            _show_progress(bar, record, told)  # the last fault may have ended since the last sample


def _show_progress(bar: "tqdm[NoReturn]", record: Record, told: set[str]) -> None:
    calls, violations = record.traffic["calls finished"], record.violations.total()
    bar.set_postfix_str(f"{len(record.faults)} faults, {calls} calls, {violations} violations", False)
    bar.update(min(record.now_s(), record.options.duration_s) - bar.n)
    for line in _progress_lines(record):
        if line not in told:
            told.add(line)
            bar.write(line)
    sys.stdout.flush()


def _progress_lines(record: Record) -> Iterator[str]:
    for fault in record.faults:
        if fault.ended_s is not None:
            yield f"{fault.began_s:6.1f} s  {fault.name}, over in {fault.ended_s - fault.began_s:.1f} s"
    for violation, examples in record.examples.items():
        yield from (f"FAIL  {violation} {example}" for example in examples)


async def _sample(fleet: Fleet, record: Record) -> Sample:
    is_healthy, sizes = not fleet.options.servers or await _is_healthy(fleet.front), list[int]()
    for host in fleet.in_service:
        with host.visit() as server:
            is_healthy &= await _is_healthy(server)
            sizes += _worker_sizes(server, await server.status())
    tokens = (await fleet.counters())[TOKENS]
    try:
        host_bytes = fleet.front.host.memory_info().rss
    except psutil.NoSuchProcess:
        raise ServerLost("The server exited.") from None
    return Sample(record.now_s(), tokens, host_bytes, max(sizes, default=None), is_healthy)


async def _is_healthy(server: Server) -> bool:
    return (await server.get("/health"))[0] == 200


def _worker_sizes(server: Server, status: Status) -> Iterator[int]:
    serving = {replica.replica for replica in status.replicas if replica.state == "serving"}
    for worker in status.workers:
        with suppress(psutil.NoSuchProcess):
            if worker.replica in serving and (process := server.child(worker.pid)):
                yield process.memory_info().rss
