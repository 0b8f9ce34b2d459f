"""Calls and streams for the tests that hurt real processes."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager, contextmanager, suppress

import msgspec
import psutil
from aiohttp import web

from ninelives.chaos.live.catalogue import CHAT, COMPLETIONS, Call
from ninelives.chaos.live.client import open_session, send
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from ninelives.http.app import make_app
from ninelives.http.service import Service
from tests.support.engines import is_at_rest, until

HARNESS = ("ninelives.cli.chaos_server",)
SECRET = "the password is swordfish"


def eight_calls(max_tokens=100):
    """Nine choices: greedy and sampled, with penalties, and with n > 1."""
    variants = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.3},
        {"temperature": 1, "top_p": 0.9},
        {"temperature": 0.8, "presence_penalty": 0.7, "frequency_penalty": 0.5},
        {"temperature": 1, "n": 2},
        {"temperature": 1.2, "top_k": 20, "min_p": 0.01},
        {"temperature": 0, "frequency_penalty": 1},
        {"temperature": 1},
    ]
    calls = []
    for index, variant in enumerate(variants):
        text = f"Story {index}: {SECRET}"
        body = {"max_tokens": max_tokens, "ignore_eos": True, "seed": index} | variant
        if index % 2:
            calls.append(Call(text, COMPLETIONS, body | {"prompt": text, "logprobs": 2}))
        else:
            chat = {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": 2}
            calls.append(Call(text, CHAT, body | chat))
    return calls


async def ask(url, call, *, stream=False, **options):
    async with open_session(url) as session:
        return await send(session, call, stream=stream, **options)


class Streams:
    """Calls that are being streamed."""

    def __init__(self, url, calls):
        self._replies = [None] * len(calls)
        self._tasks = [asyncio.create_task(self._follow(url, call, i)) for i, call in enumerate(calls)]

    async def _follow(self, url, call, index):
        return await ask(
            url, call, stream=True, on_frame=lambda reply: self._replies.__setitem__(index, reply)
        )

    def counts(self, name):
        return [getattr(reply, name, 0) for reply in self._replies]

    async def grow(self, name="token_count", by=3):
        """Wait until every stream has had that many more."""
        before = self.counts(name)
        await until(
            lambda: all(now >= then + by for now, then in zip(self.counts(name), before, strict=True))
        )
        return self

    async def replies(self):
        return await asyncio.gather(*self._tasks)

    async def answers(self):
        replies = await self.replies()
        assert [reply.failure for reply in replies] == [None] * len(replies)
        return [reply.answers for reply in replies]


async def calm_answers(server, calls):
    before = server.status()
    answers = await Streams(server.url, calls).answers()
    assert changes(before, server.status()) == {}
    return answers


def changes(before, after):
    """What was recovered between two readings of `/engine`."""
    names = ("worker_restarts", "core_restarts", "requests_resumed", "requests_quarantined")
    found = {name: after[name] - before[name] for name in names}
    found["causes"] = [one["cause"] for one in after["incidents"] if one not in before["incidents"]]
    # Poison scribbles on the pools, and that is found only when a page is next hit.
    found["causes"] = [cause for cause in found["causes"] if cause != "cache spoilt"]
    return {name: value for name, value in found.items() if value}


def pids(workers):
    return [worker["pid"] for worker in workers]


def worker_pid(server):
    return server.status()["workers"][0]["pid"]


def spare_pid(server):
    return server.wait_for(lambda: server.status()["spares"])[0]["pid"]


@contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def is_gone(process):
    """A zombie has ended. Whether it is reaped is up to whichever process adopted it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@asynccontextmanager
async def harness_engine(model, pace_s=0.0, **flags):
    """An engine in this process, with the harness's worker. Its pool must end whole."""
    worker = ("ninelives.chaos.live.worker", str(pace_s))
    async with open_engine(str(model), EngineSettings(**flags), worker) as engine:
        yield engine
        await until(lambda: is_at_rest(status_of(engine)))


def status_of(engine):
    return msgspec.to_builtins(engine.status())


@asynccontextmanager
async def serving(engine, **settings):
    """The real routes over an engine in this process. Yields the URL, and aiohttp's server."""
    service = Service(ServerSettings(**settings))
    service.loaded = engine
    runner = web.AppRunner(make_app(service), handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", runner.server
    finally:
        await runner.cleanup()
