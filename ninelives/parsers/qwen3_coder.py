r"""The tool calls of Qwen3-Coder and Qwen3.5, whose values are untyped text. It reads Hermes' JSON too.

<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import NAME, Tool, ToolCallConfig
from ninelives.parsers.hermes import HermesToolParser
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import (
    ANNOTATIONS,
    ANY_TEXT,
    DEFINITIONS,
    arguments_schema,
    arguments_style,
    is_plain_object,
    json_rule,
)
from ninelives.parsers.values import ValueWriter, parameter_types, quoted

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_VALUE_END = f"\n{PARAMETER_END}"
_NEXT_TAGS = (PARAMETER, FUNCTION_END, HermesToolParser.closer)
_LOOSE_ENDS = (_VALUE_END, PARAMETER_END, *(f"\n{tag}" for tag in _NEXT_TAGS))  # models forget a tag
_MARKUP = re.compile("|".join(map(re.escape, (PARAMETER_END, *_NEXT_TAGS))))


class Qwen3CoderToolParser(HermesToolParser):
    names = ("qwen3_coder", "qwen3_xml")
    template_markers = (HermesToolParser.opener, FUNCTION, PARAMETER)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        return [*super().grammar(config), f"string[lazy]: {ANY_TEXT} {quoted(_VALUE_END)}"]

    @classmethod
    def call_rule(cls, tool: Tool) -> str:
        """A list of parameters where that can hold the schema, and otherwise JSON."""
        schema, style = arguments_schema(tool), arguments_style(tool)
        is_closed = is_plain_object(schema) and schema["additionalProperties"] is False
        if is_closed and _refers_only_to_definitions(schema):
            parameters = [_parameter_rule(name, schema, style) for name in schema["properties"]]
            if None not in parameters:
                head = quoted(f"{FUNCTION}{tool.name}>\n")
                return " ".join([head, *filter(None, parameters), quoted(FUNCTION_END)])
        return super().call_rule(tool)

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        """As JSON if a key or a value holds this format's own markup, which it has no way to escape."""
        texts = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        if not all(NAME.fullmatch(key) and not _MARKUP.search(text) for key, text in texts.items()):
            return super().write_call(name, arguments)
        parameters = "".join(f"{PARAMETER}{key}>\n{text}{_VALUE_END}\n" for key, text in texts.items())
        return f"{cls.opener}\n{FUNCTION}{name}>\n{parameters}{FUNCTION_END}\n{cls.closer}"

    def call_starts(self) -> tuple[str, ...]:
        """Without a grammar, a model may forget the opener."""
        return (self.opener,) if self.config.is_enforced else (self.opener, FUNCTION)

    def read_call(self, start: str) -> Reading[None]:
        if start == FUNCTION:
            yield from self._read_function(must_be_known=True)
            return
        yield from self.reader.skip_space()
        if (yield from self.reader.accept(FUNCTION)):
            yield from self._read_function(must_be_known=False)
        else:
            yield from super().read_call(start)

    def _read_function(self, *, must_be_known: bool) -> Reading[None]:
        reader, name = self.reader, (yield from self._read_label())
        tool = self.config.tools.get(name)
        if not NAME.fullmatch(name) or (must_be_known and tool is None):
            return
        self.begin_call(name)
        self.emit_arguments("{")
        separator, marker = "", ""
        while True:
            if marker not in _NEXT_TAGS:
                marker = yield from reader.until(_NEXT_TAGS)
            if marker != PARAMETER:
                break
            key, marker = (yield from self._read_label()), ""
            if key:
                self.emit_arguments(f"{separator}{quoted(key)}: ")
                types = parameter_types((tool and tool.parameters) or {}, key)
                marker = yield from self._read_value(ValueWriter(types, self.emit_arguments))
                separator = ", "
        if marker or self.is_whole:
            self.emit_arguments("}")
        if marker == self.closer:
            reader.put_back(marker)

    def _read_label(self) -> Reading[str]:
        parts: list[str] = []
        marker = yield from self.reader.until((">", "\n"), parts.append)
        return "".join(parts) if marker == ">" else ""

    def _read_value(self, writer: ValueWriter) -> Reading[str]:
        yield from self.reader.accept("\n")
        ends = (_VALUE_END,) if self.config.is_enforced else _LOOSE_ENDS
        marker = yield from self.reader.until(ends, writer.push)
        if marker or self.is_whole:
            writer.close()
        return marker.lstrip()


def _refers_only_to_definitions(schema: Mapping[str, Any]) -> bool:
    """Whether its references still hold when a property is taken out with the definitions."""
    text = json.dumps(schema)
    return text.count('"$ref"') == sum(text.count(f'"$ref": "#/{name}/') for name in DEFINITIONS)


def _parameter_rule(name: str, parameters: Mapping[str, Any], style: Mapping[str, Any]) -> str | None:
    """None if unquoted text cannot be held to its schema."""
    schema, end = parameters["properties"][name], quoted(_VALUE_END)
    if not isinstance(schema, dict) or not NAME.fullmatch(name):
        return None
    rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    types = parameter_types(parameters, name)
    if rules == {"type": "boolean"}:
        value = f'("true" | "false" | "True" | "False") {end}'
    elif "string" not in types:
        definitions = {key: parameters[key] for key in DEFINITIONS if key in parameters}
        value = f"{json_rule(schema | definitions, style)} {end}"
    elif _takes_any_text(rules):
        value = "string"
    elif types == {"string"} and rules.keys() - {"type"} == {"enum"} and _are_lines(rules["enum"]):
        value = f"({' | '.join(quoted(one + _VALUE_END) for one in rules['enum'])})"
    else:
        return None
    head = quoted(f"{PARAMETER}{name}>\n")
    return rf'({head} {value} "\n")' + ("" if name in parameters.get("required", ()) else "?")


def _takes_any_text(rules: Mapping[str, Any]) -> bool:
    """Such a value is valid whether the parser makes it a string or a null."""
    either = [{"type": "string"}, {"type": "null"}]
    return rules in (either[0], {"type": ["string", "null"]}, {"anyOf": either})


def _are_lines(values: Any) -> bool:
    return bool(values) and all(isinstance(value, str) and "\n" not in value for value in values)
