"""The pieces of llguidance's Lark from which parsers write their grammars."""

import json
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import Tool, ToolCallConfig
from ninelives.parsers.schemas.rewrite import rewrite
from ninelives.parsers.values import quoted

ANY_TEXT = r"/(?s:.*)/"
# Text that ends outside a code span or fence, where the opener is free to be quoted.
_OUTSIDE_CODE = r"/([^`]|``?\n|`[^`\n]+[`\n]|``[^`\n](`?[^`\n])*(``|`?\n)|```+[^`](`{0,2}[^`])*```)*/"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any], style: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def parameters_of(tool: Tool) -> dict[str, Any]:
    schema = dict(tool.parameters or {"properties": {}})
    types = schema.get("type") or "object"
    if "object" not in [str(name).lower() for name in (types if isinstance(types, list) else [types])]:
        raise ValueError(f"the parameters of {tool.name} are not an object")
    return schema | {"type": "object", "nullable": False}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """As llguidance takes it. Only a strict tool is refused for a keyword that is malformed."""
    return rewrite(parameters_of(tool), is_lenient=not tool.strict).schema


def arguments_style(tool: Tool) -> dict[str, Any]:
    return ONE_LINE | {"lenient": not tool.strict}


def one_of(name: str, choices: list[str]) -> list[str]:
    """The rule `name`, which matches any of the choices, and a rule for each of them."""
    names = [f"{name}{index}" for index in range(len(choices))]
    return [f"{name}: {' | '.join(names)}", *map(": ".join, zip(names, choices, strict=True))]


def calls_after_opener(config: ToolCallConfig, opener: str, rest: str) -> list[str]:
    """The rule `calls`, for a format in which they are `opener` and then the expression `rest`."""
    if config.other_content == "text":
        return [f"lead[lazy]: {_OUTSIDE_CODE} {quoted(opener)}", f"calls: {ANY_TEXT} | lead {rest}"]
    return [f"calls: {quoted(opener)} {rest}"]
