"""Reads a schema of any draft, or of OpenAPI, into plain draft 2020-12. It never fetches a reference."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from ninelives.parsers.schemas.patterns import read_pattern

Schema: TypeAlias = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
REFERENCE = "#/$defs/"

_SCHEMAS = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_VALUES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(BOUNDS, (_is_number, "a number")),
    **dict.fromkeys(_COUNTS, (lambda value: _is_number(value) and value >= 0 and value % 1 == 0, "a count")),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "required": (_are_names, "a list of names"),
    "enum": (lambda value: isinstance(value, list), "a list"),
    "const": (lambda value: True, "a value"),
    "format": (lambda value: isinstance(value, str), "a text"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    "discriminator": (lambda value: True, "a value"),
}


def normalize(schema: Mapping[str, Any], *, is_lenient: bool = False) -> dict[str, Any]:
    """The result is a `$ref` into its own `$defs`, as is every other reference, and has no annotations.

    A malformed keyword raises a ValueError that names it, or under `is_lenient` is left out.
    """
    normalizer = _Normalizer(schema, is_lenient)
    return {"$ref": normalizer.refer(schema), "$defs": normalizer.finish()}


class _Normalizer:
    def __init__(self, root: Mapping[str, Any], is_lenient: bool) -> None:
        self._root = root
        self._is_lenient = is_lenient
        self._targets: list[object] = []
        self._numbers: dict[int, int] = {}  # by the id of the target
        self._named: dict[str, Any] | None = None

    def refer(self, target: object) -> str:
        if self._numbers.setdefault(id(target), len(self._targets)) == len(self._targets):
            self._targets.append(target)
        return f"{REFERENCE}{self._numbers[id(target)]}"

    def finish(self) -> dict[str, Schema]:
        """Return the definitions.

        Their list grows while it is read, so a long chain of references needs no recursion.
        """
        return {str(number): self._schema(target) for number, target in enumerate(self._targets)}

    def _schema(self, given: object) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, Mapping):
            if self._is_lenient:
                return True
            raise ValueError(f"{given!r:.60} stands where a schema should")
        schema: dict[str, Any] = {}
        for keyword, value in _modern(given).items():
            try:
                schema |= self._keyword(keyword, value)
            except ValueError:
                if not self._is_lenient:
                    raise
        return {"anyOf": [schema, {"type": ["null"]}]} if given.get("nullable") is True else schema

    def _keyword(self, keyword: str, value: Any) -> dict[str, Any]:
        def require(is_right: bool, what: str) -> None:
            if not is_right:
                raise ValueError(f"{keyword} is {value!r:.60}, but must be {what}")

        if keyword in _SCHEMAS:
            return {keyword: self._schema(value)}
        if keyword in _LISTS:
            require(isinstance(value, list), "a list of schemas")
            return {keyword: [self._schema(one) for one in value]}
        if keyword in _MAPS:
            require(isinstance(value, Mapping), "an object of schemas")
            for pattern in value if keyword == "patternProperties" else ():
                _check_pattern(pattern)
            return {keyword: {name: self._schema(one) for name, one in value.items()}}
        if keyword == "type":
            names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
            require(set(names) <= set(TYPES), f"among {', '.join(TYPES)}")
            return {keyword: names}
        if keyword in ("$ref", "pattern"):
            require(isinstance(value, str), "a text")
            return {keyword: self.refer(self._resolve(value)) if keyword == "$ref" else _check_pattern(value)}
        if keyword not in _VALUES:
            return {}
        is_right, what = _VALUES[keyword]
        require(is_right(value), what)
        return {keyword: int(value) if keyword in _COUNTS else value}

    def _resolve(self, reference: str) -> object:
        if self._named is None:
            self._named = dict(_named(self._root)) | {"": self._root}
        address, _, fragment = reference.partition("#")
        is_anchor = fragment[:1] not in ("", "/")
        try:
            target: Any = self._named[f"#{fragment}" if is_anchor else address]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {reference!r:.100} is not in the schema, and none is fetched") from None
        return target


def _check_pattern(pattern: str) -> str:
    try:
        read_pattern(pattern).matches("")
    except ValueError as error:
        raise ValueError(f"pattern {pattern!r:.100} is not a regular expression: {error}") from None
    return pattern


def _modern(given: Mapping[str, Any]) -> dict[str, Any]:
    """One schema's keywords in today's spelling. Clients send null for those that they do not use."""
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in schema:
            schema.setdefault("$ref", schema[keyword])
    dependents = [
        (name, needed)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas")
        if isinstance(schema.get(keyword), Mapping)
        for name, needed in schema.pop(keyword).items()
    ]
    for name, needed in dependents:
        one = schema.setdefault("dependentSchemas", {}).setdefault(name, {"allOf": []})
        one["allOf"].append({"required": needed} if isinstance(needed, list) else needed)
    return schema


def _named(value: object) -> Iterator[tuple[str, object]]:
    """The subschemas that have an id or an anchor."""
    if isinstance(value, Mapping):
        for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
            if isinstance(name := value.get(keyword), str):
                yield prefix + name.removesuffix("#"), value
        value = list(value.values())
    for one in value if isinstance(value, list) else ():
        yield from _named(one)
