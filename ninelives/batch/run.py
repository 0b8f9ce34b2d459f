"""One run of a batch: it keeps the engine full with the lines that are left, and appends their answers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, closing

from tqdm import tqdm

from ninelives import Engine, EngineBusy
from ninelives.actors.window import as_finished, window_for
from ninelives.batch.answers import Answered, Answerer
from ninelives.batch.input import Entry, InputFile
from ninelives.batch.job import Job
from ninelives.batch.output import OutputFile
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from ninelives.observe.log import log
from ninelives.text.clock import read_local_time_s

OPEN_SHARE = 1 / 32  # of the memory budget, for the text of the open lines; as objects they weigh far more
REPORT_INTERVAL_S = 10.0


async def run_batch(
    engine: Engine, requests: InputFile, output: OutputFile, flags: EngineSettings, server: ServerSettings
) -> None:
    """Return once every line has its answer or its own error. Raises a NinelivesError otherwise."""
    job = output.begin(Job.of(requests.digest, engine, flags, server, read_local_time_s()))
    lines = _OpenLines(requests, Answerer(engine, server, job, flags.seed), engine.memory_budget.limit_bytes)
    answers, reason = as_finished(lines.take(), lines.answer, window_for(engine.max_running)), ""
    with closing(_Progress(output, requests.count)) as progress:
        async with aclosing(answers):
            async for line, error in answers:
                if line:
                    output.append(line)
                    progress.note(is_error=error is not None)
                elif error:
                    reason = error.message
        output.finish()
    if left := requests.count - output.count:
        raise EngineBusy(f"The engine kept turning away {left} of the requests: {reason}")
    progress.log("batch finished")


class _OpenLines:
    """Reads lines as they are wanted, and bounds the bytes of those that are open."""

    def __init__(self, requests: InputFile, answerer: Answerer, budget_bytes: int) -> None:
        self._requests, self._answerer = requests, answerer
        self._most_bytes = OPEN_SHARE * budget_bytes
        self._open_bytes = 0
        self._freed = asyncio.Event()

    async def take(self) -> AsyncIterator[Entry]:
        for entry in self._requests.pending():
            while self._open_bytes and self._open_bytes + entry.size > self._most_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._open_bytes += entry.size
            yield entry

    async def answer(self, _: int, entry: Entry) -> Answered:
        try:
            return await self._answerer.answer(entry, self._requests.read(entry))
        finally:
            self._open_bytes -= entry.size
            self._freed.set()


class _Progress:
    """A bar on a terminal, and elsewhere a line in the log now and then."""

    def __init__(self, output: OutputFile, total: int) -> None:
        self._output, self._total = output, total
        self._errors = 0
        self._began = self._reported = time.monotonic()
        log.info("batch started", lines=total, done_earlier=output.count)
        self._bar = tqdm(desc="Running batch", total=total, initial=output.count, unit="req", disable=None)

    def note(self, *, is_error: bool) -> None:
        if is_error:
            self._errors += 1
            self._bar.set_postfix(errors=self._errors, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._reported > REPORT_INTERVAL_S:
            self.log("batch running")

    def log(self, event: str) -> None:
        """The errors and the seconds are those of this run."""
        self._reported = time.monotonic()
        seconds = round(self._reported - self._began, 3)
        log.info(event, lines=self._total, done=self._output.count, errors=self._errors, seconds=seconds)

    def close(self) -> None:
        self._bar.close()
