"""The tools of a Messages request. Claude knows some by their type alone, and other models do not."""

from typing import Any

import msgspec

from ninelives.http.chat_format import function_tool, no_computer_use, object_schema
from ninelives.http.fields import Json


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _file_tool(*commands: str, required: tuple[str, ...] = ("command", "path"), **more: Json) -> Json:
    lines = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
    return object_schema(
        required,
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        path=_text("The file or directory."),
        view_range=lines | {"description": "For view: the first and last line, from 1. -1 is the end."},
        file_text=_text("For create: the whole file."),
        old_str=_text("For str_replace: the exact text to replace. It must occur once."),
        new_str=_text("For str_replace: the text to put there."),
        insert_line={"type": "integer", "description": "For insert: the line to insert after, or 0."},
        **more,
    )


_INSERT_TEXT = _text("For insert: the text to add.")
_EDITOR = "View, create and edit text files, and list directories."
# Each key is a prefix of a tool's type, and the first that matches counts.
_CLIENT_TOOLS = {
    "bash_": (
        "Run a command in a bash shell, whose state lasts from call to call.",
        object_schema(
            (),
            command=_text("The command. Give it unless you restart."),
            restart={"type": "boolean", "description": "Start a new shell."},
        ),
    ),
    **dict.fromkeys(
        ("text_editor_20241022", "text_editor_20250124"),
        (
            f"{_EDITOR} insert adds new_str, and undo_edit reverts a file's last edit.",
            _file_tool("undo_edit"),
        ),
    ),
    "text_editor_20250429": (f"{_EDITOR} insert adds new_str.", _file_tool()),
    "text_editor_": (_EDITOR, _file_tool(insert_text=_INSERT_TEXT)),
    "memory_": (
        "Keep notes in files under /memories, which last from one conversation to the next.",
        _file_tool(
            "delete",
            "rename",
            required=("command",),
            insert_text=_INSERT_TEXT,
            old_path=_text("For rename: the present path."),
            new_path=_text("For rename: the new path."),
        ),
    ),
}


class Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Json | None:
        """The engine's tool, or None for one that Anthropic hosts."""
        if self.input_schema is not None or self.type is None or self.type == "custom":
            return function_tool(self.name, self.description, self.input_schema, self.strict)
        if self.type.startswith(("computer_", "browser_")):
            raise no_computer_use(self.type)
        for start, (description, schema) in _CLIENT_TOOLS.items():
            if self.type.startswith(start):
                return function_tool(self.name, description, schema, self.strict)
        return None
