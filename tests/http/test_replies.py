"""Writing replies: large ones leave the loop free, and no wait for a client is endless."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ninelives.actors.memory import Account
from ninelives.config.server_settings import ServerSettings
from ninelives.http import replies
from ninelives.http.app import make_app
from ninelives.http.openai import choices
from ninelives.http.openai.completions import CompletionReply
from ninelives.http.service import ACCOUNT, SERVICE, Service
from tests.support.engines import open_engine, until


@asynccontextmanager
async def serving(handler, **settings):
    app = web.Application()
    app[SERVICE] = Service(ServerSettings(**settings))

    async def with_account(request):
        request[ACCOUNT] = Account(app[SERVICE].budget, "")
        return await handler(request)

    app.router.add_get("/", with_account)
    async with TestServer(app) as server:
        yield server


async def test_a_client_that_stops_reading_at_a_streams_very_end_is_dropped():
    transports = []

    async def frames(transport):
        transport.set_write_buffer_limits(0)
        while not transport.get_write_buffer_size():
            yield b"x" * 500

    async def handler(request):
        transports.append(request.transport)
        return await replies.send_events(request, frames(request.transport))

    async with serving(handler, write_timeout=0.1) as server:
        with socket.socket() as reader:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 12)
            reader.connect((server.host, server.port))
            reader.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            await until(lambda: transports and transports[0].is_closing())


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_the_reply_to_a_head_request_has_no_body(is_streamed):
    body = b"x" * 2 * replies.WRITE_BYTES

    async def frames():
        yield body

    async def handler(request):
        return await (
            replies.send_events(request, frames()) if is_streamed else replies.send_json(request, body)
        )

    async with serving(handler) as server:
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(b"HEAD / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        head, _, rest = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        await writer.wait_closed()
    assert (head.split()[1], rest) == (b"200", b"")


async def test_a_body_that_fails_midway_does_not_look_whole():
    def parts():
        yield b" " * 2 * replies.GATHERED_BYTES
        raise ValueError

    async def handler(request):
        return await replies.send_json_parts(request, parts(), 0)

    async with serving(handler) as server, aiohttp.ClientSession() as http:
        with pytest.raises(aiohttp.ClientError):
            await (await http.get(server.make_url("/"))).read()


async def test_many_echoes_are_encoded_off_the_loop_and_read_the_same(tiny, monkeypatch):
    threads, whole = set(), CompletionReply.full_choice
    monkeypatch.setattr(
        CompletionReply, "full_choice", lambda *own: threads.add(threading.current_thread()) or whole(*own)
    )
    monkeypatch.setattr(replies, "GATHERED_BYTES", 500)
    body = {"prompt": ["Once " * 20, "Twice"], "n": 4, "echo": True, "max_tokens": 1, "seed": 1}
    service, answers = Service(ServerSettings()), []
    async with (
        open_engine(tiny) as service.loaded,
        TestServer(make_app(service)) as server,
        aiohttp.ClientSession() as http,
    ):
        for limit in (choices.INLINE_TOKENS, 50):
            monkeypatch.setattr(choices, "INLINE_TOKENS", limit)
            threads.clear()
            reply = json.loads(await (await http.post(server.make_url("/v1/completions"), json=body)).read())
            answers.append(reply | {"id": None, "created": None})
            assert threads and (threading.main_thread() in threads) == (limit != 50)
    assert answers[0] == answers[1]
    assert [one["text"][:4] for one in answers[0]["choices"]] == ["Once"] * 4 + ["Twic"] * 4
