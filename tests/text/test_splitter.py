"""Reasoning, text and calls, from tokens to deltas."""

import asyncio
import random

import pytest

from ninelives import InvalidRequest, StartupError, ToolCall
from ninelives.gpu.worker.constraint import Grammars
from ninelives.parsers.base import merge_call_deltas
from ninelives.text.thinking import ThinkingTracker
from tests.text.support import PARSERS, Host, tool

TOOLS = [tool("find", city={"type": "string"}, days={"type": "integer"})]
CALL = (
    "<tool_call>\n<function=find>\n<parameter=city>\nTromsø\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
FOUND = ToolCall(0, "find", '{"city": "Tromsø", "days": 3}')
OTHER_CALL = CALL.replace("Tromsø", "</think>")
OTHER = ToolCall(1, "find", '{"city": "</think>", "days": 3}')
STRICT = [tool("find", strict=True, city={"type": "string"}, days={"type": "integer"})]
UNOPENED = {"chat_template_kwargs": {"unopened": True}}
END = "<|im_end|>"


@pytest.fixture(scope="module")
def host(thinker):
    return Host(thinker, **PARSERS)


@pytest.mark.parametrize(
    ("options", "output", "reasoning", "text", "calls", "reason"),
    [
        ({}, f"Hm.\n</think>\n\nYes </think>{END}", "Hm.\n", "\n\nYes </think>", [], "stop"),
        ({}, f"Hm</think>So.\n</think>\nYes{END}", "Hm", "So.\n\nYes", [], "stop"),
        ({}, f"Hm</think>```\n</think>\n```{END}", "Hm", "```\n</think>\n```", [], "stop"),
        ({}, f"Hm</think>So: <think>\n</think>{END}", "Hm", "So: <think>\n</think>", [], "stop"),
        (
            {"tools": TOOLS},
            f"</think>{CALL}{OTHER_CALL}\n</think>{END}",
            "",
            "",
            [FOUND, OTHER],
            "tool_calls",
        ),
        ({"tools": TOOLS, "reasoning_effort": "none"}, f"</think>{CALL}{END}", "", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"Hm\n{CALL}\nDone.{END}", "Hm\n", "Done.", [FOUND], "tool_calls"),
        ({}, f"It never ends.{END}", "It never ends.", "", [], "stop"),
        (UNOPENED, f"<think>Hm</think>Yes{END}", "Hm", "Yes", [], "stop"),
        (UNOPENED, f"Yes <think>{END}", "", "Yes <think>", [], "stop"),
        ({"reasoning_effort": "none"}, f"Yes{END}", "", "Yes", [], "stop"),
        ({"include_reasoning": False}, f"Hm</think>Yes{END}", "", "Yes", [], "stop"),
        ({"parse_reasoning": False}, f"Hm</think>Yes{END}", "", "Hm</think>Yes", [], "stop"),
        ({"stop": "m</think>Yo"}, f"Hm</think>Yes{END}", "Hm", "Yes", [], "stop"),
        ({"stop": "m</think>Y"}, f"Hm</think>Yes{END}", "Hm", "Yes", [], "stop"),
        ({"stop": "Q:"}, f"Q: six</think>42 Q: seven{END}", "Q: six", "42 ", [], "stop"),
        ({"stop": "\n"}, f"a\nb\n</think>\n\n42\n43{END}", "a\nb\n", "\n\n42", [], "stop"),
        (
            {"stop": "Q:", "tools": TOOLS},
            f"<tool_call> Q: a</think>b{END}",
            "<tool_call> Q: a",
            "b",
            [],
            "stop",
        ),
        (
            {},
            f"Use `<think>` and `</think>`.</think>Yes{END}",
            "Use `<think>` and `</think>`.",
            "Yes",
            [],
            "stop",
        ),
        ({}, f"A stray ` here</think>Yes{END}", "A stray ` here", "Yes", [], "stop"),
        ({"tools": TOOLS}, f"Hm. {CALL}{END}", "Hm. ", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"Hm. {CALL}</think>\n\n{END}", "Hm. ", "", [FOUND], "tool_calls"),
        (
            {"tools": TOOLS},
            f"Hm\n{CALL}\nMore.</think>\n\nSo.{END}",
            "Hm\nMore.",
            "So.",
            [FOUND],
            "tool_calls",
        ),
        ({"tools": STRICT}, f"Hm\n{CALL}\nMore.</think>\n\n{END}", "Hm\nMore.", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"{CALL}</think>{CALL}{END}", "", "", [FOUND], "tool_calls"),
        ({"tools": TOOLS}, f"{CALL}</think>{OTHER_CALL}{END}", "", "", [FOUND, OTHER], "tool_calls"),
        ({"tools": TOOLS}, f"{CALL}{OTHER_CALL}{END}", "", "", [FOUND, OTHER], "tool_calls"),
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


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
@pytest.mark.parametrize(
    "talk",
    [
        "Calls open with <tool_call>, but none is needed.\n",
        "Calls open with <tool_call>",
        f"I could write {CALL} but will not.",
        f"It is written so:\n```\n{CALL}\n```\n",
        f"The form is:\n{CALL.replace('find', 'example')}\n",
    ],
)
async def test_talk_of_a_call_in_the_thinking_is_reasoning(host, tools, talk):
    result = await host.read(host.valid(tools=tools), host.encode(f"{talk}</think>\n\nIt is 12.{END}"))
    assert (result.reasoning, result.text.strip(), result.tool_calls) == (talk, "It is 12.", [])


@pytest.mark.parametrize(
    "talk",
    [
        "It is `<think>...</think>`, then.\n",
        "So:\n```\n<think>\nHm\n</think>\n```\n",
        "So:\n```\n<think>\n</think>\nThe fence never ends.\n",
        "Use `<think>` and a stray ` here",
    ],
)
async def test_a_block_of_thinking_that_is_quoted_as_code_ends_nothing(host, talk):
    result = await host.read(host.valid(), host.encode(f"{talk}</think>Yes{END}"))
    assert (result.reasoning, result.text) == (talk, "Yes")


@pytest.mark.parametrize(("talk", "is_call"), [("Hm\n", True), ("With ", False), ("```\n", False)])
def test_the_workers_grammar_starts_at_an_opener_only_where_that_can_be_a_call(host, talk, is_call):
    grammar = host.valid(tools=STRICT).sampling.grammar
    constraint = Grammars(host.spec)._build(grammar, host.encode(f"{talk}<tool_call>"))
    assert len(constraint.masks(host.encode(","))) == (1 if is_call else 2)


@pytest.mark.parametrize(
    ("output", "is_forced"),
    [
        (f"a\n{CALL}bc", False),
        (f"a\n{CALL}bcd", True),
        (f"a\n{CALL}\n{CALL}bc", True),
        (f"a\n{CALL.removesuffix('</tool_call>')}", False),
        ('a\n<tool_call>\n{"name": "find", "arguments": {"city": "It ends in </tool_call>, I read."', False),
        (f"a\n{CALL}</think>A long answer. {CALL} And more.", False),
    ],
)
def test_the_budget_counts_the_thinking_around_calls_and_never_cuts_one(host, output, is_forced):
    tracker = ThinkingTracker(host.valid(tools=TOOLS, thinking_token_budget=5).sampling.grammar.thinking)
    for token in host.encode(output):
        assert tracker.forced is None
        tracker.take(token, host.tokenizer.piece(token))
    assert list(tracker.choices) == (host.encode("</think>") if is_forced else [])
    tracker.take(*host.encode("</think>"))
    assert tracker.forced is None


async def test_text_after_a_call_follows_it_even_for_a_reader_that_lags(host):
    stream, feed = host.stream(host.valid(tools=TOOLS))
    async with stream:
        feed(host.encode(f"{CALL}Done.{END}"))
        *earlier, last = [delta async for delta in stream]
    assert not any(delta.text for delta in earlier)
    assert (last.text, last.tool_calls, last.finish_reason) == ("Done.", [], "tool_calls")


async def test_thinking_that_is_cut_after_a_call_is_no_answer(host):
    tokens = host.encode(f"Hm\n{CALL}\nBut wait")
    result = await host.read(host.valid(tools=TOOLS, max_tokens=len(tokens)), tokens)
    assert (result.reasoning, result.text, result.tool_calls) == ("Hm\nBut wait", "", [FOUND])


async def test_reasoning_tokens_are_counted_even_if_hidden(host):
    result = await host.read(host.valid(include_reasoning=False), host.encode(f"abc</think>de{END}"))
    assert (result.usage.reasoning_tokens, result.usage.completion_tokens) == (4, 7)


async def test_any_split_of_the_tokens_gives_the_same_result_in_the_promised_order(host):
    draw = random.Random(0)
    fragments = ["<think>", "</think>", CALL, CALL[:40], "<tool_call>", "é🙂", " the", "\n", "st", "op", "`"]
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


async def test_both_parsers_can_be_turned_off(thinker):
    host = Host(thinker, tool_call_parser="none", reasoning_parser="none")
    result = await host.read(host.valid(), host.encode(f"Hm</think>{CALL}{END}"))
    assert (result.reasoning, result.text) == ("", f"Hm</think>{CALL}")
    with pytest.raises(InvalidRequest, match="--tool-call-parser none"):
        host.valid(tools=TOOLS)
    assert host.valid(tools=[], tool_choice="auto").splitter_config is None


def test_parsers_that_cannot_work_are_refused_at_the_start(tiny):
    with pytest.raises(StartupError, match="needs the tokens <think>"):
        Host(tiny, reasoning_parser="qwen3")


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
