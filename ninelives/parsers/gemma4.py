"""The tool calls and the thinking of Gemma 4.

<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,{c:true}]}<tool_call|>

The arguments are like JSON, but a key is bare, and a string stands unescaped between two quote tokens. JSON's
own strings are read too, so JSON is what a grammar or a history falls back on for a value.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from ninelives.parsers.base import MAX_NAME_CHARS, ReasoningParser, Tool, ToolCallConfig
from ninelives.parsers.input_grammars import raw_input_rule
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading, Sink
from ninelives.parsers.rules import (
    ANY_TEXT,
    arguments_schema,
    arguments_style,
    calls_after_opener,
    is_closed_object,
    json_rule,
    one_of,
)
from ninelives.parsers.schemas.dialects import BOUNDS, REFERENCE, Schema
from ninelives.parsers.values import ANY_TYPE, ValueKind, ValueWriter, declared_names, parameter_kind, quoted

OPENER, CLOSER, CALL, QUOTE = "<|tool_call>", "<tool_call|>", "call:", '<|"|>'

_BARE_KEY = r"[\w$@.-]+"
_UP_TO_PUNCTUATION = re.compile(r"[\w$@.:+-]*+.", re.DOTALL)
_REST_OF_KEY = re.compile(r"([^\W\d].*):(?:[<{\[]|(?:true|false|null|-?\d[\d.e+-]*)[,}])")
_CLOSING = {"{": "}", "[": "]"}
_VALUE_ENDS = (",", "}", "]", CLOSER)
_ANY_KIND = ValueKind(ANY_TYPE)
_NUMBER_KEYWORDS = {*BOUNDS, "multipleOf"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "allOf", "minLength", "maxLength"},
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
}
_SHARED_RULES = (
    f"string[lazy]: {quoted(QUOTE)} {ANY_TEXT} {quoted(QUOTE)}",
    f'key: /{_BARE_KEY}:/ | string ":"',
    'anything: string | %json {"type": ["number", "boolean", "null"]} | any_array | any_object',
    'any_array: "[" (anything ("," anything)*)? "]"',
    'any_object: "{" (key anything ("," key anything)*)? "}"',
)


class Gemma4ToolParser(JsonToolParser):
    names = ("gemma4",)
    opener = OPENER
    closer = CLOSER
    marker_tokens = (opener, closer, QUOTE)
    template_markers = (opener,)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        rules = list(_SHARED_RULES)
        bodies = [
            f"{quoted(tool.name)} {_ArgumentRules(tool, rules).write()}" for tool in config.tools.values()
        ]
        return [
            *rules,
            *one_of("body", bodies),
            f"call: {quoted(CALL)} body {quoted(CLOSER)}",
            *calls_after_opener(config, OPENER, f"call ({quoted(OPENER)} call)*"),
        ]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{OPENER}{CALL}{name}{_write_value(arguments)}{CLOSER}"

    def read_call(self, start: str) -> Reading[None]:
        reader = self.reader
        if not (yield from reader.expect((CALL,))):
            return
        name = yield from self.read_name(("{", CLOSER))
        if self.may_call(name) and (following := (yield from reader.expect(("{", CLOSER)))):
            if following == CLOSER:
                reader.put_back(CLOSER)
            self.begin_call(name)
            tool = None if self.config.is_enforced else self.config.tools.get(name)
            yield from self._read_members((tool and tool.parameters) or {})

    def _read_members(self, parameters: Mapping[str, Any]) -> Reading[None]:
        """Read the arguments from after their opening brace. `parameters` types those that it declares."""
        reader, emit, declared = self.reader, self.emit_arguments, declared_names(parameters)
        closers, comma = ["}"], ""
        emit("{")
        while closers:
            found = yield from reader.expect(_VALUE_ENDS)
            if found in ("", CLOSER):  # a model may forget its closing brackets
                emit("".join(reversed(closers)) if found or self.is_whole else "")
                if found:
                    reader.put_back(CLOSER)
                return
            if found in ("}", "]"):
                emit(closers.pop())
                comma = ", "
            elif found is None:
                kind = _ANY_KIND
                if closers[-1] == "}":
                    key = yield from self._read_key(() if closers[1:] else declared)
                    if reader.is_exhausted:
                        continue
                    comma = f"{comma}{quoted(key)}: "
                    kind = parameter_kind(parameters, key) if key in declared and not closers[1:] else kind
                emit(comma)
                if (first := (yield from reader.skip_space())) in _CLOSING:
                    emit(reader.take(1))
                    closers.append(_CLOSING[first])
                    comma = ""
                else:
                    yield from self._read_scalar(first, kind)
                    comma = ", "

    def _read_key(self, declared: Container[str]) -> Reading[str]:
        reader = self.reader
        parts: list[str] = []
        if (yield from reader.skip_space()) in ('"', "'"):
            key = yield from self.read_string()
        elif (yield from reader.accept(QUOTE)):
            yield from reader.until((QUOTE,), parts.append)
            key = "".join(parts)
        else:
            reader.put_back((yield from reader.until((":", *_VALUE_ENDS), parts.append)))
            key = "".join(parts).strip()
            if (yield from reader.accept(":")):
                return (yield from self._read_rest_of_key(key, declared))
        yield from reader.expect((":",))
        return key

    def _read_rest_of_key(self, start: str, declared: Container[str]) -> Reading[str]:
        """A bare key may hold colons, as `build:prod` does. Then a value follows the last of them."""
        ahead = yield from self.reader.look_for(_UP_TO_PUNCTUATION, MAX_NAME_CHARS)
        if not (found := _REST_OF_KEY.fullmatch(ahead)):
            return start
        if (key := f"{start}:{found[1]}") not in declared and start in declared:
            return start
        self.reader.take(found.end(1) + 1)
        return key

    def _read_scalar(self, first: str, kind: ValueKind) -> Reading[None]:
        """A string loses its quotes where no string will do, and a word gets them where only one will."""
        reader, emit, writer = self.reader, self.emit_arguments, ValueWriter(kind, self.emit_arguments)
        if first in ('"', "'") and "string" in kind.types:
            yield from self.read_json(emit)
            return
        if first in ('"', "'"):
            writer.push((yield from self.read_string()))
            is_over = not reader.is_exhausted
        elif (yield from reader.accept(QUOTE)):
            if "string" in kind.types:
                writer = ValueWriter(ValueKind(frozenset({"string"})), emit)
            is_over = yield from self._read_text(writer.push)
        else:
            parts: list[str] = []
            marker = yield from reader.until((*_VALUE_ENDS, QUOTE), parts.append)
            if marker != QUOTE:  # which would close a string whose opening quote was forgotten
                reader.put_back(marker)
            word, is_over = "".join(parts).strip(), bool(marker)
            if word in ("null", "None") and word not in kind.choices:
                writer = ValueWriter(_ANY_KIND, emit)
            if is_over or self.is_whole:
                writer.push(word)
        if is_over or self.is_whole:
            writer.close()

    def _read_text(self, sink: Sink) -> Reading[bool]:
        """Read up to the quote that ends a string, and say whether one did. Any other is part of it."""
        reader, depth = self.reader, 0  # of the calls that the string quotes
        if self.config.is_enforced:
            return bool((yield from reader.until((QUOTE,), sink)))
        while marker := (yield from reader.until((QUOTE, OPENER, CLOSER), sink)):
            if marker == OPENER:
                depth += bool((yield from reader.look((CALL,)))[0])
            elif marker == CLOSER:
                depth = max(0, depth - 1)
            elif depth:
                if (yield from self.is_only_followed_by("}", CLOSER)):
                    return True
            elif (yield from reader.look(_VALUE_ENDS))[0] is not None:
                return True
            sink(marker)
        return False


class Gemma4ReasoningParser(ReasoningParser):
    names = ("gemma4",)
    opener = "<|channel>"
    closer = "<channel|>"
    label = "thought\n"


def _write_value(value: object) -> str:
    """Write a value as the template does, which sorts the keys."""
    if isinstance(value, Mapping):
        members = (f"{_write_key(key)}:{_write_value(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_write_value, value))}]"
    if isinstance(value, str) and QUOTE not in value and OPENER not in value:
        return f"{QUOTE}{value}{QUOTE}"
    return json.dumps(value, ensure_ascii=False)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _write_value(key)


class _ArgumentRules:
    """Adds to `rules` those for one tool's arguments. A value that they cannot hold to its schema is JSON."""

    def __init__(self, tool: Tool, rules: list[str]) -> None:
        self._tool = tool
        self._rules = rules
        self._definitions: dict[str, Schema] = {}
        self._names: dict[str, str] = {}  # of the rules so far, by their schemas

    def write(self) -> str:
        """Return the expression for the arguments."""
        if grammar := self._tool.input_grammar:
            return f'{quoted("{input:" + QUOTE)} {raw_input_rule(grammar, QUOTE)} "}}"'
        schema = dict(arguments_schema(self._tool))
        self._definitions = schema.pop("$defs", {})
        return self._value(schema)

    def _add(self, expression: str) -> str:
        name = f"value{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _value(self, schema: Schema) -> str:
        """The name of a rule. Some value must meet the schema."""
        if isinstance(schema, bool) or not schema:
            return "anything"
        if (text := json.dumps(schema)) not in self._names:
            place = len(self._rules)
            self._names[text] = self._add("")  # the name comes first, as the schema may refer to itself
            choices = " | ".join(self._choices(schema))
            self._rules[place] += choices
        return self._names[text]

    def _choices(self, schema: dict[str, Any]) -> Iterator[str]:
        if "$ref" in schema:
            yield self._value(self._definitions[schema["$ref"].removeprefix(REFERENCE)])
        elif "anyOf" in schema:
            yield from map(self._value, schema["anyOf"])
        elif schema.keys() - {"type"} == {"enum"}:
            yield from (quoted(_write_value(value)) for value in schema["enum"])
        elif "enum" in schema or "type" not in schema:
            yield self._json(schema)
        else:
            for name in schema["type"] if isinstance(schema["type"], list) else [schema["type"]]:
                own = {key: rule for key, rule in schema.items() if key in _KEYWORDS.get(name, ())}
                yield self._typed({"type": name, **own})

    def _typed(self, schema: dict[str, Any]) -> str:
        name, keywords = schema["type"], schema.keys() - {"type"}
        if name == "string" and not keywords:
            return "string"
        if name == "object" and is_closed_object(schema):
            return f'"{{" {self._members(schema)} "}}"'
        if name == "object" and keywords <= {"additionalProperties"}:
            member = f"key {self._value(schema.get('additionalProperties', True))}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        items = schema.get("items", True)
        if name == "array" and "prefixItems" not in keywords and items is not False:
            return f'"[" {self._items(items, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        return self._json(schema)

    def _items(self, schema: Schema, least: int, most: int | None) -> str:
        if most == 0:
            return ""
        item = self._value(schema)
        others = "" if most == 1 else f'("," {item}){{{max(0, least - 1)},{most - 1 if most else ""}}}'
        return f"({item} {others}){'' if least else '?'}"

    def _members(self, schema: dict[str, Any]) -> str:
        """The rule for an object's members, in the alphabetical order in which the model sees them."""
        first = rest = ""  # the members from some key on, where none has come before, and where one has
        for key in sorted(schema["properties"], key=str.lower)[::-1]:
            member = f"{quoted(_write_key(key) + ':')} {self._value(schema['properties'][key])}"
            is_required = key in schema["required"]
            first = self._add(f"{member} {rest}" if is_required else f"{member} {rest} | {first}")
            rest = self._add(f'("," {member}){"" if is_required else "?"} {rest}')
        return first

    def _json(self, schema: dict[str, Any]) -> str:
        definitions = {"$defs": self._definitions} if '"$ref"' in json.dumps(schema) else {}
        return json_rule(schema | definitions, arguments_style(self._tool))
