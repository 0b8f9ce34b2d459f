"""Finds the parsers in this package, under the names that --tool-call-parser and --reasoning-parser take."""

import pkgutil
from collections.abc import Callable, Collection, Container
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ninelives.parsers.base import ReasoningParser, ToolParser
from ninelives.parsers.hermes import HermesToolParser
from ninelives.parsers.json_calls import BareJsonToolParser


def _discover(base: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for value in vars(import_module(entry.name)).values():
            if isinstance(value, type) and issubclass(value, base):
                for name in vars(value).get("names", ()):  # a subclass does not inherit them
                    if found.setdefault(name, value) is not value:
                        raise TypeError(f"{found[name]} and {value} both have the name {name}.")
    return dict(sorted(found.items()))


TOOL_PARSERS: dict[str, type[ToolParser]] = _discover(ToolParser)
REASONING_PARSERS: dict[str, type[ReasoningParser]] = _discover(ReasoningParser)


class ParserNames(NamedTuple):
    tool: str
    reasoning: str | None


def choose_parsers(template: str, vocabulary: Container[str]) -> ParserNames:
    """The parsers for a chat template's text, and a tokenizer that has these texts as single tokens.

    Of the formats whose markers the template holds, the one with the most wins. A template with none gets
    Hermes', in which the tools are then described to the model.
    """
    matching = [
        parser
        for parser in TOOL_PARSERS.values()
        if parser.template_markers and all(marker in template for marker in parser.template_markers)
    ]
    tool = max(matching, key=lambda parser: len(parser.template_markers), default=HermesToolParser)
    reasonings = [
        parser
        for parser in REASONING_PARSERS.values()
        if parser.opener in vocabulary and parser.closer in vocabulary
        if parser.opener in template or parser.closer in template
        if all(marker in template for marker in parser.template_markers)
    ]
    reasoning = max(reasonings, key=lambda parser: len(parser.template_markers), default=None)
    return ParserNames(tool.names[0], reasoning.names[0] if reasoning else None)


def tool_parser_class(name: str | None) -> type[ToolParser]:
    return BareJsonToolParser if name is None else TOOL_PARSERS[name]


def tool_marker_tokens(name: str | None, added_tokens: Collection[str]) -> set[str]:
    """The tokens that are never skipped as special, since a parser or the client has to see them.

    With no parser named, those are the markers of each format whose tokens the model has.
    """
    if name is not None:
        return set(TOOL_PARSERS[name].marker_tokens)
    formats = (parser.marker_tokens for parser in TOOL_PARSERS.values())
    return {token for tokens in formats if all(one in added_tokens for one in tokens) for token in tokens}


def find_reasoning_parser(name: str | None, token_ids_of: Callable[..., list[int]]) -> ReasoningParser | None:
    """The named parser, if the model has its tokens.

    With no name it is the plainest whose tokens the model has, as a thinking budget works without the flag.
    """
    plainest_first = sorted(REASONING_PARSERS.values(), key=lambda parser: len(parser.template_markers))
    for parser in plainest_first if name is None else [REASONING_PARSERS[name]]:
        if ids := token_ids_of(parser.opener, parser.closer):
            return parser(*ids)
    return None
