"""/openapi.json and /docs say what the server does."""

import html
import json
import re

import jsonschema

from ninelives.http.openapi import plain_path
from ninelives.http.routes import ENDPOINTS, REFUSED_PATHS, ROUTES
from tests.http.clients import CHAT, HELLO, connect, post
from tests.http.test_agents import claude_code, codex, said


async def test_the_schema_takes_and_refuses_what_the_server_does(stage):
    document = json.loads(stage.server.get("/openapi.json")[1])
    assert document["paths"].keys() == set(map(plain_path, ROUTES)) - REFUSED_PATHS
    assert all(one["summary"] for methods in document["paths"].values() for one in methods.values())
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    stage.say("</think>Hi")
    async with connect(stage.server) as client:
        for path, fields, is_valid in (
            (CHAT, {"messages": HELLO, "top_p": 1, "stop": None, "novel": 1}, True),
            (CHAT, {"messages": HELLO, "top_p": 0}, False),
            (CHAT, {"messages": HELLO, "stream_options": {"include_usage": 1}, "stream": True}, False),
            (CHAT, {}, False),
            (CHAT, {"messages": [{"content": "Hi"}]}, False),
            (CHAT, {"messages": [{"role": "user", "content": 1}]}, False),
            ("/v1/messages", claude_code(HELLO, "0"), True),
            ("/v1/messages", {"messages": HELLO}, False),
            ("/v1/responses", codex([said("user", "Hi")]), True),
            ("/v1/responses", {"input": "Hi", "tools": [{"name": "untyped"}]}, False),
            ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"n": 0}}, False),
        ):
            schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
            assert validator.is_valid(fields) == is_valid, fields
            assert (await post(client, path, fields)).status == (200 if is_valid else 400), fields


async def test_the_page_needs_nothing_from_elsewhere_and_its_examples_work(stage):
    stage.say("</think>Hi")
    async with connect(stage.server) as client:
        for path in ("/docs", "/redoc", "/openapi.json"):
            assert (await client.head(path)).status == 200
        reply = await client.get("/docs")
        page = await reply.text()
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        for target in re.findall(r'(?:href|src)="([^"]*)"', page):
            assert target in ("openapi.json", "status") or f'id="{target.removeprefix("#")}"' in page
        examples = dict(
            re.findall(r'data-path="([^"]*)">\s*<p>Body.*?<textarea[^>]*>(.*?)<', page, re.DOTALL)
        )
        assert examples.keys() == {*ENDPOINTS, "/invocations"}
        for path, example in examples.items():
            reply = await post(client, path, json.loads(html.unescape(example)))
            if path.endswith(("embeddings", "rerank", "score")):  # the body passes, and the model does not
                assert "This model only generates" in reply.error()["message"], path
            else:
                assert reply.status == 200, path
    status, text = stage.server.get("/docs/oauth2-redirect")
    assert (status, json.loads(text)["error"]["type"]) == (501, "NotImplementedError")
