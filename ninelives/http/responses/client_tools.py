"""The tools that OpenAI defines and the client runs. The model sees each as a function."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ninelives.http.chat_format import object_schema
from ninelives.http.fields import Json

_Words = Annotated[list[str], msgspec.Meta(min_length=1)]


class _Exec(msgspec.Struct, omit_defaults=True):
    command: _Words
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] | None = None


class _Commands(msgspec.Struct):
    commands: _Words
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Patch(msgspec.Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    def __post_init__(self) -> None:
        if self.diff is None and self.type != "delete_file":
            raise ValueError("it has no diff")


class ClientTool(NamedTuple):
    """A tool that OpenAI defines.

    Its type is also its name for the model, and with `_call` it is the type of its items.
    """

    description: str
    parameters: Json
    id_prefix: str
    field: str  # of an item, which holds the arguments
    arguments: Any  # their type
    defaults: Callable[[], Json] = dict  # what that field holds beside them

    def item_fields(self, arguments: str) -> Json | None:
        """The fields of the call's item, or None if the model's arguments are not what the tool takes."""
        try:
            read = msgspec.json.decode(arguments, type=self.arguments)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return None
        return {self.field: self.defaults() | msgspec.to_builtins(read)}


_TEXTS = {"type": "array", "items": {"type": "string"}, "minItems": 1}
_TIMEOUT = {"type": "integer", "description": "The longest that it may run, in milliseconds."}
_DIFF = (
    "For create_file, every line of the file after a +. For update_file, hunks that each begin with a line "
    "@@, in which a line starts with a space if it stays, - if it goes and + if it is new."
)

CLIENT_TOOLS = {
    "local_shell": ClientTool(
        "Run a program on the user's machine, and get its output.",
        object_schema(
            ["command"],
            command=_TEXTS | {"description": 'The program and its arguments, such as ["bash", "-c", "ls"].'},
            working_directory={"type": "string"},
            timeout_ms=_TIMEOUT,
        ),
        "lsh",
        "action",
        _Exec,
        lambda: {"type": "exec", "env": {}},
    ),
    "shell": ClientTool(
        "Run shell commands on the user's machine, and get the output of each.",
        object_schema(["commands"], commands=_TEXTS | {"description": "Command lines."}, timeout_ms=_TIMEOUT),
        "sh",
        "action",
        _Commands,
    ),
    "apply_patch": ClientTool(
        "Create, change or delete one file.",
        object_schema(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path={"type": "string"},
            diff={"type": "string", "description": _DIFF},
        ),
        "apc",
        "operation",
        _Patch,
    ),
    "tool_search": ClientTool(
        "Search for more tools. Those that it finds can then be called.",
        object_schema(["query"], query={"type": "string"}),
        "tsc",
        "arguments",
        Json,
    ),
}
