"""Reads the tools that a request offers, and its choice among them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from ninelives.config.fields import read_field
from ninelives.errors import InvalidRequest
from ninelives.parsers.base import MAX_NAME_CHARS, NAME, Tool


class _Entry(msgspec.Struct):
    function: Tool
    type: Literal["function"] = "function"


class _Allowed(msgspec.Struct):
    tools: list[_Entry]
    mode: Literal["auto", "required"] = "auto"


def read_tools(entries: Sequence[Mapping[str, Any]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for entry in read_field("tools", entries, list[_Entry]):
        name = entry.function.name
        if not NAME.fullmatch(name):
            raise InvalidRequest(
                f"tools has the name {name!r:.60}; a name has 1 to {MAX_NAME_CHARS} characters, and no "
                "quote, backslash, angle bracket or control character.",
                "tools",
            )
        if _are_different(tools.setdefault(name, entry.function), entry.function):
            raise InvalidRequest(f"tools has two different tools named {name!r:.60}.", "tools")
    return tools


def _are_different(one: Tool, other: Tool) -> bool:
    try:
        return one != other
    except RecursionError:
        raise InvalidRequest("tools has a schema that is nested too deeply.", "tools") from None


def read_choice(choice: str | Mapping[str, Any], tools: dict[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """Return none, auto, required or named, and the tools that may be called."""
    if isinstance(choice, str):
        mode, names = choice, list(tools)
    elif choice.get("type") == "allowed_tools":
        allowed = read_field("tool_choice", choice.get("allowed_tools"), _Allowed)
        mode, names = allowed.mode, [entry.function.name for entry in allowed.tools]
    else:
        mode, names = "named", [read_field("tool_choice", choice, _Entry).function.name]
    if unknown := set(names) - tools.keys():
        raise InvalidRequest(f"tool_choice names {min(unknown)!r:.60}, which is not in tools.", "tool_choice")
    if not names and mode == "required":
        raise InvalidRequest("tool_choice is required, but there is no tool to call.", "tool_choice")
    return mode if names else "none", {name: tools[name] for name in names}
