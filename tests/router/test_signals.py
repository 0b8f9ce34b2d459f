"""Real servers behind the real command, under real signals."""

import asyncio
import itertools
import re
import shutil
import signal
from contextlib import ExitStack, contextmanager

import pytest

from tests.http import scripted
from tests.router.asking import LONG, checked_response, open_sdks
from tests.router.local import port_of
from tests.support.engines import until
from tests.support.servers import run_server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the SDK, of completions

FLAGS = ("--served-model-name", "m", "--no-warm-spare", "--kernels", "cpu", "--kv-cache-memory-bytes", "64M")


class Fleet:
    """Each server has its own copy of the model, in which a file can hold its worker's steps back."""

    def __init__(self, model, folder, stack):
        self.folders = [shutil.copytree(model, folder / name) for name in "ab"]
        self.servers = [None, None]
        self._stack = stack

    def start(self, index):
        port = port_of(self.servers[index].url) if self.servers[index] else 0
        running = run_server(
            self.folders[index],
            *FLAGS,
            "--port",
            port,
            "--state-dir",
            self.folders[index] / "state",
            calm=False,
            command=[scripted.MODULE],
        )
        self.servers[index] = self._stack.enter_context(running)

    def route(self, *flags):
        *urls, last = (server.url for server in self.servers if server)
        running = run_server(last, *flags, calm=False, command=("ninelives", "route", *urls))
        self.router = self._stack.enter_context(running)

    def metric(self, name):
        text = self.router.get("/metrics")[1].decode()
        return sum(map(float, re.findall(rf"(?m)^ninelives:router_{re.escape(name)}\S* (\S+)$", text)))

    @contextmanager
    def holding(self, index, steps):
        scripted.write(gate := self.folders[index] / scripted.STEPS, steps)
        try:
            yield
        finally:
            gate.unlink()

    async def restart(self, index):
        self.servers[index].process.terminate()
        assert await asyncio.to_thread(self.servers[index].process.wait, 60) == 0
        await asyncio.to_thread(self.start, index)


@pytest.fixture
def fleet(thinker, tmp_path):
    with ExitStack() as stack:
        yield Fleet(thinker, tmp_path, stack)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_server_is_lost_under_eight_streams_on_each_api_and_no_byte_changes(fleet, number):
    await asyncio.gather(*(asyncio.to_thread(fleet.start, index) for index in (0, 1)))
    victim, other = fleet.servers
    other.process.send_signal(signal.SIGSTOP)  # so that the victim has every call
    fleet.route("--server-timeout", 3)
    async with open_sdks(fleet.router.url) as sdks:

        def ask_all():
            return asyncio.gather(*(ask(seed, True) for ask in sdks.of_each_api() for seed in range(8)))

        calm = await ask_all()
        before = victim.status()["tokens"]["output"]
        with fleet.holding(0, 0):
            asking = ask_all()
            await until(
                lambda: victim.status()["requests"]["queued"] + victim.status()["requests"]["running"] == 40
            )
            scripted.write(fleet.folders[0] / scripted.STEPS, 40)
            await until(lambda: victim.status()["tokens"]["output"] > before + 40 * 25)
            other.process.send_signal(signal.SIGCONT)
            victim.process.send_signal(number)
            assert await asking == calm
    assert fleet.metric('calls_moved_total{cause="lost"}') == 32
    assert other.status()["tokens"]["output"] < before - 40 * 20  # it went on, and did not begin again


@pytest.mark.parametrize(("count", "rounds"), [(2, 3), (1, 1)])
async def test_rolling_restarts_under_load_fail_no_call(fleet, count, rounds):
    await asyncio.gather(*(asyncio.to_thread(fleet.start, index) for index in range(count)))
    fleet.route()
    async with open_sdks(fleet.router.url) as sdks:
        asks, answers, is_over = sdks.of_each_kind(), [], False
        calm = [await ask(1, False) for ask in asks]

        async def keep_asking(index):
            for stream in itertools.cycle((True, False)):
                answers.append(await asks[index](1, stream) == calm[index])
                if is_over:
                    return

        async with asyncio.TaskGroup() as group:
            for index in range(len(asks)):
                group.create_task(keep_asking(index))
            for index in [*range(count)] * rounds:
                await until(lambda index=index: fleet.servers[index].status()["requests"]["running"] > 1)
                await fleet.restart(index)
            is_over = True
    assert all(answers)
    assert fleet.metric('calls_moved_total{cause="draining"}') >= count * rounds
    fleet.router.process.terminate()
    assert fleet.router.process.wait(60) == 0
    assert "handler raised" not in fleet.router.log()


async def test_a_background_stream_goes_on_when_its_server_is_back(fleet):
    await asyncio.to_thread(fleet.start, 0)
    fleet.route()
    async with open_sdks(fleet.router.url) as sdks:
        fields = {"model": "m", "input": "Hello", "max_output_tokens": 60, "extra_body": LONG | {"seed": 1}}
        calm, events = await sdks.openai.responses.create(**fields), []
        with fleet.holding(0, 0):
            stream = await sdks.openai.responses.create(**fields, background=True, stream=True)
            scripted.write(fleet.folders[0] / scripted.STEPS, 40)
            while len(events) < 15:
                events.append(await anext(stream))
            fleet.servers[0].process.kill()
        await asyncio.to_thread(fleet.start, 0)
        assert checked_response(events + [event async for event in stream]).output_text == calm.output_text
