"""One live run: start the servers, record the baseline, inject faults, and wait until they are idle."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from ninelives.chaos.live.catalogue import probes
from ninelives.chaos.live.fleet import TOKENS, Fleet, start_fleet
from ninelives.chaos.live.injector import Injector
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.monitor import monitor
from ninelives.chaos.live.record import Options, Record
from ninelives.chaos.live.server import ServerLost
from ninelives.chaos.live.server_faults import OPEN_CALLS
from ninelives.chaos.live.traffic import Traffic
from ninelives.chaos.live.verdict import is_idle

IDLE_TIMEOUT_S = 120.0  # a background response runs on after its client has left
VISIT_INTERVAL_S = 15.0


async def run_live(options: Options, server_command: Sequence[str]) -> Record:
    """Raises ServerLost if a server does not start, or fails a call before any fault."""
    record = Record(options)
    what = f"{options.servers} servers" if options.servers > 1 else "a server"
    print(f"Starting {what} for {options.model}{', and a router' if options.servers else ''}.", flush=True)
    async with start_fleet(options, server_command) as fleet:
        print("Recording the right answers, with no faults.", flush=True)
        judge = Judge(fleet.front, record)
        traffic, injector = Traffic(fleet, judge), Injector(fleet, judge)
        await _record_baseline(fleet, judge, traffic, injector)
        record.open_files.append(fleet.front.host.num_fds())
        print(f"Injecting faults for {options.duration_s:g} s.", flush=True)
        record.origin = time.monotonic()
        try:
            await _inject_faults(fleet, traffic, injector, record)
        except* ServerLost as errors:
            record.add_violation("broken", str(_first_cause(errors)))
        record.elapsed_s = record.now_s()
    return record


async def _record_baseline(fleet: Fleet, judge: Judge, traffic: Traffic, injector: Injector) -> None:
    began = time.monotonic()
    await traffic.record_first_turns()
    judge.record.baseline_tokens_per_s = (await fleet.counters())[TOKENS] / (time.monotonic() - began)
    if fleet.options.new_weights:
        await injector.admin.switch_weights()
        await traffic.record_first_turns()
        await traffic.record_follow_ups()
        await injector.admin.switch_weights()
    await traffic.record_follow_ups()
    answers = [repr(reply.answers) for reply in judge.baselines(probes(fleet.options.adapters))]
    if len(set(answers)) < len(answers):
        raise ServerLost("Two of the adapters or of the weights answer alike, so a mix-up would not show.")


async def _inject_faults(fleet: Fleet, traffic: Traffic, injector: Injector, record: Record) -> None:
    before = await fleet.counters()
    async with asyncio.TaskGroup() as watching:
        monitoring = watching.create_task(monitor(fleet, record))
        async with asyncio.TaskGroup() as calling:
            calling.create_task(traffic.run())
            calling.create_task(traffic.repeat(injector.admin.visit, VISIT_INTERVAL_S))
            await injector.run()
            traffic.is_over.set()
        monitoring.cancel()
    for host in fleet.hosts:
        with suppress(ServerLost):  # the verdict says what was left
            await host.server.wait_for("become idle", is_idle, IDLE_TIMEOUT_S)
    await injector.check_no_incidents()
    if left := await fleet.front.counter(OPEN_CALLS):
        record.add_violation("broken", f"the router ends with {left} calls open")
    record.served = await fleet.counters()
    record.served.subtract(before)
    record.finals = [await host.server.status() for host in fleet.hosts]
    record.open_files.append(fleet.front.host.num_fds())


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
