"""Turns arguments that a format writes as untyped text into JSON, by the tool's schema."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

MAX_VISITS = 64  # of subschemas, for one parameter; references can loop

_TYPE_OF = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
ANY_TYPE = frozenset(_TYPE_OF.values())
_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_FIRST_CHARS = {"number": "-0123456789", "array": "[", "object": "{"}


def parameter_types(parameters: Mapping[str, Any], name: str) -> frozenset[str]:
    """The JSON types that a parameter may have, with integers as numbers. An undeclared one is a string."""
    declared = (schema.get("properties") for schema in _alternatives(parameters, parameters))
    schemas = [
        properties[name] for properties in declared if isinstance(properties, dict) and name in properties
    ]
    if not schemas:
        return frozenset({"string"})
    types: set[str | None] = set()
    for schema in _alternatives({"anyOf": schemas}, parameters):
        named, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
        if named:
            names = _listed(named) or [named]
            types.update("number" if name == "integer" else name for name in names if isinstance(name, str))
        else:
            types.update(_TYPE_OF.get(type(value)) for value in _listed(values))
    return ANY_TYPE.intersection(types) or ANY_TYPE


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

    def __init__(self, types: frozenset[str], write: Callable[[str], None]) -> None:
        self._types = types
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
        start, others = self._start.lower(), self._types - {"string"}
        is_word = not others.isdisjoint(("boolean", "null")) and any(w.startswith(start) for w in _LITERALS)
        return is_word or any(start[:1] in _FIRST_CHARS[name] for name in others & _FIRST_CHARS.keys())

    def _typed(self, text: str) -> str | None:
        may_be_string = "string" in self._types
        text = _LITERALS.get((text.lstrip() if may_be_string else text.strip()).lower(), text.strip())
        if may_be_string and not self._may_be_typed():
            return None
        with suppress(ValueError, RecursionError):
            kind = _TYPE_OF[type(json.loads(text, parse_constant=_refuse))]
            return text if kind in self._types or not may_be_string else None
        return None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
