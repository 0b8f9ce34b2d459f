"""Inputs that cost far more than their size: templates, stored histories and compression multiply them."""

import asyncio
import gc
import gzip
import json
import threading
import tracemalloc

import pytest
import pytest_asyncio

from ninelives.actors.memory import MIB
from ninelives.chaos.live.hostile_clients import RESPONSES, HostileClient, raw_call
from ninelives.http.connections import MAX_BUFFERED_BODY_BYTES, Connection
from ninelives.http.responses import request as bodies
from ninelives.lifecycle.costs import weigh
from tests.http.clients import CHAT, COMPLETIONS, HELLO
from tests.http.local import KEYS, open_site
from tests.http.test_budget import UNCHARGED_BYTES, tracing
from tests.support.engines import open_engine, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

# As Llama 3 writes its tools, and as Mistral ends its turns.
TEMPLATE = """
{%- for tool in tools or () %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}
"""
CUT = {"max_output_tokens": 1, "truncate_prompt_tokens": 8, "tool_choice": "none"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny):
    async with open_engine(tiny, host_memory_budget=2048 * MIB, chat_template=TEMPLATE) as engine:
        async with open_site(engine) as site:
            await site.ask("ann", RESPONSES, CUT | {"input": "<|im_end|>"})
        yield engine


@pytest_asyncio.fixture(loop_scope="module")
async def site(engine):
    async with open_site(engine) as site:
        yield site
    await until(lambda: not engine.memory_budget.used_bytes)


@pytest.fixture
def uncharged_bytes(site, monkeypatch):
    """Makes a call, and returns by how much the peak of its memory is over the peak of its charges."""
    budget = site.service.budget

    async def measure(path, body):
        call, client = raw_call(path, KEYS["bob"], body, "Connection: close"), HostileClient(site.port)
        add, charged = budget._add, [budget.used_bytes]

        def watch(*arguments, **kind):
            add(*arguments, **kind)
            charged.append(budget.used_bytes)

        with tracing(), monkeypatch.context() as patch:
            patch.setattr(budget, "_add", watch)
            await client.exchange(call)
            _, peak_bytes = tracemalloc.get_traced_memory()
        assert client.endings.keys() <= {"200", "400"}
        return peak_bytes - (max(charged) - charged[0])

    return measure


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


def chat_with_schema(default):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"default": default}}}
    return {"messages": HELLO, "tools": [tool]}


def namespace(name, count):
    tools = [{"type": "function", "name": f"f{number}"} for number in range(count)]
    return {"type": "namespace", "name": name, "tools": tools}


ESCAPED_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": "🐈"})}}
MULTIPLIED = {
    "indentation": chat_with_schema(nested([0] * 100_000, 55)),
    "digits": chat_with_schema([10**4000] * 2000),
    "a variable in every turn": {
        "messages": HELLO * 200,
        "chat_template_kwargs": {"eos_token": "x" * 200_000},
    },
    "a wide character in arguments": {
        "messages": [{"role": "assistant", "content": "x" * 4 * MIB, "tool_calls": [ESCAPED_CALL]}, *HELLO]
    },
    "a long key": {"messages": [HELLO[0] | {"<|" * 4 * MIB: 1}]},
}


@pytest.mark.parametrize("name", MULTIPLIED)
async def test_what_a_template_makes_of_a_chat_is_charged(uncharged_bytes, name):
    assert await uncharged_bytes(CHAT, MULTIPLIED[name] | {"max_tokens": 1}) <= UNCHARGED_BYTES


async def test_the_tools_of_a_stored_history_are_charged_as_they_are_read_again(site, uncharged_bytes):
    found = {"type": "tool_search_output", "tools": [namespace("🐈" * 250, 10_000)]}
    body = CUT | {"input": [found | {"execution": "client"}]}
    assert await uncharged_bytes(RESPONSES, body) <= UNCHARGED_BYTES
    body = CUT | {"input": [*[{"type": "additional_tools", "tools": [namespace("a", 100)]}] * 99, *HELLO]}
    following = CUT | {
        "previous_response_id": (await site.ask("bob", RESPONSES, body))[1]["id"],
        "input": "Hi",
    }
    assert await uncharged_bytes(RESPONSES, following) <= UNCHARGED_BYTES


async def test_a_small_follow_up_to_many_items_is_translated_off_the_loop(site, monkeypatch):
    to_messages, are_on_the_loop = bodies.to_messages, []

    def watch(items):
        are_on_the_loop.append(threading.current_thread() is threading.main_thread())
        return to_messages(items)

    body = CUT | {"input": [*[{"type": "web_search_call"}] * 10_000, *HELLO]}
    earlier = {"previous_response_id": (await site.ask("bob", RESPONSES, body))[1]["id"]}
    monkeypatch.setattr(bodies, "to_messages", watch)
    for fields in ({}, earlier):
        assert (await site.ask("bob", RESPONSES, CUT | {"input": "Hi"} | fields))[0] == 200
    assert are_on_the_loop == [True, False]


async def test_digits_and_escapes_weigh_what_they_are_written_as():
    assert weigh([[10**4000], [10**4000, "a"]], {}).json_chars >= 8000
    assert weigh([{"tool_calls": [ESCAPED_CALL]}], {}).width == 4


async def test_a_stored_response_holds_no_more_than_its_charge(site):
    body = CUT | {"input": [{"type": "additional_tools", "tools": [namespace("a" * 50, 1000)]}, *HELLO]}
    with tracing():
        assert (await site.ask("bob", RESPONSES, body))[0] == 200
        gc.collect()
        before = tracemalloc.get_traced_memory()[0] - site.service.budget.used_bytes
        for _ in range(2):
            assert (await site.ask("bob", RESPONSES, body))[0] == 200
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] - site.service.budget.used_bytes - before < 100_000


async def test_a_background_response_does_not_keep_its_calls_headers(site, monkeypatch):
    monkeypatch.setattr(site.service.engine._tree, "post", lambda *messages: None)  # so none of them begins
    headers = [f"x-{number}: {'x' * 8000}" for number in range(100)]
    body = CUT | {"input": "Hi", "background": True}
    call, client = (
        raw_call(RESPONSES, KEYS["bob"], body, "Connection: close", *headers),
        HostileClient(site.port),
    )
    with tracing():
        for _ in range(8):
            await client.exchange(call)
        gc.collect()
        assert (client.endings, site.service.calls) == ({"200": 8}, 8)
        assert tracemalloc.get_traced_memory()[0] <= site.service.budget.used_bytes + UNCHARGED_BYTES
    for request in site.service.engine.open_requests():
        site.service.engine.abort(request.id)


async def test_many_values_are_weighed_apart_from_small_work(site, monkeypatch):
    small, weighed = site.service.engine._intake._threads._lanes[0][1], []
    run = small.run

    async def watch(work, *arguments):
        weighed.append(weight := await run(work, *arguments))
        return weight

    monkeypatch.setattr(small, "run", watch)
    assert (await site.ask("bob", CHAT, {"messages": [{"role": 1, "pad": [None] * 200_000}]}))[0] == 400
    assert [weight.is_whole for weight in weighed] == [False]


async def test_the_body_of_a_refused_call_is_not_inflated(site, monkeypatch):
    bodies, finish = [], Connection.finish_response

    async def watch(connection, request, *arguments):
        bodies.append(request.content)
        return await finish(connection, request, *arguments)

    monkeypatch.setattr(Connection, "finish_response", watch)
    reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
    writer.write(raw_call(COMPLETIONS, "wrong", gzip.compress(bytes(32 * MIB)), "Content-Encoding: gzip"))
    head = await reader.readuntil(b"\r\n\r\n")
    assert (await site.ask("", "/health"))[0] == 200
    writer.close()
    await writer.wait_closed()
    assert bodies[0].total_bytes <= 2 * MAX_BUFFERED_BODY_BYTES
    assert head.startswith(b"HTTP/1.1 401") and b"Connection: close" in head
