"""A call goes on at another server from wherever its connection was cut. The oracle is the uncut call."""

import asyncio
import json
from functools import partial

import anthropic
import msgspec
import openai
import pytest
from msgspec.structs import replace

from ninelives.http import relay
from ninelives.router import servers
from tests.faults.harness import frozen
from tests.http.local import meanwhile
from tests.router.asking import HELLO, checked_response, open_sdks
from tests.router.local import SHORT, open_fleet
from tests.support.engines import open_engine, until
from tests.support.tiny import write_tiny
from tests.text.support import PARSERS

# The SDK warns of its completions.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

CUTS = 5  # spread over each reply
ENDLESS = {"model": "m", "prompt": "the", "max_tokens": 1000, "extra_body": {"ignore_eos": True}, "seed": 1}


def open_thinker(folder):
    return open_engine(folder, served_model_name="m", **PARSERS)


@pytest.mark.parametrize("stream", [True, False])
async def test_every_kind_of_call_is_the_same_wherever_it_is_cut(thinker, stream, monkeypatch):
    """Heartbeats come between most tokens, as they take sequence numbers and may start a message."""
    monkeypatch.setattr(relay, "REPORT_INTERVAL_S", 0.005)
    async with (
        open_thinker(thinker) as engine,
        open_fleet([engine] * 2, {"sse_keep_alive_interval": 0.0005}) as front,
        open_sdks(front.url) as sdks,
    ):
        for seed, ask in enumerate(sdks.of_each_kind()):
            whole = await ask(seed, stream)
            size_bytes = max(len(wire.reply) for wire in front.wires)
            for cut in range(CUTS):
                front.cuts.append(size_bytes * cut // CUTS)
                assert await ask(seed, stream) == whole, (ask.__name__, cut)
            for wire in front.wires:
                wire.reply = b""
        resumed = sum(b"Ninelives-Record-Bytes" in call for wire in front.wires for call in wire.calls)
        assert resumed > len(sdks.of_each_kind()) * CUTS // 3


async def test_a_large_plain_reply_goes_on_in_the_middle_of_its_body(thinker):
    body = {"prompt": "the", "max_tokens": 100, "ignore_eos": True, "logprobs": 20, "n": 4, "seed": 1}
    async with open_thinker(thinker) as engine, open_fleet([engine] * 2) as front:
        _, whole = await front.ask("", "/v1/completions", body)
        assert len(json.dumps(whole)) > 2 << 16
        # Not by the bytes on the wire, which hold more reports the slower the machine is.
        front.cuts.append(len(msgspec.json.encode(whole)) - 1000)
        status, again = await front.ask("", "/v1/completions", body)
        assert (status, again["choices"]) == (200, whole["choices"])
        assert await front.metric('calls_moved_total{cause="lost"}') == 1


async def test_an_unseeded_call_keeps_its_seed(thinker):
    """Two servers that go on from one record agree, and two calls do not."""
    body = {"prompt": "the", "max_tokens": 300, "ignore_eos": True, "stream": True, "return_token_ids": True}

    def tokens(text):
        chunks = [json.loads(line.partition("data: ")[2]) for line in text.split("\n\n") if "data: {" in line]
        return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    async with open_thinker(thinker) as engine, open_fleet([engine]) as front:
        front.cuts.append(3000)
        routed = tokens((await front.ask("", "/v1/completions", body))[1])
        reader, writer = await asyncio.open_connection("127.0.0.1", front.wires[0].site.port)
        writer.write(front.wires[0].calls[1])
        rest = tokens((await reader.read()).decode("latin-1"))
        writer.close()
        assert 0 < len(rest) < len(routed) == 300 and rest == routed[-len(rest) :]
        assert tokens((await front.ask("", "/v1/completions", body))[1]) != routed


async def test_a_call_that_has_lost_two_servers_goes_to_no_third(thinker):
    async with (
        open_thinker(thinker) as engine,
        open_fleet([engine] * 3) as front,
        open_sdks(front.url) as sdks,
    ):
        for ask, stream, error in (
            (sdks.chat, False, openai.InternalServerError),
            (sdks.chat, True, openai.APIError),
            (sdks.response, True, openai.APIError),
            (sdks.message, True, anthropic.APIStatusError),
        ):
            before = sum(len(wire.calls) for wire in front.wires)
            front.cuts += [1500, 600] if stream else [0, 0]
            with pytest.raises(error, match="Two servers were lost") as caught:
                await ask(1, stream)
            assert stream or caught.value.response.headers["x-should-retry"] == "false"
            assert sum(len(wire.calls) for wire in front.wires) == before + 2
        assert await front.metric('calls_failed_total{cause="two servers lost"}') == 4


async def test_a_draining_server_hands_over_at_once_however_often(thinker):
    async with (
        open_thinker(thinker) as engine,
        open_fleet([engine] * 4) as front,
        open_sdks(front.url) as sdks,
    ):
        whole = (await sdks.openai.completions.create(**ENDLESS)).choices[0].text
        services, text = [wire.site.service for wire in front.wires], ""
        plain = asyncio.create_task(sdks.openai.completions.create(**ENDLESS))
        async for chunk in await sdks.openai.completions.create(**ENDLESS, stream=True):
            text += chunk.choices[0].text
            if len(services) > 1 and (busy := next((one for one in services if one.calls), None)):
                services.remove(busy)
                busy.draining.set()
                await busy.idle.wait()
        assert text == (await plain).choices[0].text == whole
        assert await front.metric('calls_moved_total{cause="draining"}') >= 3
        assert engine.status().requests["finished"] == 3


async def test_a_server_with_another_model_never_continues_a_call(tmp_path):
    flags = {"served_model_name": "m", "max_model_len": 1024}
    folders = [write_tiny(tmp_path / str(seed), seed=seed, max_position_embeddings=1024) for seed in (0, 1)]
    async with (
        open_engine(folders[0], **flags) as first,
        open_engine(folders[1], **flags) as second,
        open_fleet([first, second], wait_timeout_s=1) as front,
        open_sdks(front.url) as sdks,
    ):
        options = {"max_tokens": 1000, "ignore_eos": True, "seed": 1}
        texts = [(await engine.generate("the", **options)).text for engine in (first, second)]
        services = [wire.site.service for wire in front.wires]

        async def ask(disturb):
            chunks = await sdks.openai.completions.create(**ENDLESS, stream=True)
            own = next(index for index, wire in enumerate(front.wires) if wire.calls)
            disturb(services[own])
            try:
                return own, "".join([chunk.choices[0].text async for chunk in chunks])
            finally:
                assert not front.wires[1 - own].calls
                front.wires[own].calls.clear()
                services[own].draining.clear()
                await until(lambda: len(front.service.servers.ready) == 2)

        own, text = await ask(lambda service: service.draining.set())
        assert text == texts[own]  # it had nowhere to go, so it stayed
        front.cuts.append(20_000)
        with pytest.raises(openai.APIError, match="No server with this call's model"):
            await ask(lambda service: service.draining.set())


async def test_with_no_server_calls_wait_under_keep_alives_and_then_get_their_own_answer(thinker):
    async with (
        open_thinker(thinker) as engine,
        open_fleet([engine], sse_keep_alive_interval=0.01) as front,
        open_sdks(front.url) as sdks,
    ):
        wanted = [await ask(1, stream) for ask in sdks.of_each_api() for stream in (True, False)]
        service = front.wires[0].site.service
        service.loaded = None
        await until(lambda: not front.service.servers.ready)
        assert [(await front.ask("", path))[0] for path in ("/health", "/ready")] == [200, 503]
        calls = asyncio.gather(*(ask(1, stream) for ask in sdks.of_each_api() for stream in (True, False)))
        bad = await sdks.openai.chat.completions.create(model="m", messages=HELLO, n=0, stream=True)
        async with front.session.post("/v1/completions", json={"prompt": "a", "stream": True}) as raw:
            assert await raw.content.readexactly(28) == b": keep-alive\n\n" * 2
            await until(lambda: front.service.waiting == 10)
            service.loaded = engine
            assert (await raw.read()).endswith(b"data: [DONE]\n\n")
        assert await calls == wanted
        with pytest.raises(openai.APIError, match="Invalid n"):
            await anext(bad)


async def test_a_response_takes_its_history_along_and_is_stored_only_where_it_ends(thinker):
    async with (
        open_thinker(thinker) as engine,
        open_fleet([engine] * 2, {"state_dir": "none"}) as front,
        open_sdks(front.url) as sdks,
    ):
        create = partial(sdks.openai.responses.create, model="m", extra_body={"seed": 1, "ignore_eos": True})
        first = await create(input="Hello", max_output_tokens=20)
        home, other = sorted(front.wires, key=lambda wire: not wire.calls)
        ask = partial(create, input="More", previous_response_id=first.id, max_output_tokens=600)
        whole, stream = await ask(), await ask(stream=True)
        events = [await anext(stream) for _ in range(9)]
        home.site.service.draining.set()
        moved = checked_response(events + [event async for event in stream])
        assert moved.usage.input_tokens == whole.usage.input_tokens
        assert [item.content for item in moved.output] == [item.content for item in whole.output]
        path = f"/v1/responses/{moved.id}"
        assert [(await wire.site.ask("", path))[0] for wire in (home, other)] == [404, 200]


@pytest.mark.parametrize("stream", [True, False])
async def test_an_engine_that_ends_is_a_lost_server(thinker, stream):
    async with (
        open_engine(thinker, served_model_name="m", calm=False, warm_spare=False, **PARSERS) as ending,
        open_thinker(thinker) as engine,
        open_fleet([ending, engine]) as front,
        open_sdks(front.url) as sdks,
    ):
        wanted = [await ask(1, stream) for ask in sdks.of_each_api()]
        other = front.wires[1].site.service
        other.loaded = None
        await until(lambda: len(front.service.servers.ready) == 1)
        with frozen(ending.status().workers[0].pid):
            calls = asyncio.gather(*(ask(1, stream) for ask in sdks.of_each_api()))
            await until(lambda: len(ending.open_requests()) == 5)
            other.loaded = engine
            ending._tree.close()
        assert await calls == wanted
        assert await front.metric('calls_moved_total{cause="lost"}') == 4


async def test_a_call_waits_if_the_engine_of_the_only_server_has_just_ended(tiny, monkeypatch):
    monkeypatch.setattr(servers, "PROBE_INTERVAL_S", 1000)
    async with (
        open_engine(tiny, calm=False, warm_spare=False) as ending,
        open_engine(tiny) as engine,
        open_fleet([ending]) as front,
    ):
        ending._tree.close()
        async with meanwhile(front.ask("", "/v1/completions", SHORT)) as asking:
            await until(lambda: asking.done() or not front.service.servers.ready)
            front.wires[0].site.service.loaded = engine
            assert (await asking)[0] == 200


async def test_a_call_that_has_lost_a_server_goes_only_to_one_that_has_answered_since(tiny):
    """Or two servers that go with one machine would count as two that the call has killed."""
    async with open_engine(tiny) as engine, open_fleet([engine] * 2) as front:
        for wire in front.wires:
            wire.answers_probes.clear()
        await until(lambda: all(wire.held_probes for wire in front.wires))
        front.cuts.append(0)
        async with meanwhile(front.ask("", "/v1/completions", SHORT)) as asking:
            await until(lambda: asking.done() or front.service.waiting)
            assert sum(len(wire.calls) for wire in front.wires) == 1
            front.wires[0].answers_probes.set()
            assert (await asking)[0] == 200


async def test_a_call_that_one_server_refuses_to_continue_goes_to_another(thinker):
    async with (
        open_thinker(thinker) as engine,
        open_engine(thinker, served_model_name="other", **PARSERS) as renamed,
        open_fleet([engine, renamed]) as front,
        open_sdks(front.url) as sdks,
    ):
        home, other = front.wires
        other.is_down = True
        await until(lambda: len(front.service.servers.ready) == 1)
        whole = (await sdks.openai.completions.create(**ENDLESS)).choices[0].text
        with frozen(engine.status().workers[0].pid):
            chunks = await sdks.openai.completions.create(**ENDLESS, stream=True)
            home.site.service.draining.set()
            await home.site.service.idle.wait()
        other.is_down = False
        await until(lambda: b" 404 " in other.reply)
        home.site.service.draining.clear()
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == whole


async def test_a_plain_reply_begins_only_with_its_body(tiny):
    """Another server's reply may have another length, as it has here by a setting."""
    async with open_engine(tiny) as engine, open_fleet([engine]) as front:
        (wire,) = front.wires
        service = wire.site.service
        detailed = replace(service.settings, enable_prompt_tokens_details=True)
        wire.cut_before, wire.on_cut = b'{"id"', partial(setattr, service, "settings", detailed)
        status, reply = await front.ask("", "/v1/completions", SHORT)
        assert (status, reply["usage"]["prompt_tokens_details"]) == (200, {"cached_tokens": 0})
