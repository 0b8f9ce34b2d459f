"""A server whose worker says what a test tells it to, or runs a real model for only so many steps.

As `python -m tests.http.scripted` it is both the server and, with a first argument of `worker`, its worker.
The test and the worker meet in three files of the model's folder.
"""

import json
import sys
import time
from pathlib import Path

from ninelives.gpu.worker.loop import run
from ninelives.messages.steps import RowResult, Score, StepResult
from ninelives.messages.workers import Loaded

MODULE = "tests.http.scripted"
REPLIES = "replies.json"  # token ids for each request to come; the last are repeated
PROMPT = "prompt.json"  # of the latest request
STEPS = "steps"  # while it exists: how many steps may run


def write(path, value):
    path.with_suffix(".new").write_text(json.dumps(value))
    path.with_suffix(".new").replace(path)


class Scripted:
    def __init__(self, folder):
        self._folder = folder
        self._logs = {}  # for each lease: its length, and the tokens still to say
        self._result = None

    def is_ready(self):
        return True

    def collect(self):
        return self._result

    def launch(self, plan):
        for opening in plan.openings:
            reply, *later = json.loads((self._folder / REPLIES).read_text())
            write(self._folder / REPLIES, later or [reply])
            write(self._folder / PROMPT, opening.tokens[: opening.prompt_length])
            unsaid = reply[len(opening.tokens) - opening.prompt_length :]
            self._logs[opening.lease] = len(opening.tokens), unsaid, opening.sampling.logprobs
        rows, compiled = map(self._answer, plan.rows), (ahead.lease for ahead in plan.grammars)
        self._result = StepResult(plan.epoch, plan.step, list(rows), tuple(compiled))

    def _answer(self, row):
        length, unsaid, alternatives = self._logs[row.lease]
        if row.end < length or not unsaid:
            return RowResult()
        self._logs[row.lease] = length + 1, unsaid[1:], alternatives
        if unsaid[0] < 0:
            return RowResult(fault="non-finite logits")
        if alternatives is None:
            return RowResult((unsaid[0],))
        return RowResult((unsaid[0],), (Score(-0.5, 1, unsaid[:1][:alternatives], [-0.5][:alternatives]),))


class Gated:
    def __init__(self, device, gate):
        self._device = device
        self._gate = gate
        self._steps = 0

    def __getattr__(self, name):
        return getattr(self._device, name)

    def launch(self, plan):
        try:
            while self._steps >= int(self._gate.read_text()):
                time.sleep(0.005)
            self._steps += 1
        except FileNotFoundError:
            self._steps = 0
        self._device.launch(plan)


def open_device(spec, on_progress):
    folder = Path(spec.folder)
    if (folder / REPLIES).exists():
        return Gated(Scripted(folder), folder / STEPS), Loaded([0.0])
    from ninelives.gpu.worker.startup import start

    runner, loaded = start(spec, on_progress)
    return Gated(runner, folder / STEPS), loaded


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        run(lambda: open_device)
    from ninelives.cli import serve
    from ninelives.cli.exits import run_and_exit
    from ninelives.cli.parser import Parser

    parser = Parser()
    serve.add_command(parser)
    run_and_exit(lambda: serve.run(parser.parse_args(), (MODULE, "worker")))
