"""A client stops reading, with far more coming than the sockets can hold."""

import asyncio
import json
import socket
from contextlib import contextmanager

import pytest

from ninelives.chaos.live.client import Reply
from tests.faults.harness import Streams, ask, eight_calls, serving
from tests.support.engines import open_engine, until

FLOOD = eight_calls(max_tokens=400)[0].with_fields(n=16, temperature=1, top_logprobs=20)
BOUND_BYTES = 1 << 20


@contextmanager
def stalled_reader(url):
    body = json.dumps(FLOOD.body | {"stream": True, "return_token_ids": True})
    head = f"POST {FLOOD.path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        reader.settimeout(60)
        reader.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        reader.sendall(f"{head}\r\n\r\n{body}".encode())
        yield reader


def buffered_bytes(server):
    return sum(one.transport.get_write_buffer_size() for one in server.connections if one.transport)


@pytest.mark.slow
async def test_a_stalled_reader_holds_a_bounded_buffer_delays_nobody_and_loses_nothing(tiny):
    async with open_engine(tiny) as engine, serving(engine) as (url, server):
        with stalled_reader(url) as reader:
            await until(lambda: buffered_bytes(server))
            await Streams(url, eight_calls(max_tokens=20)).answers()
            await until(lambda: engine.status().requests["finished"] == 16 + 9)
            assert (engine.status().pool.held, buffered_bytes(server) > 0) == (0, True)
            assert buffered_bytes(server) < BOUND_BYTES
            with reader.makefile("rb") as file:
                data = await asyncio.to_thread(file.read)
        assert len(data) > 8 * BOUND_BYTES
        *frames, last = [line[6:] for line in data.splitlines() if line.startswith(b"data: ")]
        reply = Reply()
        for frame in frames:
            reply.add(json.loads(frame))
        assert (last, reply.answers) == (b"[DONE]", (await ask(url, FLOOD)).answers)


async def test_a_reader_that_never_comes_back_is_dropped(tiny):
    async with open_engine(tiny) as engine, serving(engine, write_timeout=0.3) as (url, server):
        with stalled_reader(url):
            await until(lambda: server.connections)
            await until(lambda: not server.connections)
