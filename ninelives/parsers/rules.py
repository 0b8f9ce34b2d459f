"""The pieces of llguidance's Lark from which parsers write their grammars."""

import json
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import Tool, ToolCallConfig
from ninelives.parsers.values import quoted

ANY_TEXT = r"/(?s:.*)/"
# Text that ends outside a code span or fence, where the opener is free to be quoted.
_OUTSIDE_CODE = r"/([^`]|``?\n|`[^`\n]+[`\n]|``[^`\n](`?[^`\n])*(``|`?\n)|```+[^`](`{0,2}[^`])*```)*/"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *ANNOTATIONS}


def json_rule(schema: Mapping[str, Any], style: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise ValueError(f"the parameters of {tool.name} are not an object")
    if is_plain_object(schema):
        schema.setdefault("additionalProperties", False)  # a tool has no use for what it does not declare
    return schema


def arguments_style(tool: Tool) -> dict[str, Any]:
    """Only a strict tool is refused for a keyword that cannot be enforced."""
    return ONE_LINE | {"lenient": not tool.strict}


def is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether the schema only lists properties, with no rule that ties them together."""
    return (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(schema.get("properties"), dict)
        and set(schema.get("required", ())) <= set(schema["properties"])
    )


def one_of(name: str, choices: list[str]) -> list[str]:
    """The rule `name`, which matches any of the choices, and a rule for each of them."""
    names = [f"{name}{index}" for index in range(len(choices))]
    return [f"{name}: {' | '.join(names)}", *map(": ".join, zip(names, choices, strict=True))]


def calls_after_opener(config: ToolCallConfig, opener: str, rest: str) -> list[str]:
    """The rule `calls`, for a format in which they are `opener` and then the expression `rest`."""
    if config.other_content == "text":
        return [f"lead[lazy]: {_OUTSIDE_CODE} {quoted(opener)}", f"calls: {ANY_TEXT} | lead {rest}"]
    return [f"calls: {quoted(opener)} {rest}"]
