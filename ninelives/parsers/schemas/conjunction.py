"""Flattens the schemas that one value must meet into plain parts, and the choices that are left to make."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ninelives.parsers.schemas.dialects import REFERENCE, Schema

MAX_CONDITIONS = 5  # in one conjunction, as each doubles its grammar; validation holds the rest

_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas", "discriminator"}

Part = dict[str, Any]


class Conjunction(NamedTuple):
    parts: tuple[Part, ...] = ()
    choices: tuple[list[Schema], ...] = ()  # the value meets one of each list
    seen: frozenset[int] = frozenset()  # the ids of the schemas that it stands for
    conditions: int = 0
    has_reference: bool = False

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(map(id, (*self.parts, *self.choices)))


class Flattener:
    """Flattens schemas. It keeps each schema that it builds, so that `id` can stand for a schema."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self.is_exact = True
        self._definitions = definitions
        self._made: dict[tuple[int, str], list[list[Schema]]] = {}

    def flatten(self, schemas: Iterable[Schema], into: Conjunction) -> Conjunction | None:
        """Add these schemas to a conjunction. The result is None if one of them is `false`."""
        result: Conjunction | None = into
        for schema in schemas:
            result = result and self._add(schema, result, ())
        return result

    def _add(self, schema: Schema, into: Conjunction, path: tuple[int, ...]) -> Conjunction | None:
        if isinstance(schema, bool):
            return into if schema else None
        if id(schema) in path:
            raise ValueError("a $ref leads back to itself, with no value in between")
        if id(schema) in into.seen:
            return into
        result = into._replace(seen=into.seen | {id(schema)})
        # Properties come in the order in which they are declared, so a part takes the place of its own.
        own = "properties" if "properties" in schema else min(schema.keys() - _APPLICATORS, default=None)
        for keyword, value in schema.items():
            inner: list[Schema] = []
            if keyword == own:
                result = result._replace(parts=(*result.parts, schema))
            elif keyword == "$ref":
                inner, result = [self._target(schema)], result._replace(has_reference=True)
            elif keyword == "allOf":
                inner = value
            elif keyword in ("anyOf", "oneOf", "if", "dependentSchemas"):
                result = self._add_choices(schema, keyword, result)
            for one in inner:
                if (added := self._add(one, result, (*path, id(schema)))) is None:
                    return None
                result = added
        return result

    def _add_choices(self, schema: Part, keyword: str, into: Conjunction) -> Conjunction:
        if (key := (id(schema), keyword)) not in self._made:
            self._made[key] = self._choices(schema, keyword)
        choices = self._made[key]
        self.is_exact &= keyword == "anyOf"
        if keyword in ("if", "dependentSchemas"):
            choices = choices[: MAX_CONDITIONS - into.conditions]
            into = into._replace(conditions=into.conditions + len(choices))
        return into._replace(choices=(*into.choices, *choices))

    def _choices(self, schema: Part, keyword: str) -> list[list[Schema]]:
        value = schema[keyword]
        if keyword == "if":
            otherwise = {"allOf": [self._negated(value), schema.get("else", True)]}
            return [[{"allOf": [value, schema.get("then", True)]}, otherwise]]
        if keyword == "dependentSchemas":
            return [[_without(name), {"required": [name], "allOf": [one]}] for name, one in value.items()]
        branches: list[Schema] = value
        if keyword == "oneOf" and all(isinstance(one, dict) and one.keys() == {"required"} for one in value):
            branches = [{"allOf": [one, *(self._negated(o) for o in value if o is not one)]} for one in value]
        tag = schema.get("discriminator")
        if isinstance(tag, dict) and isinstance(name := tag.get("propertyName"), str):
            # The client cannot tell the branches apart without it, though it may have a default.
            branches = [{"required": [name], "allOf": [one]} for one in branches]
        return [branches]

    def _target(self, schema: Part) -> Schema:
        return self._definitions[schema["$ref"].removeprefix(REFERENCE)]

    def _negated(self, schema: Schema) -> Schema:
        """The ways for an object to fail a simple condition. Any other is left to validation."""
        if isinstance(schema, bool):
            return not schema
        keywords = schema.keys() - {"type"}
        if not keywords or not keywords <= {"required", "properties"}:
            return {"not": schema}
        ways = [_without(name) for name in schema.get("required", ())]
        for name, one in schema.get("properties", {}).items():
            ways.append({"required": [name], "properties": {name: {"not": one}}})
        return {"anyOf": ways}


def _without(name: str) -> Part:
    return {"not": {"required": [name]}}
