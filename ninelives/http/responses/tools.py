"""The tools of a response. The model sees each as a function with a flat name."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec

from ninelives import InvalidRequest
from ninelives.config.fields import read_field
from ninelives.http.chat_format import function_tool, named_tool
from ninelives.http.fields import Json, doc

MAX_NAME_CHARS = 256  # a namespace's is copied into the name of each of its tools

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u.{4})))*+",
    re.DOTALL,
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class InputFormat(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: Annotated[str, doc("`function`, `custom` or `namespace`. Hosted tools are skipped.")]
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[Tool] | None" = None

    def function(self, flat_name: str) -> Json:
        parameters = self.parameters
        if self.type == "custom":
            text = {"type": "string", "description": "The tool's whole input, as plain text."}
            if self.format and self.format.definition:
                text["description"] += (
                    f" It follows this {self.format.syntax} grammar:\n{self.format.definition}"
                )
            parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            parameters["additionalProperties"] = False
        return function_tool(flat_name, self.description, parameters, self.strict)


class ToolChoice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = []


class Target(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(tools: list[Json]) -> tuple[list[Json], dict[str, Target]]:
    """The engine's tools, and the way back from their names."""
    functions, targets = [], {}
    for tool, namespace in _callable(read_field("tools", tools, list[Tool]), None):
        name = flat_name(tool.name, namespace)
        if name in targets:
            raise InvalidRequest(f"tools has two tools that are both called {name!r:.100}.", "tools")
        targets[name] = Target(tool.name, namespace, tool.type == "custom")
        functions.append(tool.function(name))
    return functions, targets


def flatten_choice(choice: str | Json, targets: dict[str, Target]) -> str | Json:
    if isinstance(choice, str):
        return choice
    asked: ToolChoice = read_field("tool_choice", choice, ToolChoice)
    if asked.type != "allowed_tools":
        return named_tool(flat_name(asked.name, asked.namespace))
    members: dict[str | None, list[str]] = {}
    for name, target in targets.items():
        members.setdefault(target.namespace, []).append(name)
    names: list[str] = []
    for one in asked.tools:
        if one.get("type") == "namespace":
            names += members.get(read_field("tool_choice", one.get("name"), str), ())
        elif one.get("type") in ("function", "custom"):
            named: ToolChoice = read_field("tool_choice", one, ToolChoice)
            names.append(flat_name(named.name, named.namespace))
        if len(names) > len(targets):
            raise InvalidRequest("tool_choice allows more tools than the request has.", "tool_choice")
    allowed = {"mode": asked.mode, "tools": [named_tool(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _callable(tools: list[Tool], namespace: str | None) -> Iterator[tuple[Tool, str | None]]:
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield tool, namespace
        elif tool.type == "namespace" and namespace is None:
            yield from _callable(tool.tools or [], tool.name)


class CustomInput:
    """Reads a custom tool's text out of the arguments `{"input": "..."}`, as they come."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_inside and (start := _INPUT_START.match(self._unread)):
            self._unread, self._is_inside = self._unread[start.end() :], True
        if not self._is_inside or not (whole := _CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        return _SURROGATE.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False))

    def finish(self) -> str:
        """A model may name the argument otherwise. Failing a single text, the tool gets all that it wrote."""
        if self._is_inside:
            return ""
        try:
            (text,) = msgspec.json.decode(self._unread, type=dict[str, str]).values()
        except (msgspec.DecodeError, ValueError):
            return self._unread
        return text
