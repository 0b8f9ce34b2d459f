"""The tools of a response. The model sees each as a function with a flat name."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec

from ninelives import InvalidRequest
from ninelives.config.fields import read_field
from ninelives.http.chat_format import function_tool, named_tool, no_computer_use, object_schema
from ninelives.http.fields import Json, doc
from ninelives.http.responses.client_tools import CLIENT_TOOLS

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
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Environment(msgspec.Struct):
    type: str = "local"


class Tool(msgspec.Struct):
    type: Annotated[str, doc("`function`, `custom`, `namespace`, or a tool that the client runs.")]
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[Tool] | None" = None
    execution: str | None = None  # of a tool search
    environment: Environment | str | None = None  # of a shell

    @property
    def is_run_by_the_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        is_local = not isinstance(self.environment, Environment) or self.environment.type == "local"
        return self.type in CLIENT_TOOLS and is_local

    def function(self, flat_name: str) -> Json:
        if known := CLIENT_TOOLS.get(self.type):
            description = self.description or known.description
            return function_tool(flat_name, description, self.parameters or known.parameters, self.strict)
        if self.type != "custom":
            return function_tool(flat_name, self.description, self.parameters, self.strict)
        grammar = self.format if self.format and self.format.definition else None
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar:
            text["description"] += f" It follows this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = object_schema(["input"], input=text) | {"additionalProperties": False}
        tool = function_tool(flat_name, self.description, parameters, self.strict)
        if grammar:
            tool["function"]["input_grammar"] = {"syntax": grammar.syntax, "definition": grammar.definition}
        return tool


class ToolChoice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools", "local_shell", "shell", "apply_patch", "tool_search"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = []

    @property
    def flat_name(self) -> str:
        return self.type if self.type in CLIENT_TOOLS else flat_name(self.name, self.namespace)


class Target(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    type: str = "function"


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(tools: list[Json], added: Iterable[list[Json]] = ()) -> tuple[list[Json], dict[str, Target]]:
    """The engine's tools, and the way back from their names.

    `added` has the lists of tools in a conversation's items. A later list replaces the tools that it repeats.
    """
    functions: dict[str, Json] = {}
    targets: dict[str, Target] = {}
    for field, listed in (("tools", tools), *(("input", one) for one in added)):
        names = set()
        for tool, target in _callable(read_field(field, listed, list[Tool]), None):
            name = flat_name(target.name, target.namespace)
            if name in names or targets.setdefault(name, target) != target:
                raise InvalidRequest(f"{field} has two tools that are both called {name!r:.100}.", field)
            names.add(name)
            functions[name] = tool.function(name)
    return list(functions.values()), targets


def flat_names(tools: list[Json]) -> list[str]:
    found = _callable(read_field("input", tools, list[Tool]), None)
    return [flat_name(target.name, target.namespace) for _, target in found]


def flatten_choice(choice: str | Json, targets: dict[str, Target]) -> str | Json:
    if isinstance(choice, str):
        return choice
    asked: ToolChoice = read_field("tool_choice", choice, ToolChoice)
    if asked.type != "allowed_tools":
        return named_tool(asked.flat_name)
    members: dict[str | None, list[str]] = {}
    for name, target in targets.items():
        members.setdefault(target.namespace, []).append(name)
    names: list[str] = []
    for one in asked.tools:
        if one.get("type") == "namespace":
            names += members.get(read_field("tool_choice", one.get("name"), str), ())
        elif one.get("type") in ("function", "custom", *CLIENT_TOOLS):
            named: ToolChoice = read_field("tool_choice", one, ToolChoice)
            names.append(named.flat_name)
        if len(names) > len(targets):
            raise InvalidRequest("tool_choice allows more tools than the request has.", "tool_choice")
    allowed = {"mode": asked.mode, "tools": [named_tool(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _callable(tools: list[Tool], namespace: str | None) -> Iterator[tuple[Tool, Target]]:
    """Yield every tool but the hosted ones. A namespace's description is shown once, with its first tool."""
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield tool, Target(tool.name, namespace, tool.type)
        elif tool.is_run_by_the_client:
            yield tool, Target(tool.type, None, tool.type)
        elif tool.type.startswith("computer"):
            raise no_computer_use(tool.type)
        elif tool.type == "namespace" and namespace is None:
            about = (
                tool.description and f"About all the {flat_name('*', tool.name)} tools: {tool.description}"
            )
            for member, target in _callable(tool.tools or [], tool.name):
                description = "\n\n".join(filter(None, (member.description, about))) or member.description
                yield msgspec.structs.replace(member, description=description), target
                about = None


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
        """Return the input if the model has given its argument another name.

        Unless that is a single text, the tool gets all that the model wrote.
        """
        if self._is_inside:
            return ""
        try:
            (text,) = msgspec.json.decode(self._unread, type=dict[str, str]).values()
        except (msgspec.DecodeError, ValueError):
            return self._unread
        return text
