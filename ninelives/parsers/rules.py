"""The pieces of llguidance's Lark from which parsers write their grammars."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import NAME, Tool, ToolCallConfig
from ninelives.parsers.schemas.rewrite import rewrite
from ninelives.parsers.values import parameter_kind, quoted

ANY_TEXT = r"/(?s:.*)/"
# Text that ends outside a code span or fence, where the opener is free to be quoted.
OUTSIDE_CODE = r"/([^`]|``?\n|`[^`\n]+[`\n]|``[^`\n](`?[^`\n])*(``|`?\n)|```+[^`](`{0,2}[^`])*```)*/"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_INDENT = 32
SPACED = {"whitespace_pattern": rf" |\n[ \t]{{0,{MAX_INDENT}}}"}  # bounded, so that no model can pad for ever


def json_rule(schema: Mapping[str, Any], style: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def parameters_of(tool: Tool) -> dict[str, Any]:
    schema = dict(tool.parameters or {"properties": {}})
    types = schema.get("type") or "object"
    if "object" not in [str(name).lower() for name in (types if isinstance(types, list) else [types])]:
        raise ValueError(f"the parameters of {tool.name} are not an object")
    return schema | {"type": "object", "nullable": False}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """A tool's schema as llguidance takes it. Only a strict tool is refused for a malformed keyword."""
    return rewrite(parameters_of(tool), is_lenient=not tool.strict).schema


def arguments_style(tool: Tool) -> dict[str, Any]:
    return ONE_LINE | {"lenient": not tool.strict}


def is_closed_object(schema: Mapping[str, Any]) -> bool:
    """Whether a rewritten schema says no more than which keys there are, and what each holds."""
    keywords = {"type", "properties", "required", "additionalProperties"}
    return schema.keys() - {"$defs"} == keywords and schema["additionalProperties"] is False


def raw_value_rule(
    tool: Tool, name: str, parameters: Mapping[str, Any], end: str, markup: re.Pattern[str]
) -> str | None:
    """The expression for a parameter's value as untyped text, and then `end`. `parameters` are rewritten.

    None if such text cannot be held to the schema. It may use the rule of `raw_string_rule`.
    """
    schema = parameters["properties"][name]
    if not isinstance(schema, dict) or not NAME.fullmatch(name):
        return None
    kind = parameter_kind(tool.parameters or {}, name)  # by which the value will be read
    branches = [one for one in schema.get("anyOf", [schema]) if one != {"type": "null"}]
    rules = branches[0] if len(branches) == 1 and kind.types <= {"string", "null"} else {}
    if schema == {"type": "boolean"} and "boolean" in kind.types:
        return f'("true" | "false" | "True" | "False") {quoted(end)}'
    if "string" not in kind.types and "string" not in parameter_kind(parameters, name).types:
        definitions = {"$defs": parameters["$defs"]} if "$defs" in parameters else {}
        return f"{json_rule(schema | definitions, arguments_style(tool))} {quoted(end)}"
    if rules in ({"type": "string"}, {"type": ["null", "string"]}):
        return "string"  # it is valid whether the parser makes it a string or a null
    is_enum = rules.keys() - {"type"} == {"enum"} and all(one in kind.choices for one in rules["enum"])
    if not is_enum or any(markup.search(one) for one in rules["enum"]):
        return None
    words = [*rules["enum"], *(("null", "None") if "anyOf" in schema else ())]
    return f"({' | '.join(quoted(one + end) for one in words)})"


def raw_string_rule(end: str) -> str:
    """The rule `string`, for any text up to and with the first `end`."""
    return f"string[lazy]: {ANY_TEXT} {quoted(end)}"


def one_of(name: str, choices: list[str]) -> list[str]:
    """The rule `name`, which matches any of the choices, and a rule for each of them."""
    names = [f"{name}{index}" for index in range(len(choices))]
    return [f"{name}: {' | '.join(names)}", *map(": ".join, zip(names, choices, strict=True))]


def calls_after_opener(config: ToolCallConfig, opener: str, rest: str) -> list[str]:
    """The rule `calls`, for a format in which they are `opener` and then the expression `rest`."""
    if config.other_content == "text":
        return [f"lead[lazy]: {OUTSIDE_CODE} {quoted(opener)}", f"calls: {ANY_TEXT} | lead {rest}"]
    return [f"calls: {quoted(opener)} {rest}"]
