"""Writes tools as the TypeScript-like namespace that gpt-oss was trained on.

It takes any JSON as a schema, and the text is linear in the schema, however its references repeat or loop.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MAX_DEPTH = 24  # of subschemas; a deeper one is `any`
MAX_REPEATED_CHARS = 256  # a longer definition is written once, and then named

_INDENT = "    "
_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_NOTED_KEYWORDS = (
    "default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "examples",
)  # fmt: skip


class _Compound(str):
    """A union or an intersection. Its text cannot tell so, as a description or a constant may hold a bar."""


def write_namespace(functions: Sequence[Mapping[str, Any]]) -> str:
    """Each function has a `name`, and may have a `description` and `parameters`."""
    declared = "".join(map(_declaration, functions))
    return f"## functions\n\nnamespace functions {{\n\n{declared}}} // namespace functions"


def _declaration(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    written = _TypeWriter(parameters).write(parameters, "", 0)
    argument = "" if written in ("any", "{}") else f"_: {written}"
    comments = _comment(function.get("description"), "") + _comment(parameters.get("description"), "")
    return f"{comments}type {function['name']} = ({argument}) => any;\n\n"


def _comment(description: object, indent: str) -> str:
    """A description as a comment. An indented one takes one line, or its size would grow with its depth."""
    lines = str(description).splitlines() if description else []
    return "".join(f"{indent}// {line}\n" for line in ([" ".join(lines)] if indent and lines else lines))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _notes(schema: Mapping[str, Any]) -> str:
    """What the type cannot say. The default of a list of strings has no quotes, as in Harmony's guide."""
    notes = []
    for keyword in filter(schema.__contains__, _NOTED_KEYWORDS):
        value = schema[keyword]
        is_bare = keyword == "default" and "enum" in schema and isinstance(value, str) and value.isprintable()
        notes.append(f"{keyword}: {value if is_bare else _json(value)}")
    return ", ".join(notes)


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


class _TypeWriter:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._repeats: dict[int, str] = {id(root): "typeof _"}  # for each definition that has been met
        self._looped: set[int] = set()

    def write(self, schema: object, indent: str, depth: int) -> str:
        if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
            return "any"
        if "const" in schema:
            return _json(schema["const"])
        if values := _listed(schema.get("enum")):
            written = _union(map(_json, values))
        else:
            parts = [part for part in self._parts(schema, indent, depth + 1) if part != "any"]
            written = _intersection(parts or ["any"])
        return _union((written, "null")) if schema.get("nullable") is True else written

    def _parts(self, schema: Mapping[str, Any], indent: str, depth: int) -> Iterator[str]:
        """The types that a value must all have."""
        named = schema.get("type") or ("object" if "properties" in schema else "items" in schema and "array")
        names = dict.fromkeys(name.lower() for name in _listed(named) or [named] if isinstance(name, str))
        is_combined = any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf"))
        if names and (not is_combined or "properties" in schema or "items" in schema or len(names) > 1):
            yield _union(self._named(name, schema, indent, depth) for name in names)
        if isinstance(reference := schema.get("$ref"), str):
            yield self._definition(reference, indent, depth)
        for part in _listed(schema.get("allOf")):
            yield self._member(part, indent, depth)
        for key in ("anyOf", "oneOf"):
            if variants := _listed(schema.get(key)):
                yield _union(self._member(variant, indent, depth) for variant in variants)

    def _member(self, schema: object, indent: str, depth: int) -> str:
        """A type that has no line of its own for its comments."""
        written = self.write(schema, indent, depth)
        if not isinstance(schema, Mapping):
            return written
        said = " ".join(filter(None, (*str(schema.get("description") or "").splitlines(), _notes(schema))))
        return type(written)(f"{written} /* {said} */") if said else written

    def _named(self, name: str, schema: Mapping[str, Any], indent: str, depth: int) -> str:
        if name == "object":
            return self._object(schema, indent, depth)
        if name != "array":
            return _TYPES.get(name, "any")
        if members := _listed(schema.get("prefixItems") or schema.get("items")):
            return f"[{', '.join(self._member(member, indent, depth) for member in members)}]"
        return f"{_grouped(self._member(schema.get('items'), indent, depth))}[]"

    def _object(self, schema: Mapping[str, Any], indent: str, depth: int) -> str:
        properties, others = schema.get("properties"), schema.get("additionalProperties")
        required = {name for name in _listed(schema.get("required")) if isinstance(name, str)}
        lines: list[str] = []
        for name, member in properties.items() if isinstance(properties, Mapping) else ():
            described = member if isinstance(member, Mapping) else {}
            written, notes = self.write(member, indent + _INDENT, depth), _notes(described)
            lines += (
                _comment(described.get("description"), indent),
                f"{indent}{name}{'' if name in required else '?'}: {written},",
                f" // {notes}\n" if notes else "\n",
            )
        if others and isinstance(others, Mapping):
            lines.append(f"{indent}[key: string]: {self._member(others, indent + _INDENT, depth)},\n")
        if lines:
            return f"{{\n{''.join(lines)}{indent}}}"
        return "{}" if schema is self._root and not others else "object"

    def _definition(self, reference: str, indent: str, depth: int) -> str:
        target: Any = self._root
        for key in reference.split("/", MAX_DEPTH)[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        if not reference.startswith("#") or not isinstance(target, Mapping):
            return "any"
        if id(target) in self._repeats:
            self._looped.add(id(target))
            return self._repeats[id(target)]
        name = self._repeats[id(target)] = reference.rpartition("/")[2][:MAX_REPEATED_CHARS]
        written = self._member(target, indent, depth)
        if id(target) in self._looped or len(written) > MAX_REPEATED_CHARS:
            return type(written)(f"/* {name} */ {written}")
        self._repeats[id(target)] = written
        return written


def _union(types: Iterable[str]) -> str:
    listed = list(types)
    return _Compound(" | ".join(listed)) if len(listed) > 1 else listed[0]


def _intersection(types: list[str]) -> str:
    return _Compound(" & ".join(map(_grouped, types))) if len(types) > 1 else types[0]


def _grouped(written: str) -> str:
    return f"({written})" if isinstance(written, _Compound) else written
