"""Servers in the test's own process, on one engine whose steps the test can hold back."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import openai

from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from tests.http import scripted
from tests.http.local import KEYS, open_site
from tests.support.tiny import write_tiny

ASK = {"model": "", "input": "Hello", "max_output_tokens": 4, "extra_body": {"ignore_eos": True}}
LONG = ASK | {"max_output_tokens": 60, "extra_body": {"ignore_eos": True, "seed": 7}}


@asynccontextmanager
async def gated_engine(folder, **model):
    """Inside `engine.steps(count)`, its worker runs no more steps than that."""

    @contextmanager
    def steps(count):
        scripted.write(folder / scripted.STEPS, count)
        try:
            yield
        finally:
            (folder / scripted.STEPS).unlink()

    write_tiny(folder, **model)
    settings = EngineSettings(warm_spare=False, served_model_name=("tiny",))
    async with open_engine(str(folder), settings, (scripted.MODULE, "worker")) as engine:
        engine.steps = steps
        yield engine


@asynccontextmanager
async def stored_site(engine, folder, **settings):
    """`site.responses` is the SDK's, with Ann's key, and `site.of(key)` gives another's."""
    async with (
        open_site(engine, state_dir=folder and str(folder), **settings) as site,
        openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key=KEYS["ann"], max_retries=0) as client,
    ):
        site.responses = client.responses
        site.of = lambda key: client.with_options(api_key=key).responses
        yield site


async def ended(responses, name):
    async with asyncio.timeout(60):
        while (response := await responses.retrieve(name)).status in ("queued", "in_progress"):
            await asyncio.sleep(0.02)
    return response


async def is_stored(responses, name):
    try:
        return bool(await responses.retrieve(name))
    except openai.NotFoundError:
        return False


async def read_all(opening):
    async with await opening as events:
        return [event.to_dict() async for event in events]


async def read_some(opening, deltas):
    """The events up to so many pieces of text."""
    seen = []
    async with await opening as events:
        while sum("delta" in event for event in seen) < deltas:
            seen.append((await anext(events)).to_dict())
    return seen


def text_of(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return "".join(event.get("delta", "") for event in events)


def database(folder):
    return folder / "responses" / "store.sqlite"


def query(folder, statement):
    with closing(sqlite3.connect(database(folder), isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def contents(folder):
    """Only while no server of this process has them open, since closing a file drops the process's locks."""
    return {path.name: path.read_bytes() for path in folder.rglob("*.sqlite*") if "shm" not in path.name}
