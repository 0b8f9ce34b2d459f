"""A run of hostile clients: each case alone and then all at once, beside a bystander with another key."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

from ninelives.chaos.live.catalogue import COMPLETIONS, FAULT_CALL, Call
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.fleet import is_recovered, key_flags, make_keys, server_words
from ninelives.chaos.live.hostile_clients import Case, HostileClient, Send, costly_cases, raw_call, run_for
from ninelives.chaos.live.marks import Mark
from ninelives.chaos.live.record import MAX_EXAMPLES, MIB, Options
from ninelives.chaos.live.server import Server, ServerLost, start_server
from ninelives.chaos.live.verdict import Check, is_idle
from ninelives.lifecycle.tenants import MAX_STRIKES
from ninelives.observe.status import Status

MAX_FILES = 2048  # of the server
MAX_GROWTH = 1.2  # of the budget
MAX_HEALTH_S = 1.0
MIN_SPEED = 0.5  # of the bystander's own, alone
PROBE_INTERVAL_S = 0.1
SAMPLE_INTERVAL_S = 0.02
SETTLE_TIMEOUT_S = 120.0

BYSTANDER = Call(
    "bystander", COMPLETIONS, FAULT_CALL.body | {"prompt": "Once upon a time", "max_tokens": 100}
)

Load = Callable[[HostileClient], Awaitable[object]]


@dataclass
class Seen:
    """What the bystander and the probes saw of one case."""

    tokens_per_s: float = 0.0
    peak_bytes: int = 0
    slowest_health_s: float = 0.0
    problems: list[str] = field(default_factory=list)


async def run_hostile(options: Options, server_command: Sequence[str]) -> list[Check]:
    """Raises ServerLost if the server does not start, or fails the bystander alone."""
    keys = make_keys("bystander", "hostile", "poisoner")
    budget = f"--host-memory-budget={options.budget_mib * MIB}"
    words = server_words(options, server_command, budget, *key_flags(keys))
    cases = costly_cases(keys["hostile"], options.budget_mib)
    idle = Case("idle sockets", [Send(b"", MAX_FILES + 100, reads=False)])
    cases.append(idle)
    print(f"Starting a server for {options.model}.", flush=True)
    async with start_server(
        words, keys["bystander"], MAX_FILES, log_path=options.log_path("server")
    ) as server:
        loads: dict[str, Load] = {case.name: partial(_run_cases, [case]) for case in cases}
        loads["all at once"] = partial(_run_cases, cases)
        faults: dict[str, Load] = {
            "idle sockets and two kills": partial(_kill_twice, server, idle),
            "poison": partial(_send_poison, keys["poisoner"]),
        }
        run = _Run(server, options, options.duration_s / (len(loads) + 1))
        await run.record_baseline()
        checks = []
        for name, load in (loads | faults).items():
            if options.case in name:
                checks.append(await run.check(name, load, is_fault=name in faults))
                print(f"{'ok  ' if checks[-1].holds else 'FAIL'}  {name}", flush=True)
        return checks or [Check("Some case is run", False, f"no name holds {options.case!r}")]


class _Run:
    def __init__(self, server: Server, options: Options, case_s: float) -> None:
        self._server = server
        self._case_s = case_s
        self._most_bytes = MAX_GROWTH * options.budget_mib * MIB
        self._right = Reply()
        self._alone = Seen()

    async def record_baseline(self) -> None:
        self._right = await send(self._server.session, BYSTANDER, stream=False)
        if self._right.failure:
            raise ServerLost(f"With no hostile client, the bystander failed: {self._right.failure}")
        self._alone = await self._watch(asyncio.sleep(self._case_s))

    async def check(self, name: str, load: Load, *, is_fault: bool) -> Check:
        """A load runs for the case's time. A fault runs to its end, and a recovery may slow the bystander."""
        client = HostileClient(urlsplit(self._server.url).port or 0)
        try:
            seen = await self._watch(load(client) if is_fault else run_for(self._case_s, load(client)))
            await self._server.wait_for("become idle", is_idle, SETTLE_TIMEOUT_S)
        except ServerLost as error:
            return Check(name, False, str(error).rstrip("."))
        growth, speed = seen.peak_bytes - self._alone.peak_bytes, seen.tokens_per_s / self._alone.tokens_per_s
        holds = growth < self._most_bytes and seen.slowest_health_s <= MAX_HEALTH_S and not seen.problems
        endings = ", ".join(f"{count:,} {ending}" for ending, count in sorted(client.endings.items()))
        evidence = (
            f"host {growth / MIB:+.0f} MiB, slowest /health {seen.slowest_health_s:.2f} s, bystander at "
            f"{speed:.0%} of its speed; the hostile calls got {endings or 'no reply'}"
        )
        return Check(name, holds and (is_fault or speed >= MIN_SPEED), evidence, seen.problems[:MAX_EXAMPLES])

    async def _watch(self, load: Awaitable[object]) -> Seen:
        seen, loading = Seen(), asyncio.ensure_future(load)
        try:
            await asyncio.gather(
                loading, *(one(seen, loading) for one in (self._stand_by, self._probe, self._sample))
            )
        finally:
            loading.cancel()
        return seen

    async def _stand_by(self, seen: Seen, loading: asyncio.Future[object]) -> None:
        """Its speed is that under the load, but its last call still runs to its end."""
        began, ended, finished, current = time.monotonic(), [], 0, Reply()

        def note_frame(reply: Reply) -> None:
            nonlocal current
            current = reply

        loading.add_done_callback(lambda _: ended.append((finished + current.token_count, time.monotonic())))
        while not ended:
            reply = await send(self._server.session, BYSTANDER, stream=True, on_frame=note_frame)
            finished, current = finished + reply.token_count, Reply()
            if problem := reply.failure or difference(reply, self._right):
                seen.problems.append(f"the bystander: {problem}")
                await asyncio.sleep(PROBE_INTERVAL_S)
        seen.tokens_per_s = ended[0][0] / (ended[0][1] - began)

    async def _probe(self, seen: Seen, loading: asyncio.Future[object]) -> None:
        while not loading.done():
            began = time.monotonic()
            if (status := (await self._server.get("/health"))[0]) != 200:
                seen.problems.append(f"/health got {status}")
            seen.slowest_health_s = max(seen.slowest_health_s, time.monotonic() - began)
            await asyncio.sleep(PROBE_INTERVAL_S)

    async def _sample(self, seen: Seen, loading: asyncio.Future[object]) -> None:
        while not loading.done():
            seen.peak_bytes = max(seen.peak_bytes, self._server.host.memory_info().rss)
            await asyncio.sleep(SAMPLE_INTERVAL_S)


async def _run_cases(cases: Sequence[Case], client: HostileClient) -> None:
    async with asyncio.TaskGroup() as group:
        for case in cases:
            group.create_task(client.run(case))


async def _kill_twice(server: Server, idle: Case, client: HostileClient) -> None:
    """The second successor cannot be the spare that was there before the sockets."""
    holding = asyncio.create_task(client.run(idle))
    try:
        await server.wait_for("drop an idle socket", lambda _: client.endings, SETTLE_TIMEOUT_S)
        for _ in range(2):
            before = await server.status()
            server.signal(before.workers[0].pid, signal.SIGKILL)
            await server.wait_for("replace its worker", partial(_is_replaced, before), SETTLE_TIMEOUT_S)
    finally:
        holding.cancel()
        await asyncio.wait([holding])


def _is_replaced(before: Status, now: Status) -> bool:
    return now.worker_restarts > before.worker_restarts and is_recovered(now)


async def _send_poison(key: str, client: HostileClient) -> None:
    for number in range(MAX_STRIKES + 1):
        body = FAULT_CALL.body | Mark("segfault").fields() | {"cache_salt": str(number)}
        await client.exchange(raw_call(COMPLETIONS, key, body, "Connection: close"))
    if client.endings != {"422": MAX_STRIKES, "429": 1}:
        raise ServerLost(f"The poison got {dict(client.endings)}, and not a 429 at the crash limit.")
