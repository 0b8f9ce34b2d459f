"""Turns arguments that a format writes as untyped text into JSON, by the tool's schema."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from ninelives.parsers.literals import WORDS, to_json

MAX_VISITS = 64  # of subschemas, for one parameter; references can loop

TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
ANY_TYPE = frozenset(TYPE_OF.values())
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string", "maxLength": "string"}
_EXACT_WORDS = WORDS | {word: word for word in WORDS.values()}
_ANY_CASE_WORDS = {word.lower(): meaning for word, meaning in _EXACT_WORDS.items()}
_FIRST_CHARS = {"integer": "-0123456789", "array": "[", "object": "{"}


class ValueKind(NamedTuple):
    """What a schema says of how to read a value."""

    types: frozenset[str]  # with "number" comes "integer"
    choices: tuple[str, ...] = ()  # the strings that it lists


def declared_names(parameters: Mapping[str, Any]) -> set[str]:
    declared = (schema.get("properties") for schema in _alternatives(parameters, parameters))
    return {name for properties in declared if isinstance(properties, dict) for name in properties}


def parameter_kind(parameters: Mapping[str, Any], name: str) -> ValueKind:
    """How to read this parameter's value. One that no schema describes is a string."""
    objects = _alternatives(parameters, parameters)
    declared = (schema.get("properties") for schema in objects)
    schemas = [
        properties[name] for properties in declared if isinstance(properties, dict) and name in properties
    ] or [extra for schema in objects if isinstance(extra := schema.get("additionalProperties"), dict)]
    if not schemas:
        return ValueKind(frozenset({"string"}))
    types: set[str | None] = set()
    choices: list[str] = []
    is_nullable = False
    for schema in _alternatives({"anyOf": schemas}, parameters):
        named, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
        if named:
            types.update(name.lower() for name in _listed(named) or [named] if isinstance(name, str))
        else:
            types.update(TYPE_OF.get(type(value)) for value in _listed(values))
            types.update(implied for keyword, implied in _IMPLIED_TYPES.items() if keyword in schema)
        if isinstance(values, list):
            choices += (value for value in values if isinstance(value, str))
        is_nullable |= schema.get("nullable") is True
    known = ANY_TYPE.intersection(types) or ANY_TYPE
    known |= {"integer"} if "number" in known else set()
    return ValueKind(known | {"null"} if is_nullable else known, tuple(choices))


def _alternatives(schema: object, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A schema, with those that it combines or refers to."""
    found = [schema] if isinstance(schema, Mapping) else []
    for one in found:
        if len(found) >= MAX_VISITS:
            break
        more = [sub for key in ("anyOf", "oneOf", "allOf") for sub in _listed(one.get(key))]
        if isinstance(reference := one.get("$ref"), str):
            target: Any = root
            for key in reference.split("/", 8)[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            more.append(target)
        found += [sub for sub in more[:MAX_VISITS] if isinstance(sub, Mapping)]
    return found


def _listed(value: object) -> list[Any]:
    return value[:MAX_VISITS] if isinstance(value, list) else []


class ValueWriter:
    """Writes a string as it comes. Any other value waits for its end, as it may turn out not to be JSON."""

    def __init__(self, kind: ValueKind, write: Callable[[str], object]) -> None:
        self._types, self._choices = kind
        self._write = write
        self._held: list[str] = []
        self._start = ""  # enough to tell a string from the rest
        self._is_string = False

    def push(self, text: str) -> None:
        if not self._is_string:
            self._held.append(text)
            self._start = (self._start + text).lstrip()[:8]
            if "string" not in self._types or self._may_be_typed():
                return
            text, self._is_string = "".join(self._held), True
            self._write('"')
        self._write(quoted(text)[1:-1])

    def close(self) -> None:
        if self._is_string:
            self._write('"')
        else:
            text = "".join(self._held)
            self._write(self._typed(text) or quoted(text))

    def _may_be_typed(self) -> bool:
        start, others = self._start, self._types - {"string"}
        is_word = not others.isdisjoint(("boolean", "null")) and any(
            w.startswith(start) for w in _EXACT_WORDS
        )
        return is_word or any(start[:1] in _FIRST_CHARS[name] for name in others & _FIRST_CHARS.keys())

    def _typed(self, text: str) -> str | None:
        """The text as JSON of a type that the schema allows, or None if it is a string.

        Where a string is allowed, only JSON's and Python's own spellings make it anything else.
        """
        may_be_string = "string" in self._types
        if may_be_string and (text in self._choices or not self._may_be_typed()):
            return None
        word = _EXACT_WORDS.get(text.lstrip()) if may_be_string else _ANY_CASE_WORDS.get(text.strip().lower())
        text = word or text.strip()
        if self._types != ANY_TYPE and text.startswith(("[", "{", "(")):
            text = to_json(text)
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_constant=_refuse)
            if isinstance(value, str):  # it was quoted, though the schema wants no string
                return self._typed(value.encode(errors="replace").decode()) or text
            return text if TYPE_OF[type(value)] in self._types or not may_be_string else None
        return None


def untyped_texts(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The arguments as a format without types writes them: a string as it is, and anything else as JSON."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in arguments.items()
    }


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
