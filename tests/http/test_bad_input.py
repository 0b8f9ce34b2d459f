"""Bad input, limits and vanishing clients, against a real server process."""

import asyncio
import gzip
import json

import psutil
import pytest

from ninelives.http import body as limits
from ninelives.http.fields import REFUSED_FIELDS, SHARED_OPTIONS
from ninelives.http.routes import ENDPOINTS
from tests.http.clients import (
    CHAT,
    COMPLETIONS,
    HELLO,
    JSON,
    beside_a_stream,
    connect,
    metrics,
    paused_worker,
    post,
    send_raw,
)
from tests.lifecycle.extremes import EXTREMES
from tests.support.engines import is_at_rest
from tests.support.servers import run_server
from tests.support.tiny import IM_END, write_tiny

pytestmark = pytest.mark.slow

PLACES = 160
SMALL = {"prompt": "Hi", "max_tokens": 1}
ENDLESS = {"input": "Hi", "messages": HELLO, "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)
    with run_server(folder, "--max-num-seqs", 32, "--max-num-queued-reqs", PLACES - 32) as server:
        yield server
        assert {event["level"] for event in server.events()} == {"info"}
        assert len(server.events()) == len(server.log().splitlines())


SHORT = {"logit_bias": {IM_END: 100}}
NAMES = ("model", "previous_response_id")
BASES = {
    COMPLETIONS: {"prompt": "Hi", "echo": True, "logprobs": 1, "max_tokens": 2} | SHORT,
    CHAT: {"messages": HELLO, "stream": True, "logprobs": True, "max_tokens": 2} | SHORT,
    "/v1/responses": {"input": "Hi", "stream": True, "max_output_tokens": 2} | SHORT,
    "/v1/messages": {"messages": HELLO, "max_tokens": 2} | SHORT,
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
}


@pytest.mark.parametrize("path", BASES)
async def test_every_extreme_field_is_refused_by_name_or_served_beside_a_stream(server, path):
    kind = ENDPOINTS[path].body_type
    fields = {*kind.__struct_fields__, *kind.passed} - {"sampling_params", "background"}
    if path != COMPLETIONS:  # the engine checks these, whichever way they come
        fields -= set(SHARED_OPTIONS) - {"request_id", "temperature"}
    async with connect(server) as client, beside_a_stream(client):
        for field in sorted(fields):
            replies = await asyncio.gather(*(post(client, path, BASES[path] | {field: v}) for v in EXTREMES))
            for value, reply in zip(EXTREMES, replies, strict=True):
                case = f"{field} = {value!r:.60}: {reply.text:.300}"
                if reply.status == 200:
                    assert '"error":{' not in reply.text.replace(" ", ""), case
                else:
                    assert reply.status == 400 or (reply.status == 404 and field in NAMES), case
                    error = reply.json()["error"]
                    assert error.get("param", field).partition(".")[0] == field, case
                    assert field in error["message"] or reply.status == 404, case


async def test_a_field_that_would_change_the_answer_is_refused_and_an_empty_or_unknown_one_is_not(server):
    async with connect(server) as client:
        for field in REFUSED_FIELDS:
            assert (await post(client, COMPLETIONS, SMALL | {field: ["x"]})).error()["param"] == field
        harmless = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "novel": [1]}
        assert (await post(client, CHAT, SMALL | {"messages": HELLO} | harmless)).status == 200


async def test_a_damaged_or_oversized_body_is_refused_beside_a_stream(server):
    def padded(value):
        return b'{"prompt":"Hi","max_tokens":1,"x":' + value + b"}"

    def nested(depth):
        return padded(b"[" * (depth - 1) + b"]" * (depth - 1))

    def sized(size):
        return padded(b'"' + b"[" * (size - len(padded(b'""'))) + b'"')

    zipped = JSON | {"Content-Encoding": "gzip"}
    async with connect(server) as client, beside_a_stream(client):
        for data, headers, status in (
            (b"", JSON, 400),
            (b'{"prompt":', JSON, 400),
            (b"[1]", JSON, 400),
            (b'{"prompt":"\xff"}', JSON, 400),
            (b"\xef\xbb\xbf" + padded(b"1"), JSON, 200),
            (padded(b"9" * 5000), JSON, 400),
            (nested(limits.MAX_DEPTH), JSON, 200),
            (nested(limits.MAX_DEPTH + 1), JSON, 400),
            (b"[" * 100_000, JSON, 400),
            (padded(b"[" + b"{}," * limits.MAX_OBJECTS + b"1]"), JSON, 400),
            (padded(b"[" + b'"",' * limits.MAX_OBJECTS + b"1]"), JSON, 400),
            (padded(b"[" + b'"",' * (limits.MAX_OBJECTS - 6) + b"1]"), JSON, 200),
            (padded(b'"\xed\xa0\x80"'), JSON, 400),
            (padded(b"[" + b"1," * limits.MAX_VALUES + b"1]"), JSON, 400),
            (padded(b"0." + b"1" * limits.MAX_BARE_BYTES), JSON, 400),
            (sized(32 << 20), JSON, 200),
            (sized((32 << 20) + 1), JSON, 413),
            (gzip.compress(padded(b"1")), zipped, 200),
            (gzip.compress(sized(33 << 20), 1), zipped, 413),
        ):
            reply = await post(client, COMPLETIONS, data, headers)
            assert reply.status == status, (data[:60], reply.text)
            assert status == 200 or reply.error()["param"] == "body"
        reply = await post(client, COMPLETIONS, SMALL, {"Content-Type": "text/plain"})
        assert (reply.status, reply.error()["param"]) == (400, "Content-Type")
        assert (await post(client, "/v1/unknown", SMALL)).error()["code"] == 404
        assert (await post(client, "/v1/models", SMALL)).error()["code"] == 405
        reply = await post(client, COMPLETIONS, {"prompt": "word " * 6_000_000})
        assert (reply.status, reply.error()["param"]) == (400, "input_tokens")


async def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    reader, writer = await send_raw(server, COMPLETIONS, SMALL, length=(32 << 20) + 1)
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_a_full_queue_says_when_to_retry_and_then_serves_again(server):
    async with connect(server) as client:
        with paused_worker(server):
            held = asyncio.create_task(post(client, COMPLETIONS, SMALL | {"prompt": [[5]] * PLACES}))
            while metrics(server)["vllm:num_requests_waiting"] != PLACES - 32:
                await asyncio.sleep(0.01)
            for stream in (False, True):
                reply = await post(client, COMPLETIONS, SMALL | {"stream": stream})
                assert (reply.error()["code"], reply.headers["Retry-After"]) == (503, "1")
        assert len((await held).json()["choices"]) == PLACES
        assert (await post(client, COMPLETIONS, SMALL)).status == 200


async def test_a_waiting_request_does_not_keep_its_body(server):
    host, data = psutil.Process(server.process.pid), json.dumps(SMALL | {"x": "x" * (30 << 20)}).encode()
    async with connect(server) as client:
        with paused_worker(server):
            before, waiting = host.memory_info().rss, []
            for count in range(1, 21):
                waiting.append(asyncio.create_task(post(client, COMPLETIONS, data)))
                while sum(map(server.status()["requests"].get, ("queued", "running"))) < count:
                    assert not waiting[-1].done()
                    await asyncio.sleep(0.01)
            assert host.memory_info().rss - before < 10 * len(data)
        assert {reply.status for reply in await asyncio.gather(*waiting)} == {200}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_frees_its_request_without_another_step(server, path, stream):
    def tokens_made():
        return metrics(server)["vllm:generation_tokens_total"]

    own = {"prompt": "Hi"} if path == COMPLETIONS else {}
    start, cancelled = tokens_made(), server.status()["requests"]["cancelled"]
    _, writer = await send_raw(server, path, ENDLESS | {"stream": stream} | own)
    server.wait_for(lambda: tokens_made() > start)
    with paused_worker(server):
        before = tokens_made()
        writer.close()
        await writer.wait_closed()
        server.wait_for(lambda: server.status()["requests"]["cancelled"] == cancelled + 1, timeout_s=30)
        assert server.status()["pool"]["held"] == 0
    server.wait_for(lambda: is_at_rest(server.status()))
    assert tokens_made() <= before + 2
