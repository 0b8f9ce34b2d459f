"""/v1/messages, through the official `anthropic` package and a scripted worker."""

import anthropic
import pytest

from ninelives.http.anthropic.request import MessagesBody
from tests.http.clients import HELLO, connect, post
from tests.http.stage import CONTEXT, WEATHER, call

TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": WEATHER}]
ASK = {"model": "m", "max_tokens": 32_000, "messages": HELLO}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def streamed(stage, **fields):
    with stage.anthropic.messages.stream(**ASK | fields) as stream:
        return stream.get_final_message()


def without_ids(message):
    blocks = [one.model_dump(exclude={"id"}, exclude_none=True) for one in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def test_a_tool_loop_runs_through_the_sdk_stream(stage):
    calls = call("weather", city="Oslo", days=3) + "\n" + call("weather", city="東京")
    stage.say(f"Two cities.</think>Looking.\n\n{calls}")
    first = streamed(stage, tools=TOOLS)
    assert without_ids(first)[:2] == (
        [
            {"type": "thinking", "thinking": "Two cities.", "signature": "unsigned"},
            {"type": "text", "text": "Looking."},
            {"type": "tool_use", "name": "weather", "input": {"city": "Oslo", "days": 3}},
            {"type": "tool_use", "name": "weather", "input": {"city": "東京"}},
        ],
        "tool_use",
    )
    assert without_ids(stage.anthropic.messages.create(**ASK, tools=TOOLS)) == without_ids(first)

    stage.say("</think>Rain.")
    results = [
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": "no", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": first.content[2].id,
            "content": [{"type": "text", "text": "rain"}],
        },
    ]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = streamed(stage, tools=TOOLS, messages=history)
    assert without_ids(second)[:2] == ([{"type": "text", "text": "Rain."}], "end_turn")
    assert stage.turns()[1:-1] == [
        "assistant:(Two cities.)Looking.[weather city=Oslo days=3][weather city=東京]",
        "tool:rain",
        "tool:Error: no",
    ]
    usage = second.usage
    count = stage.anthropic.messages.count_tokens(model="m", messages=history, tools=TOOLS).input_tokens
    assert count == len(stage.encode(stage.prompt())) == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.cache_read_input_tokens > 100


def test_text_after_a_call_is_a_block_of_its_own(stage):
    stage.say(f"</think>Looking.{call('weather', city='Oslo')}\nOne moment.")
    message = streamed(stage, tools=TOOLS)
    assert [block.type for block in message.content] == ["text", "tool_use", "text"]
    assert (message.content[2].text, message.stop_reason) == ("\nOne moment.", "tool_use")
    assert without_ids(stage.anthropic.messages.create(**ASK, tools=TOOLS)) == without_ids(message)


def test_the_ending_says_why(stage):
    stage.say("</think>One. Two.")
    for fields, text, reason, sequence in (
        ({"stop_sequences": [" Tw"]}, "One.", "stop_sequence", " Tw"),
        ({"max_tokens": 2}, "O", "max_tokens", None),
    ):
        message = streamed(stage, **fields)
        assert message.content[0].text.startswith(text) and "Tw" not in message.content[0].text
        assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
        assert without_ids(stage.anthropic.messages.create(**ASK | fields)) == without_ids(message)


def test_a_final_assistant_message_is_continued(stage):
    stage.say(" Paris")
    message = streamed(stage, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert stage.prompt().endswith("assistant:It is")
    assert message.content[0].text == " Paris"


def test_thinking_is_turned_off_or_hidden(stage):
    stage.say("Yes.", "Hm.</think>Yes.")
    for thinking, kinds, ending in (
        ({"type": "disabled"}, ["text"], "</think>\n\n"),
        ({"type": "enabled", "budget_tokens": 1024, "display": "omitted"}, ["thinking", "text"], "<think>\n"),
    ):
        message = streamed(stage, thinking=thinking, output_config={"effort": "max"})
        assert ([block.type for block in message.content], message.content[-1].text) == (kinds, "Yes.")
        assert "Hm" not in message.model_dump_json()
        assert stage.prompt().endswith(ending)


async def test_a_waiting_stream_is_started_and_then_pinged(stage):
    stage.say("</think>Hi")
    async with connect(stage.server) as client:
        with stage.steps(0):
            reply = await client.post("/v1/messages", json=ASK | {"stream": True})
            frames = [await reply.content.readuntil(b"\n\n") for _ in range(3)]
        frames += (await reply.content.read()).split(b"\n\n")[:-1]
    names = [frame.split(b"\n")[0].removeprefix(b"event: ").decode() for frame in frames]
    assert names[:3] == ["message_start", "ping", "ping"]
    assert names.count("message_start") == 1
    assert [name for name in names if name != "ping"][-3:] == [
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_errors_arrive_in_anthropics_shape(stage, stream):
    def user(*blocks):
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    too_long = rf"prompt is too long: \d+ tokens > {CONTEXT} maximum"
    for fields, status, kind, words in (
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"max_tokens": 0}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": [""]}, 400, "invalid_request_error", "stop_sequences"),
        (
            {"messages": [{"role": "robot", "content": ""}]},
            400,
            "invalid_request_error",
            r"messages\[0\].role",
        ),
        (user(IMAGE), 400, "invalid_request_error", "'image'"),
        (user({"type": "text", "text": "x" * CONTEXT}), 400, "invalid_request_error", too_long),
    ):
        with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
            stage.anthropic.messages.create(**ASK | fields, stream=stream)
        anthropic.types.ErrorResponse.model_validate(refusal.value.body)
        assert (refusal.value.status_code, refusal.value.body["error"]["type"]) == (status, kind)


def test_a_failure_in_a_stream_is_an_error_event(stage):
    stage.say("Hm", then_fail=True)
    with pytest.raises(anthropic.APIStatusError, match="non-finite") as failure:
        streamed(stage)
    assert failure.value.body["error"]["type"] == "api_error"


async def test_a_prompt_past_the_context_is_still_counted(stage):
    body = {"messages": [{"role": "user", "content": "x" * 2 * CONTEXT}]}
    async with connect(stage.server) as client:
        count = (await post(client, "/v1/messages/count_tokens", body)).json()["input_tokens"]
    assert 2 * CONTEXT < count < 2 * CONTEXT + 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_with_broken_arguments_is_text_and_not_a_call_without_any(stage, stream):
    def ask(**fields):
        fields |= {"tools": TOOLS}
        return without_ids(
            streamed(stage, **fields) if stream else stage.anthropic.messages.create(**ASK | fields)
        )

    broken = '<tool_call>{"name": "weather", "arguments": {"city": Oslo}}</tool_call>'
    text = {"type": "text", "text": 'weather({"city": Oslo})'}
    bare = {"type": "tool_use", "name": "weather", "input": {}}
    stage.say(
        f"</think>{broken}", f"</think>{broken}{call('weather')}", f"</think>{call('weather', city='Oslo')}"
    )
    assert ask()[:2] == ([text], "end_turn")
    assert ask()[:2] == ([text, bare], "tool_use")
    assert [block["type"] for block in ask(stop_sequences=["slo"])[0]] == ["text"]
    most = len(stage.encode(f"</think>{call('weather', city='Oslo')}".partition("slo")[0]))
    assert ask(max_tokens=most)[:2] == ([bare], "max_tokens")


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({}, {}),
    ],
)
def test_thinking_invents_no_effort_and_an_effort_leaves_thinking_to_the_template(fields, variables):
    options = MessagesBody.read(ASK | fields).chat({})[1]
    assert (options.get("reasoning_effort"), options["chat_template_kwargs"]) == (None, variables)
