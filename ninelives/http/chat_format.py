"""The engine takes tools, calls and formats in OpenAI's chat form. Every protocol builds them here."""

from collections.abc import Sequence
from typing import Any

from ninelives import InvalidRequest
from ninelives.http.fields import Json

_FORMAT_KEYS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")

CONTINUATION = {"continue_final_message": True, "add_generation_prompt": False}  # the options of a prefill


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool in the engine's form. A template prints it whole, so what the client left out stays out."""
    fields = {"description": description, "parameters": parameters, "strict": strict}
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def object_schema(required: Sequence[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def no_computer_use(tool_type: str) -> InvalidRequest:
    return InvalidRequest(
        f"tools has one of type {tool_type!r:.40}, but computer use is not supported; use a function.",
        "tools",
    )


def named_tool(name: str) -> Json:
    """A `tool_choice`, or an entry of its `allowed_tools`."""
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def user_turn(parts: Sequence[str | Json]) -> Json:
    """A user's message.

    Parts that are all text are joined by line breaks, as a template would run them together.
    """
    texts = [part for part in parts if isinstance(part, str)]
    return {"role": "user", "content": "\n".join(texts) if len(texts) == len(parts) else list(parts)}


def tool_result(call_id: str | None, content: str | Sequence[str | Json]) -> Json:
    """A tool's message. Each part is a text, an image, or only the type of a part that cannot be read."""
    return {"role": "tool", "tool_call_id": call_id or "", "content": content}


def json_format(kind: str, schema: Json | None, field: str) -> Json:
    """The `structured_outputs` for one of OpenAI's types of format. It is empty for plain text."""
    if kind == "json_object":
        return {"json_object": True}
    if kind != "json_schema":
        return {}
    if schema is None:
        raise InvalidRequest(f"{field} has the type json_schema, but no schema.", field)
    return {"json": schema}


def add_format(options: Json, asked: Json, field: str) -> None:
    """Add what a protocol's own field asks for. `structured_outputs` may hold settings beside it."""
    if not asked:
        return
    given: Any = options.get("structured_outputs") or {}
    if not isinstance(given, dict) or any(given.get(key) for key in _FORMAT_KEYS):
        raise InvalidRequest(f"{field} comes with another format for the output; give only one.", field)
    options["structured_outputs"] = given | asked
