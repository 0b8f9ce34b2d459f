"""The host's CPU time for a step of 256 rows: every actor, the codec, the socket and the event loop.

Nobody reads the streams, so no reader is woken; streams.py has that cost. The engines run in turns, each with
its worker stopped meanwhile, since a machine's speed drifts.
"""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.host.figures import Figure
from benchmarks.host.model import FIRST_CLOCK_TOKEN, MAX_LENGTH
from benchmarks.host.worker import PACE_S, command, count_steps, read_steps
from ninelives.config.declarations import read_settings
from ninelives.config.settings import EngineSettings
from ninelives.engine import Engine, open_engine

RUNNING = 256
TURN_STEPS = 32
POLL_S = 0.05
TIMEOUT_S = 300.0
TARGET_MS = 1.5
MOST_GROWTH = 1.15  # what noise may account for


@dataclass(frozen=True)
class Case:
    name: str
    context: int = 400  # past 256, below which Python makes no new integers
    pages: int = 32_768
    waiting: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    blocked: int = 0  # the length of a prompt at the queue's head that has a seat, but lacks pages
    pace_s: float = PACE_S

    @property
    def has_target(self) -> bool:
        return not self.options and self.pace_s == PACE_S


CASES = (
    Case(f"{RUNNING} running"),
    Case("100,000 tokens of context each", context=100_000, pages=1_700_000),
    Case("a pool of 2,000,000 pages", pages=2_000_000),
    Case("4,000 waiting on max_num_seqs", waiting=4000),
    Case("4,000 waiting for pages", waiting=4000, pages=14_400, blocked=130_000),
    Case("with stop strings", options={"stop": ["\n\n", "</answer>"]}),
    Case("with a tool parser", options={"tools": [{"type": "function", "function": {"name": "f"}}]}),
    Case("with no sleep between steps", pace_s=0.0),  # a core that has slept runs the same code more slowly
)


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(TIMEOUT_S):
        while not condition():  # noqa: ASYNC110 (the worker's log has no event)
            await asyncio.sleep(POLL_S)


@dataclass
class EngineUnderTest:
    engine: Engine
    log: Path
    costs_ms: list[float] = field(default_factory=list)

    def signal_worker(self, number: signal.Signals) -> None:
        os.kill(self.engine.status().workers[0].pid, number)

    async def pause(self) -> None:
        self.signal_worker(signal.SIGSTOP)
        await asyncio.sleep(0.02)

    async def take_turn(self) -> None:
        before = count_steps(self.log)
        self.signal_worker(signal.SIGCONT)
        began = time.thread_time()
        await until(lambda: count_steps(self.log) >= before + TURN_STEPS)
        spent_s = time.thread_time() - began
        steps = read_steps(self.log)[before:]
        await self.pause()
        if {step.rows for step in steps} != {RUNNING}:
            raise SystemExit(f"The steps had {sorted({step.rows for step in steps})} rows, not {RUNNING}.")
        self.costs_ms.append(1000 * spent_s / len(steps))


@asynccontextmanager
async def open_case(model: str, case: Case, log: Path) -> AsyncIterator[EngineUnderTest]:
    flags = {
        "load_format": "dummy",
        "kernels": "cpu",
        "warm_spare": False,
        "step_timeout": TIMEOUT_S,  # or a worker that waits for its turn would be taken for hung
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "max_num_seqs": RUNNING + (64 if case.blocked else 0),
        "max_num_batched_tokens": MAX_LENGTH,
        "num_gpu_blocks_override": case.pages,
    }
    settings = read_settings(EngineSettings, flags)
    async with open_engine(model, settings, command(log, case.pace_s)) as engine, AsyncExitStack() as streams:

        async def submit(number: int, length: int) -> None:
            prompt = [FIRST_CLOCK_TOKEN + number] + [number % 16] * (length - 1)
            await streams.enter_async_context(engine.stream(prompt, ignore_eos=True, **case.options))

        for number in range(RUNNING):
            await submit(number, case.context + number % 16)  # so that they do not all fill a page at once
        await until(lambda: [step.rows for step in read_steps(log)[-3:]] == [RUNNING] * 3)
        tested = EngineUnderTest(engine, log)
        await tested.pause()
        for number in range(RUNNING, RUNNING + case.waiting):
            await submit(number, case.blocked if case.blocked and number == RUNNING else 64)
        yield tested


async def measure(model: str, folder: Path, turns: int, cases: tuple[Case, ...] = CASES) -> list[Figure]:
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(open_case(model, case, folder / f"actors-{index}"))
            for index, case in enumerate(cases)
        ]
        for _ in range(turns):
            for tested in engines:
                await tested.take_turn()
    figures = []
    for case, costs in zip(cases, (tested.costs_ms for tested in engines), strict=True):
        spread = f"{min(costs):.2f} to {max(costs):.2f} in {turns} turns"
        limit = TARGET_MS if case.has_target else None
        figures.append(Figure(f"A step, {case.name}", median(costs), "ms", limit, spread))
        if case is not cases[0] and case.has_target:
            growth = median(cost / plain for cost, plain in zip(costs, engines[0].costs_ms, strict=True))
            figures.append(Figure("  against the first", growth, "x", MOST_GROWTH))
    return figures
