"""Headers, settings, and the routes for token ids, on a real engine in this process."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestClient, TestServer

from ninelives.config.server_settings import ServerSettings
from ninelives.http.app import make_app
from ninelives.http.service import Service
from tests.http.clients import CHAT, COMPLETIONS, HELLO, JSON, post
from tests.http.stage import Stage
from tests.support.engines import open_engine

GENERATE, RESPONSES = "/inference/v1/generate", "/v1/responses"
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    GENERATE: {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
}
ENDLESS = {"input": "Hi", "ignore_eos": True, "background": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("thinker")).folder


@asynccontextmanager
async def serving(engine, **settings):
    service = Service(ServerSettings(**settings))
    service.loaded = engine
    async with TestClient(TestServer(make_app(service))) as client:
        client.service = service
        yield client


async def check_headers_reach_the_engine_on_every_protocol(engine, monkeypatch):
    seen = {}
    for name in ("stream", "stream_chat"):

        def spy(engine, prompt, *, real=getattr(engine, name).__func__, **options):  # noqa: B008
            seen.clear()
            seen.update(options)
            return real(engine, prompt, **options)

        monkeypatch.setattr(type(engine), name, spy)
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "a=b"}
    headers = {
        "X-Request-Id": "mine",
        "X-Session-ID": "s",
        "X-Vllm-Priority": "-3",
        "X-data-parallel-rank": "0",
    }
    expected = {"request_id": "mine", "session_id": "s", "priority": -3, "data_parallel_rank": 0}
    async with serving(engine, enable_request_id_headers=True) as client:
        ids = []
        for path, body in BODIES.items():
            reply = await post(client, path, body | {"cache_salt": "salt"}, JSON | headers | trace)
            assert (expected | {"trace_headers": trace, "cache_salt": "salt"}).items() <= seen.items(), path
            assert reply.headers["X-Request-Id"] == "mine"
            ids.append(reply.json().get("id") or reply.json()["request_id"])
            reply = await post(client, path, body | {"stream": True})
            assert reply.headers["X-Request-Id"] == seen["request_id"] != "mine"
            for name, value in (
                ("X-data-parallel-rank", "1"),
                ("X-Vllm-Priority", "soon"),
                ("X-Vllm-Priority", "9" * 19),
                ("X-Request-Id", "x" * 1025),
            ):
                reply = await post(client, path, body, JSON | {name: value})
                assert reply.status == 400 and name in reply.json()["error"]["message"]
        del ids[2]
        assert ids == ["chatcmpl-mine", "cmpl-mine", "msg_mine", "generate-tokens-mine"]
        reply = await post(client, CHAT, BODIES[CHAT] | {"request_id": "a\r\nForged: 1"})
        assert "Forged" not in str(reply.headers) and reply.json()["id"] == "chatcmpl-a\r\nForged: 1"


async def check_settings_shape_the_reply(engine):
    for name, other in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        async with serving(engine, reasoning_fields=name, enable_force_include_usage=True) as client:
            body = BODIES[CHAT] | {"allowed_token_ids": [70]}
            reply = await post(client, CHAT, body)
            message = reply.json()["choices"][0]["message"]
            assert message[name] and other not in message and "X-Request-Id" not in reply.headers
            _, *chunks, last = (await post(client, CHAT, body | {"stream": True})).chunks()
            assert {key for chunk in chunks for key in chunk["choices"][0]["delta"]} == {name}
            assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)


async def check_a_rendered_call_generates_the_same_tokens(engine):
    sampled = {"seed": 4, "temperature": 0.8, "n": 2, "max_tokens": 12, "cache_salt": "salt", "priority": 2}
    sampled |= {"return_token_ids": True, "guided_regex": "[a-f]{20}", "thinking_token_budget": 3}
    async with serving(engine) as client:
        for path, own in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": ["Once", "Hello"]})):
            direct = (await post(client, path, sampled | own)).json()["choices"]
            finished = engine.status().requests["finished"]
            rendered = (await post(client, path + "/render", sampled | own)).json()
            assert engine.status().requests["finished"] == finished
            made = []
            for body in [rendered] if path == CHAT else rendered:
                assert (body["cache_salt"], body["priority"]) == ("salt", 2)
                made += (await post(client, GENERATE, body)).json()["choices"]
            assert [one["token_ids"] for one in made] == [one["token_ids"] for one in direct]
        echoed = {"prompt": "Once", "echo": True, "logprobs": 1, "stream": True, "max_tokens": 1}
        (body,) = (await post(client, COMPLETIONS + "/render", echoed)).json()
        assert (await post(client, GENERATE, body)).status == 200
        body = {
            "token_ids": [5, 6],
            "sampling_params": {"seed": 1, "max_tokens": 5, "logprobs": 1, "novel": 1},
        }
        (plain,) = (await post(client, GENERATE, body)).json()["choices"]
        parts = [
            one["choices"][0] for one in (await post(client, GENERATE, body | {"stream": True})).chunks()
        ]
        assert [token for part in parts for token in part["token_ids"]] == plain["token_ids"]
        assert [one["token"] for one in plain["logprobs"]["content"]] == [
            f"token_id:{i}" for i in plain["token_ids"]
        ]


async def check_invocations_go_by_the_bodys_shape(engine):
    async with serving(engine) as client:
        for path, kind in (
            (CHAT, "chat.completion"),
            (COMPLETIONS, "text_completion"),
            (RESPONSES, "response"),
        ):
            assert (await post(client, "/invocations", BODIES[path])).json()["object"] == kind
        assert (await post(client, "/invocations", BODIES[GENERATE])).json()["choices"][0]["token_ids"]
        assert (await post(client, "/invocations", {"text": "Hi"})).error()["code"] == 400


async def check_a_drain_waits_for_background_work(engine):
    async with serving(engine) as client:
        name = (await post(client, RESPONSES, ENDLESS)).json()["id"]
        client.service.draining.set()
        assert (await post(client, RESPONSES, ENDLESS)).status == 503
        assert not client.service.idle.is_set()
        assert (await (await client.post(f"{RESPONSES}/{name}/cancel")).json())["status"] == "cancelled"
        await asyncio.wait_for(client.service.idle.wait(), 60)


async def test_the_plumbing_of_every_protocol(folder, monkeypatch):
    """An engine belongs to one test's loop and takes seconds to start, so these share one."""
    async with open_engine(folder, reasoning_parser="qwen3") as engine:
        await check_settings_shape_the_reply(engine)
        await check_a_rendered_call_generates_the_same_tokens(engine)
        await check_invocations_go_by_the_bodys_shape(engine)
        await check_a_drain_waits_for_background_work(engine)
        await check_headers_reach_the_engine_on_every_protocol(engine, monkeypatch)
