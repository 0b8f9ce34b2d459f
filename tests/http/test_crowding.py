"""One client cannot use up the host's memory, or the others' share of it."""

import asyncio

import aiohttp
import pytest
from aiohttp.test_utils import TestServer

import ninelives
from ninelives.config.settings import ServerSettings
from ninelives.http import body
from ninelives.http.app import make_app
from ninelives.http.service import Service
from ninelives.lifecycle import supervisor
from tests.support.engines import open_engine, until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
HEAD += b"Content-Length: 999999\r\n\r\n"


async def test_a_stalled_upload_gives_way_to_a_smaller_one(tiny, monkeypatch):
    monkeypatch.setattr(body, "MAX_BUFFERED_BYTES", 500_000)
    service = Service(ServerSettings())
    async with open_engine(tiny) as service.loaded, TestServer(make_app(service)) as server:
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(HEAD + b" " * 490_000)
        await until(lambda: service.body_bytes == 490_000)
        async with aiohttp.ClientSession() as http:
            call = {"prompt": "Once", "max_tokens": 1, "user": "u" * 70_000}
            async with http.post(server.make_url("/v1/completions"), json=call) as reply:
                assert reply.status == 200
        assert b" 503 " in await reader.readline()
        writer.close()
        await writer.wait_closed()
        assert (service.body_bytes, service.uploads) == (0, {})


async def test_the_queue_is_bounded_by_what_it_holds(tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_HELD_VALUES", 500)
    async with open_engine(tiny) as engine:
        async with engine.stream([5] * 300, n=3):
            with pytest.raises(ninelives.EngineBusy, match="token ids"):
                await engine.generate([5], allowed_token_ids=list(range(250)))
        assert (await engine.generate([5] * 300, max_tokens=1)).finish_reason


async def test_stop_strings_are_limited_in_total_length(tiny):
    stops = [letter * 1024 for letter in "abcd"]
    async with open_engine(tiny) as engine:
        await engine.generate("Once", stop=stops, max_tokens=1)
        with pytest.raises(ninelives.InvalidRequest, match="4096 characters"):
            await engine.generate("Once", stop=[*stops, "e"])
