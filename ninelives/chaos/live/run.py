"""One live run from start to end: the server, the calm pass, the faults, and the wait for rest."""

import asyncio
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil
from tqdm import tqdm

from ninelives.chaos.live.catalogue import MAX_MODEL_LEN, make_catalogue
from ninelives.chaos.live.faults import Injector
from ninelives.chaos.live.record import Options, Record, Sample
from ninelives.chaos.live.server import Server, ServerLost, start_server
from ninelives.chaos.live.traffic import Traffic
from ninelives.chaos.live.verdict import is_at_rest

MIN_SAMPLE_GAP_S = 0.25
MAX_SAMPLES = 600  # over the stated duration
REST_TIMEOUT_S = 30.0
STEP_TOKENS = 128  # short steps let the watchdog's deadline be short too
KEEP_ALIVE_S = 1.0


async def run_live(options: Options, server_command: Sequence[str]) -> Record:
    """`server_command` is a module that serves with the harness's worker. Raises ServerLost before faults."""
    flags = {
        "--max-model-len": MAX_MODEL_LEN,
        "--num-gpu-blocks-override": options.pages,
        "--max-num-batched-tokens": STEP_TOKENS,
        "--tensor-parallel-size": options.ranks,
        "--data-parallel-size": options.replicas,
        "--step-timeout": options.step_timeout_s,
        "--sse-keep-alive-interval": KEEP_ALIVE_S,
    }
    record = Record(options)
    print(f"Starting a server for {options.model}.", flush=True)
    async with start_server(
        [*server_command, options.model, *(f"{k}={v}" for k, v in flags.items())]
    ) as server:
        print(f"Recording the answers to {options.calls} calls, with no faults.", flush=True)
        traffic = Traffic(server.session, make_catalogue(options.seed, options.calls), record)
        record.origin = time.monotonic()
        record.calm_tokens_per_s = await traffic.record_calm() / record.now_s()
        record.open_files.append(server.host.num_fds())
        print(f"Injecting faults for {options.duration_s:g} s.", flush=True)
        record.origin = time.monotonic()
        try:
            await _disturb(server, traffic, record)
        except* ServerLost as errors:
            record.accuse("broken", str(errors.exceptions[0]))
        record.elapsed_s = record.now_s()
    return record


async def _disturb(server: Server, traffic: Traffic, record: Record) -> None:
    injector = Injector(server, traffic, record)
    preempted = await server.counter("vllm:num_preemptions_total")
    async with asyncio.TaskGroup() as group:
        watching = group.create_task(_watch(server, record))
        calling = group.create_task(traffic.run())
        await injector.run()
        traffic.is_over = True
        await calling
        watching.cancel()
    with suppress(ServerLost):  # the verdict says what was left
        await server.wait_for("come to rest", is_at_rest, REST_TIMEOUT_S)
    await injector.check_quiet()
    record.traffic["preemptions"] = await server.counter("vllm:num_preemptions_total") - preempted
    record.final = await server.status()
    record.open_files.append(server.host.num_fds())


async def _watch(server: Server, record: Record) -> None:
    duration_s, shown = record.options.duration_s, 0
    with tqdm(total=duration_s, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=None) as bar:
        while True:
            record.samples.append(await _sample(server, record))
            calls, offences = record.traffic["calls finished"], record.offences.total()
            bar.set_postfix_str(
                f"{record.worker_faults} worker faults, {calls} calls, {offences} offences", False
            )
            bar.update(min(record.now_s(), duration_s) - bar.n)
            for fault in record.faults[shown:]:
                if fault.ended_s is not None:
                    took_s = fault.ended_s - fault.began_s
                    bar.write(f"{fault.began_s:6.1f} s  {fault.name}, over in {took_s:.1f} s")
                    shown += 1
            sys.stdout.flush()
            await asyncio.sleep(max(MIN_SAMPLE_GAP_S, duration_s / MAX_SAMPLES))


async def _sample(server: Server, record: Record) -> Sample:
    health, _ = await server.get("/health")
    status = await server.status()
    tokens = await server.counter("vllm:generation_tokens_total")
    worker_bytes = None
    with suppress(psutil.NoSuchProcess):
        if status.state == "serving" and status.workers and (worker := server.child(status.workers[0].pid)):
            worker_bytes = worker.memory_info().rss or None
    try:
        return Sample(record.now_s(), tokens, server.host.memory_info().rss, worker_bytes, health == 200)
    except psutil.NoSuchProcess:
        raise ServerLost("The server exited.") from None
