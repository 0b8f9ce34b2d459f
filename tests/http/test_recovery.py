"""Streams with a JSON schema, on each API at once, through a worker that is killed under them."""

import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.http.clients import HELLO
from tests.http.stage import Stage

SCHEMA = {
    "type": "object",
    "properties": {"words": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{6}$"}}},
    "required": ["words"],
    "additionalProperties": False,
}
SCHEMA["properties"]["words"] |= {"minItems": 8, "maxItems": 8}
SEEDED = {"seed": 7, "temperature": 1.0, "chat_template_kwargs": {"enable_thinking": False}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}


def chat(stage):
    ask = {"model": "m", "messages": HELLO, "response_format": FORMAT, "extra_body": SEEDED}
    with stage.openai.chat.completions.stream(**ask) as stream:
        yield from (event.delta for event in stream if event.type == "content.delta")


def completions(stage):
    ask = {"model": "m", "prompt": "Once", "max_tokens": 999, "extra_body": SEEDED | {"guided_json": SCHEMA}}
    yield from (chunk.choices[0].text for chunk in stage.openai.completions.create(stream=True, **ask))


def responses(stage):
    text = {"format": {"type": "json_schema", "name": "words", "schema": SCHEMA}}
    with stage.openai.responses.stream(model="m", input="Hello", text=text, extra_body=SEEDED) as stream:
        yield from (event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().status == "completed"


def messages(stage):
    ask = {"model": "m", "messages": HELLO, "max_tokens": 999, "extra_body": SEEDED}
    output = {"format": {"type": "json_schema", "schema": SCHEMA}}
    with stage.anthropic.messages.stream(output_config=output, **ask) as stream:
        yield from stream.text_stream
        assert stream.get_final_message().stop_reason == "end_turn"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the package says so of completions
def test_a_stream_with_a_schema_survives_a_killed_worker_on_each_api(tmp_path):
    apis = (chat, completions, responses, messages)
    with (
        Stage(tmp_path).serve("--no-warm-spare", calm=False) as stage,
        ThreadPoolExecutor(len(apis)) as threads,
    ):
        server, texts = stage.server, dict.fromkeys(apis, "")
        expected = {api: "".join(api(stage)) for api in apis}
        for text in expected.values():
            jsonschema.validate(json.loads(text), SCHEMA)

        def read(api):
            for text in api(stage):
                texts[api] += text

        with stage.steps(0) as allow:
            readers = [threads.submit(read, api) for api in apis]
            server.wait_for(
                lambda: sum(map(server.status()["requests"].get, ("queued", "running"))) == len(apis)
            )
            steps = itertools.count(1)  # one at a time, since grammars compile meanwhile
            server.wait_for(lambda: all(len(text) > 20 for text in texts.values()) or allow(next(steps)))
            assert not any(reader.done() for reader in readers)
            os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
        for reader in readers:
            reader.result()
        assert texts == expected
        assert (server.status()["worker_restarts"], server.status()["requests_resumed"]) == (1, len(apis))
