"""A parser reads what it writes, and a chat template says which parser it needs."""

import json

import pytest

from ninelives.parsers.qwen3 import Qwen3ReasoningParser
from ninelives.parsers.registry import TOOL_PARSERS, choose_parsers
from tests.parsers.support import parse_with
from tests.text.support import tool

THINK = {"<think>", "</think>"}


@pytest.mark.parametrize("name", TOOL_PARSERS)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"text": "two\nlines, é\n", "count": 3, "flag": True, "tags": ["a", None], "maybe": None},
        {"text": "a\n</parameter>\n</function>\n</tool_call>"},
        {"a>b": "c"},
    ],
)
def test_a_written_call_is_read_back(name, arguments):
    text, calls = parse_with(name, TOOL_PARSERS[name].write_call("f", arguments))
    assert (text, [(called, json.loads(given)) for called, given in calls]) == ("", [("f", arguments)])


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_description_has_each_tool_and_a_call_that_the_parser_reads(name):
    tools = [tool("f", city={"type": "string"}), tool("g")]
    text, calls = parse_with(name, TOOL_PARSERS[name].describe_tools(tools))
    assert [json.loads(line) for line in text.splitlines() if line.startswith("{")] == tools
    assert calls == [("tool_name", '{"parameter_name": "value"}')]


def test_reasoning_is_written_closed_or_open():
    assert Qwen3ReasoningParser.write_reasoning("Hm.\n") == "<think>\nHm.\n</think>\n\n"
    assert Qwen3ReasoningParser.write_reasoning("First I ", is_open=True) == "<think>\nFirst I "


@pytest.mark.parametrize(
    ("template", "vocabulary", "chosen"),
    [
        ("{{ messages }}", THINK, ("hermes", None)),
        ("<tool_call> <think>", set(), ("hermes", None)),
        ("<tool_call> </think>", THINK, ("hermes", "qwen3")),
        ("<tool_call> <function= <parameter=", THINK, ("qwen3_coder", None)),
        ("<tool_call> <function= <parameter= <think>", THINK, ("qwen3_coder", "qwen3")),
        ("<function=", set(), ("hermes", None)),
        ("[TOOL_CALLS] [THINK]", THINK, ("mistral", None)),
        ("<tool_call> <arg_key> <arg_value> <think>", THINK, ("glm45", "qwen3")),
    ],
)
def test_the_template_and_the_vocabulary_choose_the_parsers(template, vocabulary, chosen):
    assert choose_parsers(template, vocabulary) == chosen
