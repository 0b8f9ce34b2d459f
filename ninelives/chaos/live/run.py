"""One live run: start a server, record the baseline, inject faults, and wait until it is idle."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ninelives.chaos.live.catalogue import MAX_MODEL_LEN
from ninelives.chaos.live.faults import Injector
from ninelives.chaos.live.monitor import monitor
from ninelives.chaos.live.record import Options, Record
from ninelives.chaos.live.server import Server, ServerLost, start_server
from ninelives.chaos.live.traffic import Traffic
from ninelives.chaos.live.verdict import is_idle

IDLE_TIMEOUT_S = 30.0
STEP_TOKENS = 128  # short steps let the watchdog's deadline be short too
KEEP_ALIVE_S = 1.0
_COUNTERS = {
    "preemptions": "vllm:num_preemptions_total",
    "prompt tokens found in the cache": "vllm:prompt_tokens_cached_total",
    "drafts verified": "vllm:spec_decode_num_draft_tokens_total",
    "drafts accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "spans encoded": "ninelives:spans_encoded_total",
    "spoilt prefixes found": 'ninelives:faults_total{cause="cache spoilt"',
    "worker restarts": "ninelives:worker_restarts_total",
    "requests resumed": "ninelives:requests_resumed_total",
    "requests quarantined": "ninelives:requests_quarantined_total",
}


async def run_live(options: Options, server_command: Sequence[str]) -> Record:
    """`server_command` is a module that serves with the harness's worker. Raises ServerLost before faults."""
    flags = {
        "--kernels": "cpu",  # a GPU's tokens depend on the batch, so they cannot be compared
        "--max-model-len": MAX_MODEL_LEN,
        "--num-gpu-blocks-override": options.pages,
        "--num-state-slots": options.slots,
        "--speculative-config": options.speculative_config,
        "--scheduling-policy": "priority",
        "--max-num-batched-tokens": STEP_TOKENS,
        "--tensor-parallel-size": options.ranks,
        "--data-parallel-size": options.replicas,
        "--step-timeout": options.step_timeout_s,
        "--sse-keep-alive-interval": KEEP_ALIVE_S,
    }
    record = Record(options)
    print(f"Starting a server for {options.model}.", flush=True)
    words = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    async with start_server([*server_command, options.model, *words, *options.serve_args]) as server:
        print(f"Recording the answers to {options.calls} calls, with no faults.", flush=True)
        traffic = Traffic(server.session, record)
        record.origin = time.monotonic()
        record.baseline_tokens_per_s = await traffic.record_baseline() / record.now_s()
        record.open_files.append(server.host.num_fds())
        print(f"Injecting faults for {options.duration_s:g} s.", flush=True)
        record.origin = time.monotonic()
        try:
            await _inject_faults(server, traffic, record)
        except* ServerLost as errors:
            record.add_violation("broken", str(errors.exceptions[0]))
        record.elapsed_s = record.now_s()
    return record


async def _inject_faults(server: Server, traffic: Traffic, record: Record) -> None:
    injector = Injector(server, traffic, record)
    before = await _read_counters(server)
    async with asyncio.TaskGroup() as group:
        monitoring = group.create_task(monitor(server, record))
        calling = group.create_task(traffic.run())
        await injector.run()
        traffic.is_over = True
        await calling
        monitoring.cancel()
    with suppress(ServerLost):  # the verdict says what was left
        await server.wait_for("become idle", is_idle, IDLE_TIMEOUT_S)
    await injector.check_no_incidents()
    record.served = await _read_counters(server)
    record.served.subtract(before)
    record.final = await server.status()
    record.open_files.append(server.host.num_fds())


async def _read_counters(server: Server) -> Counter[str]:
    return Counter({name: await server.counter(metric) for name, metric in _COUNTERS.items()})
