"""/v1/responses, through the official `openai` package and a scripted worker."""

import json

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from ninelives.http.responses.tools import CustomInput
from ninelives.lifecycle.options import MAX_TOKENIZED
from ninelives.text.history import MAX_MESSAGES
from tests.http.stage import CONTEXT, WEATHER, call

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
ASK = {"model": "m", "input": "Hello"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def streamed(stage, **fields):
    """The final response and its events, each checked against the package's own types."""
    with stage.openai.responses.stream(**ASK | fields) as stream:
        events = list(stream)
        final = (
            events[-1].response if events[-1].type == "response.incomplete" else stream.get_final_response()
        )
    assert events[-1].type == f"response.{final.status}"
    for event in events:
        EVENT.validate_python(event.to_dict(warnings=False))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    unfit_to_run = ("custom_tool_call", "incomplete")
    assert done == [item.id for item in final.output if (item.type, item.status) != unfit_to_run]
    return final, events


def without_ids(response):
    def plain(item):
        own = item.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False)
        return json.dumps(own, sort_keys=True)

    return [plain(item) for item in response.output], response.status, response.usage.output_tokens


def wait_for_end(stage, response_id):
    def ended():
        response = stage.openai.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return stage.server.wait_for(ended)


def test_a_tool_loop_runs_through_the_sdk_stream_and_the_store(stage):
    stage.say(f"Forecast.</think>Looking.\n\n{call('weather', city='Oslo', days=3)}")
    first, events = streamed(stage, tools=TOOLS, instructions="Be brief.", metadata={"a": "b"})
    reasoning, _, asked = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Forecast.", "Looking.")
    assert (asked.name, json.loads(asked.arguments)) == ("weather", {"city": "Oslo", "days": 3})
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == asked.arguments
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    plain = stage.openai.responses.create(**ASK, tools=TOOLS)
    Response.model_validate(plain.to_dict())
    assert without_ids(plain) == without_ids(first)
    stored = stage.openai.responses.retrieve(first.id)
    assert (stored.output[2].call_id, stored.metadata) == (asked.call_id, {"a": "b"})

    stage.say("</think>Rain.")
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "rain"}
    second, _ = streamed(stage, tools=TOOLS, input=[result], previous_response_id=first.id)
    from_store = stage.prompt()
    assert second.output_text == "Rain."
    turns = ["user:Hello", "assistant:(Forecast.)Looking.[weather city=Oslo days=3]", "tool:rain"]
    assert stage.turns()[:-1] == turns
    history = [{"role": "user", "content": "Hello"}, *stored.output, result]
    assert streamed(stage, tools=TOOLS, input=history)[0].usage.input_tokens_details.cached_tokens > 0
    assert stage.prompt() == from_store

    stage.openai.responses.delete(first.id)
    streamed(stage, input="More", previous_response_id=second.id)
    assert stage.turns()[:-1] == [*turns, "assistant:Rain.", "user:More"]


def test_a_tool_choice_reaches_into_namespaces_and_custom_tools(stage):
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS},
        {"type": "custom", "name": "note"},
    ]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "sky"}]}
    stage.say("</think>\n\n" + call("sky__weather", city="Oslo"), "</think>\n\n" + call("note", input="a\nb"))
    (first,) = streamed(stage, tools=tools, tool_choice=allowed)[0].output
    (second,) = streamed(stage, tools=tools, tool_choice={"type": "custom", "name": "note"})[0].output
    assert (first.namespace, first.name, second.type, second.input) == (
        "sky",
        "weather",
        "custom_tool_call",
        "a\nb",
    )


def test_a_call_that_a_stop_string_cuts_is_incomplete(stage):
    stage.say("</think>" + call("weather", city="Oslo and Bergen"))
    response, _ = streamed(stage, tools=TOOLS, extra_body={"stop": " and"})
    assert (response.output[-1].arguments, response.output[-1].status) == ('{"city": "Oslo', "incomplete")


def test_a_cut_custom_call_is_incomplete_whatever_follows_it(stage):
    stage.say(f"</think>{call('note', input='a')}Then:{call('note', input='b and c')}")
    response, _ = streamed(stage, tools=[{"type": "custom", "name": "note"}], extra_body={"stop": " and"})
    whole, cut, _ = response.output
    assert (whole.status, cut.status, cut.input) == ("completed", "incomplete", "b")
    assert response.output_text == "Then:"


def test_a_cut_answer_is_incomplete_and_an_empty_one_is_a_message(stage):
    stage.say("</think>One. Two.")
    cut, _ = streamed(stage, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output[-1].status == "incomplete"
    stage.say("Hm.</think>")
    empty, _ = streamed(stage)
    assert ([item.type for item in empty.output], empty.output[1].content[0].text) == (
        ["reasoning", "message"],
        "",
    )


def test_logprobs_cover_the_answer_and_not_the_thinking(stage):
    stage.say("Hm.</think>Yes")
    for response in (
        streamed(stage, top_logprobs=1)[0],
        stage.openai.responses.create(**ASK, top_logprobs=1),
    ):
        scored = response.output[1].content[0].logprobs
        assert "".join(one.token for one in scored).removeprefix("</think>") == "Yes<|im_end|>"
        assert {len(one.top_logprobs) for one in scored} == {1}


def test_an_id_that_is_not_held_gets_a_404(stage):
    stage.say("</think>Hi")
    unstored = stage.openai.responses.create(**ASK, store=False).id
    with pytest.raises(openai.NotFoundError, match="not stored"):
        stage.openai.responses.retrieve(unstored)
    with pytest.raises(openai.NotFoundError) as refusal:
        stage.openai.responses.create(**ASK, previous_response_id=unstored)
    assert refusal.value.param == "previous_response_id"


def test_equal_request_ids_do_not_share_a_stored_response(stage):
    stage.say("</think>Mine", "</think>Yours")
    mine, _ = (stage.openai.responses.create(**ASK, extra_headers={"X-Request-Id": "same"}) for _ in "ab")
    assert stage.openai.responses.retrieve(mine.id).output_text == "Mine"


def test_a_background_response_is_polled_or_cancelled(stage):
    responses = stage.openai.responses
    stage.say("</think>" + "x" * 40)
    with stage.steps(0):
        kept, dropped = (responses.create(**ASK, background=True) for _ in "ab")
        assert (kept.status, responses.retrieve(kept.id).status) == ("queued", "in_progress")
        with pytest.raises(openai.BadRequestError, match="still running"):
            responses.create(**ASK, previous_response_id=kept.id)
        cancelled = stage.server.status()["requests"]["cancelled"]
        assert responses.cancel(dropped.id).status == "cancelled"
        assert stage.server.status()["requests"]["cancelled"] == cancelled + 1
    assert wait_for_end(stage, kept.id).output_text == "x" * 40
    assert [responses.cancel(one.id).status for one in (kept, dropped)] == ["completed", "cancelled"]
    with pytest.raises(openai.BadRequestError, match="background"):
        responses.cancel(responses.create(**ASK).id)


def test_a_background_stream_outlives_its_client_and_is_resumed(stage):
    stage.say("</think>" + "x" * 40)
    with stage.steps(10), stage.openai.responses.create(**ASK, background=True, stream=True) as events:
        before = [next(events)]
        while before[-1].type != "response.output_text.delta":
            before.append(next(events))
    name = before[0].response.id
    after = list(
        stage.openai.responses.retrieve(name, stream=True, starting_after=before[-1].sequence_number)
    )
    assert [event.sequence_number for event in before + after] == list(range(len(before + after)))
    assert "".join(getattr(event, "delta", "") for event in before + after) == "x" * 40
    with stage.openai.responses.stream(response_id=name) as stream:
        assert stream.get_final_response().output_text == "x" * 40


def test_a_waiting_stream_gets_events_and_a_disconnect_cancels_it(stage):
    with stage.steps(0):
        with stage.openai.responses.create(**ASK, stream=True) as events:
            first, *beats = (next(events) for _ in range(4))
        assert [(one.type, one.sequence_number) for one in beats] == [
            ("response.in_progress", n) for n in (1, 2, 3)
        ]
        assert wait_for_end(stage, first.response.id).status == "cancelled"


def test_a_failure_is_told_as_each_client_expects(stage):
    with pytest.raises(openai.BadRequestError) as refusal:
        stage.openai.responses.create(model="m", input="x" * CONTEXT)
    assert refusal.value.param == "input_tokens"
    created, failed = stage.openai.responses.create(model="m", input="x" * CONTEXT, stream=True)
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.code == "context_length_exceeded"

    stage.say("</think>" + call("weather", city="Oslo")[:50], then_fail=True)
    *events, last = stage.openai.responses.create(**ASK, tools=TOOLS, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "response.output_item.done" not in {event.type for event in events}
    with pytest.raises(openai.InternalServerError):
        stage.openai.responses.create(**ASK)
    assert wait_for_end(stage, stage.openai.responses.create(**ASK, background=True).id).status == "failed"


def test_truncation_serves_a_prompt_that_is_too_long(stage):
    stage.say("</think>Hi")
    for limit in ({"max_output_tokens": 9}, {}):
        response = stage.openai.responses.create(model="m", input="x" * CONTEXT, truncation="auto", **limit)
        assert (response.output_text, response.status) == ("Hi", "completed")


def test_truncation_serves_a_history_past_every_limit_of_size(stage):
    def ask(*history):
        return stage.openai.responses.create(model="m", input=[*history, last], truncation="auto")

    stage.say("</think>Hi")
    last, reply = {"role": "user", "content": "Now"}, {"role": "assistant", "content": "Yes"}
    for history in ([last | {"content": "x" * 2 * MAX_TOKENIZED}, reply], [last, reply] * MAX_MESSAGES):
        assert ask(*history).output_text == "Hi"
        assert stage.turns()[-2] == "user:Now"


def test_truncation_drops_the_fewest_old_turns_and_keeps_instructions_tools_and_the_question(stage):
    def kept(*items, **more):
        response = stage.openai.responses.create(
            model="m", input=items, instructions="Rules", tools=TOOLS, truncation="auto", extra_body=more
        )
        assert response.output_text == "Hi"
        assert stage.prompt().startswith("[tool ")
        return [turn.replace(bulk, "") for turn in stage.turns()[:-1]]

    def turn(label):
        return {"role": "user", "content": label + bulk}, {"role": "assistant", "content": label}

    def tool_round(label):
        asked = {"type": "function_call", "call_id": label, "name": "weather", "arguments": "{}"}
        return asked, {"type": "function_call_output", "call_id": label, "output": label + bulk}

    stage.say("</think>Hi")
    bulk, last = "x" * (CONTEXT // 3), {"role": "user", "content": "Now"}
    assert len(stage.encode(bulk)) == len(bulk)
    two_turns = ["system:Rules", "user:C", "assistant:C", "user:D", "assistant:D", "user:Now"]
    assert kept(*turn("C"), *turn("D"), last) == two_turns
    assert kept(*turn("A"), *turn("B"), *turn("C"), *turn("D"), last) == two_turns
    assert kept(*turn("B"), *turn("C"), *turn("D"), last, truncate_prompt_tokens=-1) == two_turns
    assert kept(*turn("A"), last, *tool_round("B"), *tool_round("C"), *tool_round("D")) == [
        *("system:Rules", "user:Now"),
        *("assistant:[weather]", "tool:C", "assistant:[weather]", "tool:D"),
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input"),
        ({"input": [{"type": "compaction", "id": "x"}]}, "input"),
        ({"input": []}, "input"),
        ({"background": True, "store": False}, "background"),
        ({"tools": [{"type": "namespace", "name": "x" * 257, "tools": TOOLS}]}, "tools"),
        ({"conversation": "x"}, "conversation"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": 1}}}}, "text.format"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [*TOOLS, {"type": "custom", "name": "weather"}]}, "tools"),
    ],
)
def test_a_refusal_names_the_field_that_the_client_sent(stage, fields, param):
    with pytest.raises(openai.BadRequestError, match=param) as refusal:
        stage.openai.responses.create(**ASK | fields, stream=True)
    assert refusal.value.param == param


@given(
    text=st.text('a"\\\n/u{}é🙂\0'),
    is_ascii=st.booleans(),
    size=st.integers(1, 9),
    key=st.sampled_from(["input", "x"]),
)
def test_a_custom_tools_input_is_the_same_wherever_its_arguments_are_cut(text, is_ascii, size, key):
    arguments, reader = json.dumps({key: text}, ensure_ascii=is_ascii), CustomInput()
    read = "".join(reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size))
    assert read == (text if key == "input" else "")
    assert read + reader.finish() == text


def test_half_a_surrogate_pair_in_a_custom_tools_input_is_replaced():
    assert CustomInput().feed(r'{"input": "\ud83dx\ude42\ud83d\u0041\ud83d"}') == "�x��A�"
