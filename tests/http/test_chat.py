"""Thinking and tools over chat, through the official `openai` package and a scripted worker."""

import json

import openai
import pytest

from tests.http.clients import CHAT, COMPLETIONS, HELLO, connect, post
from tests.http.stage import WEATHER, call

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
TWO_CALLS = f"Two cities.\n</think>\n\nLooking.\n\n{call('weather', city='Oslo', days=3)}\n"
TWO_CALLS += call("weather", city="123")


def calls_of(message):
    return [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls]


def test_a_tool_loop_runs_through_the_sdk_stream(stage):
    def turn(messages):
        with stage.openai.chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
            kinds = [event.type for event in stream]
            return stream.get_final_completion().choices[0], kinds

    schema = WEATHER | {"additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}]
    stage.say(TWO_CALLS, "Both are in.\n</think>\n\nRain, then sun.")
    first, kinds = turn(HELLO)
    assert (first.finish_reason, first.message.content.strip()) == ("tool_calls", "Looking.")
    assert first.message.reasoning == first.message.reasoning_content == "Two cities.\n"
    assert calls_of(first.message) == [("weather", {"city": "Oslo", "days": 3}), ("weather", {"city": "123"})]
    assert kinds.count("tool_calls.function.arguments.done") == 2
    oslo, other = (one.id for one in first.message.tool_calls)
    assert oslo != other and oslo.count("chatcmpl-tool-") == 1

    results = [
        {"role": "tool", "tool_call_id": other, "content": "sun"},
        {"role": "tool", "tool_call_id": oslo, "content": "rain"},
    ]
    second, _ = turn([*HELLO, first.message.to_dict(), *results])
    assert (second.finish_reason, second.message.content) == ("stop", "Rain, then sun.")
    assert stage.turns()[1:-1] == [
        "assistant:(Two cities.)Looking.[weather city=Oslo days=3][weather city=123]",
        "tool:rain",
        "tool:sun",
    ]


def test_a_plain_reply_is_the_folded_stream_and_keeps_its_null_keys(stage):
    stage.say(TWO_CALLS)
    ask = {"model": "m", "messages": HELLO, "tools": TOOLS}
    plain = stage.openai.chat.completions.create(**ask)
    openai.types.chat.ChatCompletion.model_validate(plain.to_dict())
    deltas = [one.choices[0].delta for one in stage.openai.chat.completions.create(stream=True, **ask)]
    message = plain.choices[0].message
    assert "".join(one.content or "" for one in deltas) == message.content == "\n\nLooking."
    assert "".join(getattr(one, "reasoning", "") for one in deltas) == message.reasoning
    for index, whole in enumerate(message.tool_calls):
        first, *rest = [piece for one in deltas for piece in one.tool_calls or () if piece.index == index]
        assert (first.type, first.function.name) == ("function", "weather")
        assert all(piece.id is piece.function.name is None for piece in rest)
        assert "".join(piece.function.arguments for piece in (first, *rest)) == whole.function.arguments
    assert plain.usage.completion_tokens == len(stage.encode(TWO_CALLS)) + 1
    thought = len(stage.encode("Two cities.\n"))
    assert plain.usage.completion_tokens_details.reasoning_tokens == thought + 1  # with its closing marker
    assert {"prompt_logprobs", "prompt_token_ids", "kv_transfer_params"} <= plain.to_dict().keys()
    assert {"stop_reason", "token_ids"} <= plain.choices[0].to_dict().keys()


def test_arguments_arrive_before_the_call_is_over(stage):
    stage.say("</think>" + call("weather", city="x" * 200))
    ask = {"model": "m", "messages": HELLO, "tools": TOOLS, "stream": True}
    with stage.steps(100), stage.openai.chat.completions.create(**ask) as chunks:
        arguments = ""
        while "xxx" not in arguments:
            arguments += "".join(
                one.function.arguments for one in next(chunks).choices[0].delta.tool_calls or ()
            )


def test_a_call_alone_has_no_content_and_a_named_one_stops(stage):
    stage.say("</think>\n\n" + call("weather", city="Oslo"))
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, reason in (("auto", "tool_calls"), ("required", "tool_calls"), (named, "stop")):
        ask = {"model": "m", "messages": HELLO, "tools": TOOLS, "tool_choice": choice}
        (plain,) = stage.openai.chat.completions.create(**ask).choices
        *_, last = stage.openai.chat.completions.create(stream=True, **ask)
        assert plain.finish_reason == last.choices[0].finish_reason == reason
        assert (plain.message.content, calls_of(plain.message)) == (None, [("weather", {"city": "Oslo"})])


def test_thinking_can_be_turned_off_or_hidden(stage):
    stage.say("Hm.</think>Yes.", "Yes.")
    ask = {"model": "m", "messages": HELLO}
    hidden = stage.openai.chat.completions.create(extra_body={"include_reasoning": False}, **ask)
    off = stage.openai.chat.completions.create(reasoning_effort="none", **ask)
    assert stage.prompt().endswith("<think>\n\n</think>\n\n")
    for message in (hidden.choices[0].message, off.choices[0].message):
        assert (message.content, message.reasoning, message.tool_calls) == ("Yes.", None, [])


def test_a_failure_in_a_stream_is_the_clients_own_error(stage):
    stage.say("Hm", then_fail=True)
    with pytest.raises(openai.APIError, match="non-finite"):
        list(stage.openai.chat.completions.create(model="m", messages=HELLO, stream=True))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": {"type": "unheard of"}}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "guided_regex"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
    ],
)
async def test_a_refusal_names_the_field_that_the_client_sent(stage, fields, param):
    async with connect(stage.server) as client:
        error = (await post(client, CHAT, {"messages": HELLO, "stream": True} | fields)).error()
    assert (error["code"], error["param"]) == (400, param)
    assert param in error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_sample_echoes_its_own_prompt_of_token_ids_short_or_long(stage, stream):
    stage.say("!")
    prompts = ["Short", "x" * 3000]
    body = {"prompt": [*map(stage.encode, prompts)], "n": 2, "echo": True, "stream": stream}
    async with connect(stage.server) as client:
        reply = await post(client, COMPLETIONS, body)
    parts = [
        choice for chunk in (reply.chunks() if stream else [reply.json()]) for choice in chunk["choices"]
    ]
    texts = ["".join(part["text"] for part in parts if part["index"] == index) for index in range(4)]
    assert texts == [prompt + "!" for prompt in prompts for _ in range(2)]
