"""Runs a tool parser over pieces of text."""

from ninelives.parsers.base import ToolCallConfig, merge_call_deltas
from ninelives.parsers.registry import TOOL_PARSERS, tool_parser_class
from ninelives.text.tools import read_tools
from tests.text.support import tool

PARSERS = list(dict.fromkeys(parser.names[0] for parser in TOOL_PARSERS.values()))  # one name for each
TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "tags": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "number", "object"]},
    "level": {"enum": [1, 2]},
    "place": {"$ref": "#/properties/tags"},
    "loop": {"$ref": "#/properties/loop"},
    "any": {},
    "border": {"enum": ["None", "thin", None]},
    "whole": {"type": ["string", "integer"], "nullable": True},
}
TOOLS = read_tools([tool("f", **TYPES), tool("g")])


def make_config(name, other_content="text", *, is_enforced=False, is_single=False, tools=TOOLS):
    return ToolCallConfig(
        tools=tools, parser=name, other_content=other_content, is_enforced=is_enforced, is_single=is_single
    )


def make_parser(name, **config):
    return tool_parser_class(name)(make_config(name, **config))


def parse_with(name, *pieces, is_whole=True, **config):
    """The text, and each call's name and arguments."""
    parser = make_parser(name, **config)
    results = [*map(parser.push, pieces), parser.finish("", is_whole=is_whole)]
    calls = [piece for _, own in results for piece in own]
    assert [piece.index for piece in calls if piece.name] == list(range(parser.count))
    text = "".join(text for text, _ in results) + parser.trailing_text
    return text, [(call.name, call.arguments) for call in merge_call_deltas(calls)]
