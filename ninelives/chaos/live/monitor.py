"""Samples the server while a run lasts, and tells each fault and violation as it comes."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil
from tqdm import tqdm

from ninelives.chaos.live.record import Record, Sample
from ninelives.chaos.live.server import Server, ServerLost
from ninelives.observe.status import Status

MIN_SAMPLE_INTERVAL_S = 0.25
MAX_SAMPLES = 600  # over the stated duration


async def monitor(server: Server, record: Record) -> None:
    """Until it is cancelled. Raises ServerLost."""
    duration_s, told = record.options.duration_s, set[str]()
    with tqdm(total=duration_s, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=None) as bar:
        while True:
            record.samples.append(await _sample(server, record))
            calls, violations = record.traffic["calls finished"], record.violations.total()
            bar.set_postfix_str(
                f"{record.worker_faults} worker faults, {calls} calls, {violations} violations", False
            )
            bar.update(min(record.now_s(), duration_s) - bar.n)
            for line in _progress_lines(record):
                if line not in told:
                    told.add(line)
                    bar.write(line)
            sys.stdout.flush()
            await asyncio.sleep(max(MIN_SAMPLE_INTERVAL_S, duration_s / MAX_SAMPLES))


def _progress_lines(record: Record) -> Iterator[str]:
    for fault in record.faults:
        if fault.ended_s is not None:
            yield f"{fault.began_s:6.1f} s  {fault.name}, over in {fault.ended_s - fault.began_s:.1f} s"
    for violation, examples in record.examples.items():
        yield from (f"FAIL  {violation} {example}" for example in examples)


async def _sample(server: Server, record: Record) -> Sample:
    health, _ = await server.get("/health")
    status = await server.status()
    tokens = await server.counter("vllm:generation_tokens_total")
    worker_bytes = _largest_worker_bytes(server, status)
    try:
        return Sample(record.now_s(), tokens, server.host.memory_info().rss, worker_bytes, health == 200)
    except psutil.NoSuchProcess:
        raise ServerLost("The server exited.") from None


def _largest_worker_bytes(server: Server, status: Status) -> int | None:
    largest = 0
    for worker in status.workers:
        with suppress(psutil.NoSuchProcess):
            if status.replicas[worker.replica].state == "serving" and (process := server.child(worker.pid)):
                largest = max(largest, process.memory_info().rss)
    return largest or None
