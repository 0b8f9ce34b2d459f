"""Runs the rounds. Servers take turns at each workload, so that a machine's drift falls on all alike."""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from tqdm import tqdm

from ninelives.bench.client import Client, ServerFault, Trace
from ninelives.bench.results import Results, Server, Tally, compare
from ninelives.bench.target import Settings, Target
from ninelives.bench.workloads import WARM_UP, Ask, Workload, draw_asks
from ninelives.errors import StartupError

PROGRESS = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} runs [{elapsed}<{remaining}]"


class Benchmark:
    def __init__(self, targets: Sequence[Target], workloads: Sequence[Workload], settings: Settings) -> None:
        self._targets = list(targets)
        self._workloads = list(workloads)
        self._settings = settings
        self._began = datetime.now(UTC).isoformat(timespec="seconds")
        self._tallies = {(w, t.label): Tally(w, t.label) for w in workloads for t in targets}

    async def warm_up(self) -> None:
        """Learn each server's model, and see that it can be timed at all. Raises StartupError."""
        for index, target in enumerate(self._targets):
            try:
                if not target.model:
                    async with Client(target, self._settings) as client:
                        target = self._targets[index] = replace(target, model=await client.first_model())
                await self._measure(target, Tally(WARM_UP, target.label), lambda: None)
            except ServerFault as fault:
                raise StartupError(f"{target.label} {fault}") from None

    async def run(self) -> None:
        """A server that fails a workload is left out of that workload's later rounds."""
        rounds, targets = self._settings.rounds, self._targets
        turns = [
            (number, workload, targets[(place + number) % len(targets)])  # each goes first in its turn
            for number in range(rounds)
            for workload in self._workloads
            for place in range(len(targets))
        ]
        with tqdm(turns, bar_format=PROGRESS, smoothing=0, leave=False, disable=None) as bar:
            for number, workload, target in bar:
                tally = self._tallies[workload, target.label]
                if not tally.failure:
                    title = f"Round {number + 1} of {rounds}, {workload.name}, {target.label}"
                    bar.write(f"{title}: {await self._take_turn(target, tally, title)}", file=sys.stderr)

    def results(self) -> Results:
        """Of the runs that have finished so far."""
        return Results(
            began=self._began,
            settings=self._settings,
            servers=[Server(target.label, target.url, target.model) for target in self._targets],
            workloads=self._workloads,
            scores=compare(self._tallies.values()),
        )

    async def _take_turn(self, target: Target, tally: Tally, title: str) -> str:
        try:
            with tqdm(
                desc=title, total=tally.workload.requests, unit="request", leave=False, disable=None
            ) as bar:
                await self._measure(target, tally, bar.update)
        except ServerFault as fault:
            tally.failure = f"The server {fault}"
            return tally.failure
        return f"{tally.runs[-1].tokens_per_s:,.1f} tokens/s"

    async def _measure(self, target: Target, tally: Tally, tick: Callable[[], object]) -> None:
        """Every server gets the same prompts in a round, and no round repeats another's."""
        workload, settings = tally.workload, self._settings
        seed = f"{settings.seed} {workload.name} {len(tally.runs)}"
        async with Client(target, settings) as client:
            load = Load(client, *draw_asks(workload, settings.token_ids, seed), workload.concurrency, tick)
            began, began_cpu = time.perf_counter(), time.thread_time()
            await load.send()
            seconds, cpu_s = time.perf_counter() - began, time.thread_time() - began_cpu
        tally.add(load.traces, load.intruder_trace, seconds, cpu_s)


class Load:
    """The requests of one run, encoded before its clock starts. Each that ends makes way for the next."""

    def __init__(
        self,
        client: Client,
        asks: Sequence[Ask],
        intruder: Ask | None,
        concurrency: int,
        tick: Callable[[], object],
    ) -> None:
        self.traces: list[Trace] = []
        self.intruder_trace: Trace | None = None
        self._client = client
        self._unsent = iter([(ask, client.encode(ask)) for ask in asks])
        self._intruder = intruder and (intruder, client.encode(intruder))
        self._concurrency = concurrency
        self._tick = tick
        self._begun = asyncio.Semaphore(0)

    async def send(self) -> None:
        """Raises the first ServerFault, and hangs up on the other requests."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._concurrency):
                    tasks.create_task(self._follow())
                if self._intruder:
                    tasks.create_task(self._intrude(*self._intruder))
        except* ServerFault as faults:
            raise faults.exceptions[0] from None

    async def _follow(self) -> None:
        for ask, body in self._unsent:
            self.traces.append(await self._client.stream(ask, body, self._begun.release))
            self._tick()

    async def _intrude(self, ask: Ask, body: bytes) -> None:
        for _ in range(self._concurrency):
            await self._begun.acquire()
        self.intruder_trace = await self._client.stream(ask, body)
