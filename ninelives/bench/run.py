"""Runs the rounds. Servers take turns at each workload, so that a machine's drift falls on all alike."""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from tqdm import tqdm

from ninelives.bench.client import Client, RequestTiming, ServerError
from ninelives.bench.results import Results, ScoreBuilder, Server, compare
from ninelives.bench.target import Settings, Target
from ninelives.bench.workloads import WARM_UP, SampleRequest, Workload, sample_requests
from ninelives.errors import StartupError

PROGRESS = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} runs [{elapsed}<{remaining}]"


class Benchmark:
    def __init__(self, targets: Sequence[Target], workloads: Sequence[Workload], settings: Settings) -> None:
        self._targets = list(targets)
        self._workloads = list(workloads)
        self._settings = settings
        self._began = datetime.now(UTC).isoformat(timespec="seconds")
        self._builders = {(w, t.label): ScoreBuilder(w, t.label) for w in workloads for t in targets}

    async def warm_up(self) -> None:
        """Learn each server's model, and see that it can be timed at all. Raises StartupError."""
        for index, target in enumerate(self._targets):
            try:
                if not target.model:
                    async with Client(target, self._settings) as client:
                        target = self._targets[index] = replace(target, model=await client.first_model())
                await self._measure(target, ScoreBuilder(WARM_UP, target.label), lambda: None)
            except ServerError as error:
                raise StartupError(f"{target.label} {error}") from None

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
                builder = self._builders[workload, target.label]
                if not builder.failure:
                    title = f"Round {number + 1} of {rounds}, {workload.name}, {target.label}"
                    bar.write(f"{title}: {await self._run_workload(target, builder, title)}", file=sys.stderr)

    def results(self) -> Results:
        """Of the runs that have finished so far."""
        return Results(
            began=self._began,
            settings=self._settings,
            servers=[Server(target.label, target.url, target.model) for target in self._targets],
            workloads=self._workloads,
            scores=compare(self._builders.values()),
        )

    async def _run_workload(self, target: Target, builder: ScoreBuilder, title: str) -> str:
        try:
            with tqdm(
                desc=title, total=builder.workload.requests, unit="request", leave=False, disable=None
            ) as bar:
                await self._measure(target, builder, bar.update)
        except ServerError as error:
            builder.failure = f"The server {error}"
            return builder.failure
        return f"{builder.runs[-1].tokens_per_s:,.1f} tokens/s"

    async def _measure(
        self, target: Target, builder: ScoreBuilder, on_request_end: Callable[[], object]
    ) -> None:
        """Every server gets the same prompts in a round, and no round repeats another's."""
        workload, settings = builder.workload, self._settings
        seed = f"{settings.seed} {workload.name} {len(builder.runs)}"
        async with Client(target, settings) as client:
            load = LoadGenerator(
                client,
                *sample_requests(workload, settings.token_ids, seed),
                workload.concurrency,
                on_request_end,
            )
            began, began_cpu = time.perf_counter(), time.thread_time()
            await load.send()
            seconds, cpu_s = time.perf_counter() - began, time.thread_time() - began_cpu
        builder.add(load.timings, load.intruder_timing, seconds, cpu_s)


class LoadGenerator:
    """The requests of one run, encoded before its clock starts. Each that ends makes way for the next."""

    def __init__(
        self,
        client: Client,
        requests: Sequence[SampleRequest],
        intruder: SampleRequest | None,
        concurrency: int,
        on_request_end: Callable[[], object],
    ) -> None:
        self.timings: list[RequestTiming] = []
        self.intruder_timing: RequestTiming | None = None
        self._client = client
        self._unsent = iter([(request, client.encode(request)) for request in requests])
        self._intruder = intruder and (intruder, client.encode(intruder))
        self._concurrency = concurrency
        self._tick = on_request_end
        self._first_tokens = asyncio.Semaphore(0)

    async def send(self) -> None:
        """Raises the first ServerError, and hangs up on the other requests."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._concurrency):
                    tasks.create_task(self._send_in_turn())
                if self._intruder:
                    tasks.create_task(self._send_intruder(*self._intruder))
        except* ServerError as errors:
            raise errors.exceptions[0] from None

    async def _send_in_turn(self) -> None:
        for request, body in self._unsent:
            self.timings.append(await self._client.stream(request, body, self._first_tokens.release))
            self._tick()

    async def _send_intruder(self, request: SampleRequest, body: bytes) -> None:
        for _ in range(self._concurrency):
            await self._first_tokens.acquire()
        self.intruder_timing = await self._client.stream(request, body)
