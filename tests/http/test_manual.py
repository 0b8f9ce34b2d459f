"""/openapi.json, /docs and docs/api.md say what the server does."""

import html
import json
import re
from pathlib import Path

import jsonschema

from ninelives.http import body, tokens
from ninelives.http.fields import REFUSED_FIELDS
from ninelives.http.responses import store
from ninelives.http.routes import ENDPOINTS, OPEN_PATHS, REFUSED_PATHS, ROUTES
from ninelives.lifecycle import options
from ninelives.lifecycle.supervisor import MAX_HELD_VALUES
from ninelives.text.history import MAX_MESSAGES, MAX_PARSED_MARKS
from tests.http.clients import CHAT, HELLO, connect, post
from tests.http.test_agents import claude_code, codex, said

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def table(title):
    lines = [line for line in section(title).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_routes_refused_fields_and_limits_match_the_code():
    assert sorted(row[:2] for row in table("Routes")) == sorted(
        [f"`{route.method} {route.path}`", "no" if route.path in OPEN_PATHS else "yes"] for route in ROUTES
    )
    listed = section("Refused fields").split("\n\n")[0]
    assert tuple(re.findall(r"`(\w+)`", listed)) == REFUSED_FIELDS
    stated = [re.match(r"(\d+)( MiB)?", row[1]) for row in table("Limits")]
    assert [int(limit[1]) << (20 if limit[2] else 0) for limit in stated if limit] == [
        body.MAX_BODY_BYTES,
        body.READ_TIMEOUT_S,
        body.MAX_BUFFERED_BYTES,
        body.MAX_DEPTH,
        body.MAX_OBJECTS,
        body.MAX_VALUES,
        body.MAX_BARE_BYTES,
        MAX_MESSAGES,
        MAX_PARSED_MARKS,
        options.MAX_BATCH_SIZE,
        options.MAX_CHOICES,
        options.MAX_LOGPROB_VALUES,
        MAX_HELD_VALUES,
        tokens.MAX_SPELLED_TOKENS,
        store.MAX_RESPONSES,
        store.MAX_STORED_BYTES,
        store.MAX_CONVERSATION_BYTES,
    ]


async def test_the_schema_takes_and_refuses_what_the_server_does(stage):
    document = json.loads(stage.server.get("/openapi.json")[1])
    assert document["paths"].keys() == {route.path for route in ROUTES} - REFUSED_PATHS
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
            assert (await post(client, path, json.loads(html.unescape(example)))).status == 200, path
    status, text = stage.server.get("/docs/oauth2-redirect")
    assert (status, json.loads(text)["error"]["type"]) == (501, "NotImplementedError")
