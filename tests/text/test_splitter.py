"""Reasoning, text and calls, from tokens to deltas."""

import asyncio
import random

import pytest

from ninelives import InvalidRequest, StartupError, ToolCall
from ninelives.parsers.base import merge_call_deltas
from tests.text.support import PARSERS, Host, tool

TOOLS = [tool("find", city={"type": "string"}, days={"type": "integer"})]
CALL = (
    "<tool_call>\n<function=find>\n<parameter=city>\nTromsø\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
FOUND = ToolCall(0, "find", '{"city": "Tromsø", "days": 3}')
UNOPENED = {"chat_template_kwargs": {"unopened": True}}
END = "<|im_end|>"


@pytest.fixture(scope="module")
def host(thinker):
    return Host(thinker, **PARSERS)


@pytest.mark.parametrize(
    ("options", "output", "reasoning", "text", "calls", "reason"),
    [
        ({}, f"Hm.\n</think>\n\nYes </think>{END}", "Hm.\n", "\n\nYes </think>", [], "stop"),
        ({}, f"It never ends.{END}", "It never ends.", "", [], "stop"),
        (UNOPENED, f"<think>Hm</think>Yes{END}", "Hm", "Yes", [], "stop"),
        (UNOPENED, f"Yes <think>{END}", "", "Yes <think>", [], "stop"),
        ({"reasoning_effort": "none"}, f"Yes{END}", "", "Yes", [], "stop"),
        ({"include_reasoning": False}, f"Hm</think>Yes{END}", "", "Yes", [], "stop"),
        ({"parse_reasoning": False}, f"Hm</think>Yes{END}", "", "Hm</think>Yes", [], "stop"),
        ({"stop": "m</think>Yo"}, f"Hm</think>Yes{END}", "Hm", "Yes", [], "stop"),
        ({"stop": "m</think>Y"}, f"Hm</think>Yes{END}", "H", "", [], "stop"),
        ({"tools": TOOLS}, f"Hm</think>\n\n{CALL}{END}", "Hm", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"Hm\n{CALL}{END}", "Hm\n", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"</think>So.{CALL}\nDone.{END}", "", "So.\nDone.", [FOUND], "tool_calls"),
        ({"tools": TOOLS, "parallel_tool_calls": False}, CALL + CALL, "", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS, "tool_choice": "none"}, f"</think>{CALL}{END}", "", CALL, [], "stop"),
        ({"tools": TOOLS, "stop": "msø"}, CALL, "", "", [ToolCall(0, "find", '{"city": "Tro')], "stop"),
        (
            {"tools": TOOLS, "ignore_eos": True, "max_tokens": 200},
            CALL + END * 200,
            "",
            "",
            [FOUND],
            "length",
        ),
    ],
)
async def test_an_output_is_split_into_its_parts(host, options, output, reasoning, text, calls, reason):
    result = await host.read(host.valid(**options), host.encode(output))
    assert (result.reasoning, result.text, result.tool_calls) == (reasoning, text, calls)
    assert result.finish_reason == reason


async def test_text_after_a_call_follows_it_even_for_a_reader_that_lags(host):
    stream, feed = host.stream(host.valid(tools=TOOLS))
    async with stream:
        feed(host.encode(f"{CALL}Done.{END}"))
        *earlier, last = [delta async for delta in stream]
    assert not any(delta.text for delta in earlier)
    assert (last.text, last.tool_calls, last.finish_reason) == ("Done.", [], "tool_calls")


async def test_reasoning_tokens_are_counted_even_if_hidden(host):
    result = await host.read(host.valid(include_reasoning=False), host.encode(f"abc</think>de{END}"))
    assert (result.usage.reasoning_tokens, result.usage.completion_tokens) == (4, 7)


async def test_any_split_of_the_tokens_gives_the_same_result_in_the_promised_order(host):
    draw = random.Random(0)
    fragments = ["<think>", "</think>", CALL, CALL[:40], "<tool_call>", "é🙂", " the", "\n", "st", "op"]
    for _ in range(150):
        options = draw.choice([{}, UNOPENED]) | {"tools": TOOLS, "stop": ["stop", "\n</think>!"]}
        tokens = host.encode("".join(draw.choices(fragments, k=8)) + END)
        valid = host.valid(**options, max_tokens=draw.randint(1, 2 * len(tokens)))
        whole, (stream, feed), deltas = await host.read(valid, tokens), host.stream(valid), []

        async def speak(tokens=tokens, feed=feed):
            while tokens:
                feed(tokens[: (count := draw.randint(1, 5))])
                tokens = tokens[count:]
                await asyncio.sleep(0)

        async with stream, asyncio.TaskGroup() as group:
            group.create_task(speak())
            deltas = [delta async for delta in stream]
        assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
        assert "".join(delta.text for delta in deltas) == whole.text
        assert merge_call_deltas(piece for delta in deltas for piece in delta.tool_calls) == whole.tool_calls
        assert (deltas[-1].finish_reason, stream.usage) == (whole.finish_reason, whole.usage)
        if whole.tool_calls and not deltas[-1].tool_calls:
            deltas[-1].text = ""  # what followed the calls
        kinds = [i for d in deltas for i, part in enumerate((d.reasoning, d.text, d.tool_calls)) if part]
        assert kinds == sorted(kinds)


async def test_no_parser_switches_on_by_itself(thinker):
    host = Host(thinker)
    result = await host.read(host.valid(), host.encode(f"Hm</think>{CALL}{END}"))
    assert (result.reasoning, result.text) == ("", f"Hm</think>{CALL}")
    with pytest.raises(InvalidRequest, match="--enable-auto-tool-choice"):
        host.valid(tools=TOOLS)
    assert host.valid(tools=[], tool_choice="auto").splitter_config is None


def test_parsers_that_cannot_work_are_refused_at_the_start(tiny):
    with pytest.raises(StartupError, match="needs the tokens <think>"):
        Host(tiny, reasoning_parser="qwen3")
    with pytest.raises(StartupError, match="needs --tool-call-parser"):
        Host(tiny, enable_auto_tool_choice=True)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [tool("a>b")]}, "tools"),
        ({"tools": [tool("f"), tool("f", a={})]}, "tools"),
        ({"tools": [tool("f", a={"const": float("nan")})], "tool_choice": "required"}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "\ud800"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a" * 2**20}}, "structured_outputs"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " *"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a" * 2**17}, "n": 100}, "n"),
        ({"structured_outputs": {"regex": "a"}, "allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"bad_words": ["<think>"], "allowed_token_ids": "<think>"}, "bad_words"),
        ({"bad_words": ["a" * 256] * 65}, "bad_words"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(host, options, param):
    if isinstance(options.get("allowed_token_ids"), str):
        options = options | {"allowed_token_ids": host.encode(options["allowed_token_ids"])}
    with pytest.raises(InvalidRequest) as refusal:
        host.valid(**options)
    assert refusal.value.param == param
