"""Clients for tests of real servers."""

import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import aiohttp

from tests.observe.scraping import scrape

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
JSON = {"Content-Type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str

    def json(self):
        return json.loads(self.text)

    def chunks(self):
        *frames, done, rest = self.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames if not frame.startswith(":")]
        assert not any("error" in chunk for chunk in chunks), chunks
        return chunks

    def error(self):
        assert self.headers["Content-Type"].startswith("application/json")
        error = self.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert error["code"] == self.status
        return error


def connect(server):
    return aiohttp.ClientSession(server.url)


async def post(client, path, body, headers=JSON):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    if isinstance(data, bytes):
        data = aiohttp.BytesPayload(data) if len(data) < 1 << 20 else _slices(data)
    async with client.post(path, data=data, headers=headers) as reply:
        return Reply(reply.status, reply.headers, await reply.text())


async def _slices(data):
    for start in range(0, len(data), 1 << 16):
        yield data[start : start + (1 << 16)]


async def send_raw(server, path, body, length=None):
    """Send a request, and return the connection with the reply unread."""
    reader, writer = await asyncio.open_connection(*server.url.removeprefix("http://").split(":"))
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    await writer.drain()
    return reader, writer


def metrics(server):
    return scrape(server.get("/metrics")[1])


@contextmanager
def paused_worker(server):
    """No step can finish inside the block."""
    pid = server.status()["workers"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@asynccontextmanager
async def beside_a_stream(client, max_tokens=100):
    """Repeat one seeded stream throughout the block. Each must equal the first, which ran alone."""
    body = {"prompt": "Once", "max_tokens": max_tokens, "ignore_eos": True, "seed": 1, "logprobs": 0}
    started, is_over = asyncio.Event(), False

    def values(chunks):
        return [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]

    async def repeat():
        while not is_over:
            async with client.post(COMPLETIONS, json=body | {"stream": True}) as reply:
                first = await reply.content.readline()
                started.set()
                text = (first + await reply.content.read()).decode()
            assert values(Reply(reply.status, reply.headers, text).chunks()) == expected

    expected = values([(await post(client, COMPLETIONS, body)).json()])
    assert len(expected) == max_tokens
    task = asyncio.create_task(repeat())
    task.add_done_callback(lambda _: started.set())
    try:
        await started.wait()
        yield
    finally:
        is_over = True
        await task
