"""Real rank processes that stand in for a Runner. They are slow to start, so they load model after model."""

import asyncio
from contextlib import contextmanager
from unittest import mock

import msgspec

from ninelives.gpu.process import Processes
from ninelives.messages.steps import StepResult
from ninelives.messages.workers import Load, Loaded, Starting
from tests.gpu.worker import driving
from tests.support.drafting import ALWAYS_DRAFTING


class Ranks:
    def __init__(self, runner, processes, count):
        self.count = count
        self._runner = runner
        self._heard = asyncio.Queue()
        self._group = runner.run(self._launch(processes))

    def host(self, folder, kernels="cpu", **changes):
        with mock.patch.object(driving, "load", self.load):
            return driving.Host(folder, kernels, ranks=self.count, neighbours=self.count, **changes)

    def load(self, spec):
        self.canary = self._runner.run(self._ask(Load(msgspec.msgpack.encode(spec)), Loaded)).canary
        return self

    def execute(self, plan):
        return self._runner.run(self._ask(plan, StepResult))

    async def _launch(self, processes):
        group = processes.launch(0)
        group.listen(self._heard.put_nowait)
        return group

    async def _ask(self, message, kind):
        self._group.send(message)
        async with asyncio.timeout(300):
            while isinstance(answer := await self._heard.get(), Starting):
                pass
        assert isinstance(answer, kind), answer
        return answer


@contextmanager
def open_ranks(count):
    processes = Processes(*ALWAYS_DRAFTING, "cpu", ranks=count)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            yield Ranks(runner, processes, count)
        finally:
            runner.run(processes.aclose())
