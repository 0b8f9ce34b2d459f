"""Whatever clients make the host hold is charged to its budget, and the largest holder gives way."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import contextmanager
from random import Random

import pytest
import pytest_asyncio

from ninelives import EngineBusy
from ninelives.actors.memory import MIB
from ninelives.chaos.live.hostile_clients import RESPONSES, HostileClient, memory_cases, raw_call
from ninelives.http import body as limits
from ninelives.http.responses.store import MAX_CONVERSATION_BYTES
from ninelives.lifecycle import options
from ninelives.text.history import MAX_MESSAGES
from tests.http.clients import CHAT, COMPLETIONS, HELLO
from tests.http.local import KEYS, meanwhile, open_site
from tests.support.engines import open_engine, until

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

BUDGET_BYTES = 32 * MIB
UNCHARGED_BYTES = 3 * MIB  # the test's own client, a call's scratch on the loop, and caches that fill once
BYSTANDER = {"prompt": "Once", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
CASES = {case.name: case for case in memory_cases(KEYS["bob"], BUDGET_BYTES / (256 * MIB))}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny):
    async with open_engine(tiny, host_memory_budget=BUDGET_BYTES) as engine:
        async with open_site(engine) as site:
            await site.ask("ann", "/docs")
        yield engine


@pytest_asyncio.fixture(loop_scope="module")
async def site(engine, request):
    async with open_site(engine, state_dir=getattr(request, "param", None)) as site:
        yield site
    await until(lambda: not engine.memory_budget.used_bytes)
    assert engine.status().host_memory.by_tenant == {}


@contextmanager
def tracing():
    """With no collector, since garbage in a cycle is memory that nobody is charged for."""
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


async def settle(site):
    """Until the server has done all that it can for clients who do not read."""
    budget, engine, seen = site.service.budget, site.service.engine, []
    while len(seen) < 8 or len(set(seen[-8:])) > 1 or engine.status().requests["preparing"]:
        seen.append((budget.used_bytes, engine.status().tokens.output))
        await asyncio.sleep(0.03)


@pytest.mark.parametrize("name", CASES)
async def test_a_hostile_client_stays_within_the_budget_and_costs_a_bystander_nothing(site, name):
    _, stored = await site.ask("ann", RESPONSES, {"input": "Hi", "max_output_tokens": 1})
    _, alone = await site.ask("ann", COMPLETIONS, BYSTANDER)
    client = HostileClient(site.port)
    with tracing():
        async with meanwhile(client.run(CASES[name], goes_on=bool)):
            for _ in range(2):
                status, reply = await site.ask("ann", COMPLETIONS, BYSTANDER)
                assert (status, reply["choices"]) == (200, alone["choices"])
                assert (await site.ask("", "/health"))[0] == 200
                await settle(site)
            _, peak_bytes = tracemalloc.get_traced_memory()
    assert peak_bytes < 1.2 * BUDGET_BYTES, client.endings
    assert "500" not in client.endings
    assert (await site.ask("ann", f"{RESPONSES}/{stored['id']}"))[0] == 200


def calls_just_under_the_limits(random):
    def under(limit):
        return limit - random.randint(50, 200)

    def says(text):
        return [{"role": "user", "content": text}]

    one, letter = {"max_tokens": 1}, random.choice('x\n"é🐈')
    cut, size = (
        one | {"truncate_prompt_tokens": 400},
        len(json.dumps(letter, ensure_ascii=False).encode()) - 2,
    )
    scored = {"ignore_eos": True, "n": 4, "max_tokens": 100}
    chat = scored | {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(20)}}
    tools = [{"name": f"f{i}", "input_schema": schema} for i in range(options.MAX_TOOLS)]
    arguments = json.dumps({str(i): [] for i in range(50_000)})
    history = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    hosted = [{"type": "web_search", "note": letter * (under(MAX_CONVERSATION_BYTES - 1000) // size)}]
    response = {"input": "Hi", "max_output_tokens": 1, "tools": hosted, "store": False}
    return [
        (COMPLETIONS, one | {"prompt": "Hi", "pad": "x" * (under(limits.MAX_BODY_BYTES) - 9) + letter}),
        (COMPLETIONS, one | {"prompt": "Hi", "pad": [{"a": 1}] * (under(limits.MAX_OBJECTS) // 2)}),
        (COMPLETIONS, cut | {"prompt": [260] * under(limits.MAX_VALUES)}),
        (COMPLETIONS, one | {"prompt": [[260] * 20] * options.MAX_CHOICES, "echo": True}),
        (
            COMPLETIONS,
            one | {"prompt": "Hi", "n": 8, "allowed_token_ids": [260] * options.MAX_ALLOWED_TOKENS},
        ),
        (COMPLETIONS, scored | {"prompt": [260] * 400, "echo": True, "logprobs": 20}),
        (CHAT, chat),
        (CHAT, chat | {"stream": True}),
        (CHAT, cut | {"messages": says(letter) * under(MAX_MESSAGES)}),
        (CHAT, cut | {"messages": [*HELLO, *history]}),
        (CHAT, one | {"messages": says("x" * 8 * MIB + letter)}),
        ("/tokenize", {"prompt": " the" * 130_000, "return_token_strs": True}),
        ("/detokenize", {"tokens": [260] * 130_000}),
        (f"{COMPLETIONS}/render", one | {"prompt": ["a"] * 1024, "allowed_token_ids": [5] * 15_000}),
        ("/v1/messages/count_tokens", {"messages": HELLO, "tools": tools}),
        (RESPONSES, response),
        (RESPONSES, response | {"stream": True}),
        (RESPONSES, {"input": "Hi", "top_logprobs": 20, "ignore_eos": True, "stream": True, "store": False}),
    ]


@pytest.mark.parametrize("seed", range(4))
async def test_charges_cover_what_is_allocated_and_return_to_zero(site, monkeypatch, seed):
    """Each call alone, and then mixes of them. The first seed takes a sample, and the others all."""
    random, budget, charged = Random(seed), site.service.budget, [0]
    add = budget._add

    def watch(*arguments, **kind):
        add(*arguments, **kind)
        charged[0] = max(charged[0], budget.used_bytes)

    monkeypatch.setattr(budget, "limit_bytes", 1024 * MIB)
    monkeypatch.setattr(budget, "_add", watch)
    calls = [
        raw_call(path, random.choice(list(KEYS.values())), body, "Connection: close")
        for path, body in calls_just_under_the_limits(random)
    ]
    alone = [[call] for call in calls] if seed else []
    for mix in (*alone, *(random.sample(calls, 3) for _ in range(2))):
        client, charged[0] = HostileClient(site.port), 0
        with tracing():
            await asyncio.gather(*map(client.exchange, mix))
            await until(lambda: not budget.used_bytes)
            # A thread lets go of its work a moment after the charge for it. A cycle never would.
            await until(lambda: tracemalloc.get_traced_memory()[0] <= UNCHARGED_BYTES)
            _, peak_bytes = tracemalloc.get_traced_memory()
        told = [calls.index(call) for call in mix], client.endings
        assert client.endings.keys() <= {"200", "400"}, told
        assert peak_bytes <= charged[0] + UNCHARGED_BYTES, told


@pytest.mark.parametrize("site", ["none"], indirect=True)
async def test_stored_responses_give_way_by_last_use_and_only_their_own_tenants(site):
    async def make(name, size_mib):
        tools = [{"type": "web_search", "note": "x" * int(size_mib * MIB)}]
        status, reply = await site.ask(
            name, RESPONSES, {"input": "Hi", "max_output_tokens": 1, "tools": tools}
        )
        assert status == 200, reply
        return f"{RESPONSES}/{reply['id']}"

    other, used, unused = await make("ann", 1), await make("bob", 1), await make("bob", 1)
    for _ in range(30):
        await make("bob", 1)
        assert (await site.ask("bob", used))[0] == 200
    assert [(await site.ask(*one))[0] for one in (("ann", other), ("bob", unused))] == [200, 404]
    memory = (await site.ask("bob", "/engine"))[1]["host_memory"]
    assert memory["budget_bytes"] == BUDGET_BYTES and memory["by_tenant"]["bob"] > 20 * MIB
    status, reply = await site.ask("bob", COMPLETIONS, {"prompt": "x" * 10 * MIB})
    assert status == 413 and "--host-memory-budget" in reply["error"]["message"]


async def test_a_stream_that_nobody_reads_gives_up_its_log_to_another_tenant(engine):
    budget = engine.memory_budget
    scored = {"prompt_logprobs": 20, "max_tokens": 1, "tenant": "bob"}
    async with engine.stream([5] * 500, n=22, **scored) as unread:
        assert budget.by_tenant()["bob"] > 18 * MIB
        with pytest.raises(EngineBusy, match="memory budget"):
            await engine.stream([5] * 500, n=23, wait=False, **scored).__aenter__()
        async with engine.stream([5] * 500, n=16, **scored | {"tenant": "ann"}):
            await until(lambda: budget.used_bytes < 18 * MIB)
        with pytest.raises(EngineBusy, match="memory budget"):
            await anext(unread)
    assert budget.used_bytes == 0
