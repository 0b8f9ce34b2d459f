"""A run of whole servers behind a router: each in turn is killed, frozen or drained, and brought back."""

import asyncio
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import cycle
from random import Random
from urllib.parse import urlsplit

from ninelives.chaos.live.catalogue import MAX_MODEL_LEN
from ninelives.chaos.live.record import Options, Record, Violation
from ninelives.chaos.live.server import POLL_S, Server, ServerLost, start_server
from ninelives.chaos.live.traffic import Traffic
from ninelives.chaos.live.verdict import Check, is_idle

ROUTER_COMMAND = ("ninelives.cli.chaos_router",)
FAULTS = {"killed": signal.SIGKILL, "drained": signal.SIGTERM, "frozen": signal.SIGSTOP}
KEEP_ALIVE_S = 1.0
WAIT_TIMEOUT_S = 120.0  # for calls to reach a server, to leave it, or to end
MOVED = "ninelives:router_calls_moved_total"
OPEN = "ninelives:router_calls_open"


class Slot:
    """A port, and the server that has it now."""

    server: Server

    def __init__(self, words: Sequence[str]) -> None:
        self.port = 0
        self._words = words
        self._life = AsyncExitStack()

    async def start(self) -> None:
        await self.stop()
        self.server = await self._life.enter_async_context(start_server(self._words, port=self.port))
        self.port = urlsplit(self.server.url).port or 0

    async def stop(self) -> None:
        await self._life.aclose()


async def run_routed(options: Options, server_command: Sequence[str]) -> list[Check]:
    """Raises ServerLost if a server or the router does not start, or fails a call before any fault."""
    keep_alive = f"--sse-keep-alive-interval={KEEP_ALIVE_S}"
    words = [
        *(*server_command, options.model, "--kernels=cpu", f"--max-model-len={MAX_MODEL_LEN}", keep_alive),
        *(
            "--no-warm-spare",
            f"--num-gpu-blocks-override={options.pages}",
            f"--num-state-slots={options.slots}",
        ),
        f"--tensor-parallel-size={options.ranks}",
        f"--data-parallel-size={options.replicas}",
        *([f"--speculative-config={options.speculative_config}"] if options.speculative_config else []),
        *options.serve_args,
    ]
    record, slots = Record(options), [Slot(words) for _ in range(options.servers)]
    async with AsyncExitStack() as stack:
        print(f"Starting {len(slots)} servers for {options.model}, and a router.", flush=True)
        for slot in slots:
            stack.push_async_callback(slot.stop)
            await slot.start()
        words = [*ROUTER_COMMAND, *(slot.server.url for slot in slots), keep_alive]
        words.append(f"--server-timeout={options.step_timeout_s}")
        router = await stack.enter_async_context(start_server(words))
        print(f"Recording the answers to {options.calls} calls, with no faults.", flush=True)
        traffic = Traffic(router.session, record)
        await traffic.record_baseline()
        print(f"Injecting faults for {options.duration_s:g} s.", flush=True)
        run = RoutedRun(router, slots, traffic, record)
        try:
            await run.inject_faults()
        except* ServerLost as errors:
            record.add_violation("broken", str(errors.exceptions[0]))
        return run.checks()


class RoutedRun:
    def __init__(self, router: Server, slots: Sequence[Slot], traffic: Traffic, record: Record) -> None:
        self._router = router
        self._slots = slots
        self._traffic = traffic
        self._record = record
        self._random = Random(record.options.seed)
        self._faults = Counter[str]()
        self._moved = Counter[str]()  # calls, by the fault

    async def inject_faults(self) -> None:
        """Each kind comes at least once. A fault's calls end before the next, since none may meet two."""
        record, began_s = self._record, self._record.now_s()
        for name in cycle(FAULTS):
            if record.now_s() - began_s > record.options.duration_s and name in self._faults:
                break
            before, self._traffic.is_over = await self._router.counter(MOVED), False
            async with asyncio.TaskGroup() as group:
                group.create_task(self._traffic.run())
                await asyncio.sleep(self._random.uniform(0, 2 * record.options.fault_interval_s))
                await self._inject(name, await self._freeze_a_busy_server())
                self._traffic.is_over = True
            self._faults[name] += 1
            self._moved[name] += await self._router.counter(MOVED) - before
        for slot in self._slots:
            await slot.server.wait_for("become idle", is_idle, WAIT_TIMEOUT_S)
        await self._until("The router still has calls open", lambda: self._has_no_calls(OPEN))

    async def _freeze_a_busy_server(self) -> Slot:
        """So the fault is sure to meet calls that have begun."""
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_TIMEOUT_S):
                while True:
                    slot = self._random.choice(self._slots)
                    if (await slot.server.status()).requests["running"]:
                        slot.server.host.send_signal(signal.SIGSTOP)
                        if not await self._has_no_calls(_open_on(slot)):
                            return slot
                        slot.server.host.send_signal(signal.SIGCONT)
                    await asyncio.sleep(POLL_S / 10)
        raise ServerLost(f"No server has run a call for {WAIT_TIMEOUT_S:g} s.")

    async def _inject(self, name: str, slot: Slot) -> None:
        host = slot.server.host
        host.send_signal(FAULTS[name])
        if name == "drained":
            host.send_signal(signal.SIGCONT)
        await self._until(
            f"Calls stay on a server that was {name}", lambda: self._has_no_calls(_open_on(slot))
        )
        if name == "frozen":
            host.send_signal(signal.SIGCONT)
            return
        status = await slot.server.exit_status(WAIT_TIMEOUT_S)
        if name == "drained" and status:
            raise ServerLost(f"A drained server exited with status {status}.")
        await slot.start()

    async def _has_no_calls(self, series: str) -> bool:
        return not await self._router.counter(series)

    async def _until(self, complaint: str, condition: Callable[[], Awaitable[bool]]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_TIMEOUT_S + self._record.options.step_timeout_s):
                while not await condition():  # noqa: ASYNC110 (another process has the state)
                    await asyncio.sleep(POLL_S)
                return
        raise ServerLost(f"{complaint} after {WAIT_TIMEOUT_S:g} s.")

    def checks(self) -> list[Check]:
        record, traffic = self._record, self._record.traffic

        def none_of(violation: Violation, promise: str, count: int, among: str) -> Check:
            found, examples = record.violations[violation], record.examples.get(violation, ())
            return Check(
                promise, count > 0 and not found, f"{found:,} {violation}, {count:,} {among}", examples
            )

        moves = ", ".join(f"{self._moved[name]:,} from {self._faults[name]} {name}" for name in FAULTS)
        return [
            none_of("lost", "No call is lost", traffic["calls finished"], "finished"),
            none_of("changed", "No token changes", traffic["tokens compared"], "tokens compared"),
            none_of("malformed", "Structured answers are valid", record.formats.total(), "tested"),
            none_of("mishandled", "Bad requests are refused", traffic["bad requests"], "sent"),
            none_of("broken", "Servers come back, and end idle", self._faults.total(), "faults"),
            Check("Calls move to another server", self._moved.total() > 0, moves),
        ]


def _open_on(slot: Slot) -> str:
    return f'{OPEN}{{server="127.0.0.1:{slot.port}"}}'
