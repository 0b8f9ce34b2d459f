"""Rewrites a schema into the keywords that llguidance has, and says whether any of it was left out."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Any, NamedTuple

from ninelives.parsers.schemas.conjunction import Conjunction, Flattener, Part
from ninelives.parsers.schemas.dialects import BOUNDS, REFERENCE, TYPES, Schema, normalize
from ninelives.parsers.schemas.patterns import read_pattern
from ninelives.parsers.values import TYPE_OF

# llguidance writes a bound out in decimal digits and counts in 64 bits, and in 32 for a `multipleOf`.
MIN_BOUND, MAX_BOUND = 1e-20, 2**62
MAX_STEP_DIGITS = 6
INSET_DIGITS = 6  # below a range's width, by which an exclusive bound moves inwards
MAX_INLINE_CHOICES = 64

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_FORMAT_ALIASES = {"url": "uri", "guid": "uuid"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
# zod gives these names to times with no zone or no seconds too, and then its pattern says what it takes.
_LOOSE_FORMATS = {"date-time", "time"}
_ONLY_VALIDATED = {"not", "contains", "unevaluatedItems", "unevaluatedProperties", "propertyNames"}
_ONLY_VALIDATED |= {"minProperties"}  # a model may write one key twice


class Rewritten(NamedTuple):
    schema: dict[str, Any]
    is_exact: bool  # all that it allows is valid; otherwise an answer has yet to be validated


def rewrite(schema: Mapping[str, Any], *, is_lenient: bool = False) -> Rewritten:
    """An object that lists its properties gets no others, unless it asks for them. Raises ValueError."""
    try:
        normal = normalize(schema, is_lenient=is_lenient)
        rewriter = _Rewriter(normal["$defs"])
        root = rewriter.rewrite_root(normal["$ref"])
    finally:
        read_pattern.cache_clear()  # a worker must not keep what a client has made large
    if root is False and is_lenient:
        # Otherwise one tool would fail every call that offers it.
        return Rewritten({"type": "object"}, is_exact=False)
    if root is False:
        raise ValueError("no value meets the schema")
    definitions = {"$defs": rewriter.definitions} if rewriter.definitions else {}
    return Rewritten(({} if root is True else root) | definitions, rewriter.is_exact)


class _Rewriter:
    """It merges all that applies to a value, as an object can be closed only once all its keys are known."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self.definitions: dict[str, Schema] = {}
        self._flattener = Flattener(definitions)
        self._is_exact = True
        self._done: dict[tuple[int, ...], Schema] = {}
        self._open: dict[tuple[int, ...], str] = {}  # the name that each will have, if it needs one
        self._recursive: set[str] = set()

    @property
    def is_exact(self) -> bool:
        return self._is_exact and self._flattener.is_exact

    def rewrite_root(self, reference: str) -> Schema:
        root = self.rewrite([{"$ref": reference}])
        if isinstance(root, bool) or "$ref" not in root:
            return root
        name = root["$ref"].removeprefix(REFERENCE)
        return self.definitions[name] if name in self._recursive else self.definitions.pop(name)

    def rewrite(self, schemas: Iterable[Schema], into: Conjunction | None = None) -> Schema:
        if (conjunction := self._flattener.flatten(schemas, into or Conjunction())) is None:
            return False
        if not (key := conjunction.key):
            return {}
        if key in self._done:
            return self._done[key]
        if key in self._open:
            self._recursive.add(self._open[key])
            return {"$ref": REFERENCE + self._open[key]}
        name = self._open[key] = str(len(self._open))
        result = self._choose(conjunction) if conjunction.choices else self._merge(conjunction.parts)
        if name in self._recursive or (conjunction.has_reference and _is_large(result)):
            self.definitions[name], result = result, {"$ref": REFERENCE + name}
        self._done[key] = result
        return result

    def _choose(self, conjunction: Conjunction) -> Schema:
        rest = conjunction._replace(choices=conjunction.choices[1:], has_reference=False)
        branches = [self.rewrite([branch], rest) for branch in conjunction.choices[0]]
        # Equal conjunctions give the very same object.
        kept = list({id(branch): branch for branch in branches if branch is not False}.values())
        if len(kept) > 1:
            return {"anyOf": kept}
        return kept[0] if kept else False

    def _merge(self, parts: Sequence[Part]) -> Schema:
        self._is_exact &= not any(part.keys() & _ONLY_VALIDATED or part.get("uniqueItems") for part in parts)
        types, values = _types(parts), _values(parts)
        merged: dict[str, Any] = {}
        for kinds, merge in (
            ({"object"}, self._object),
            ({"array"}, self._array),
            ({"string"}, self._string),
            ({"integer", "number"}, self._number),
        ):
            if types & kinds and (own := merge(parts)) is not None:
                merged |= own
            else:
                types -= kinds
        values = values and [value for value in values if _has_type(value, types)]
        if not types or values == []:
            return False
        if len(types) < len(TYPES):
            names = [
                name for name in TYPES if name in types and not (name == "integer" and "number" in types)
            ]
            merged = {"type": names if len(names) > 1 else names[0], **merged}
        return merged if values is None else {**merged, "enum": values}

    def _string(self, parts: Sequence[Part]) -> Part | None:
        rules: list[Part] = []
        is_spelled_out = any(one.startswith("^") and one.endswith("$") for one in _all(parts, "pattern"))
        for name in dict.fromkeys(_all(parts, "format")):
            if is_spelled_out and name in _LOOSE_FORMATS:
                continue
            if (name := _FORMAT_ALIASES.get(name, name)) in _FORMATS:
                rules.append({"format": name})
            elif name in _FORMAT_PATTERNS:
                rules.append({"pattern": _FORMAT_PATTERNS[name]})
        rules += ({"pattern": self._pattern(source)} for source in _all(parts, "pattern"))
        if (lengths := _counts(parts, "Length")) is None:
            return None
        return lengths | ({"allOf": rules} if len(rules) > 1 else rules[0] if rules else {})

    def _pattern(self, source: str) -> str:
        pattern = read_pattern(source)
        self._is_exact &= pattern.is_exact
        return pattern.for_grammar

    def _number(self, parts: Sequence[Part]) -> Part:
        merged = {}
        for keyword in BOUNDS:
            if bounds := _all(parts, keyword):
                bound = max(bounds) if keyword.endswith("inimum") else min(bounds)
                if abs(bound) < MAX_BOUND:
                    merged[keyword] = bound if abs(bound) >= MIN_BOUND else 0
                self._is_exact &= merged.get(keyword) == bound
        if (narrowed := _with_a_narrow_range_closed(merged)) != merged:
            merged, self._is_exact = narrowed, False
        steps = set(_all(parts, "multipleOf"))
        if held := [step for step in steps if _has_few_digits(step)]:
            merged["multipleOf"] = max(held)
        self._is_exact &= steps <= {merged.get("multipleOf")}
        return merged

    def _array(self, parts: Sequence[Part]) -> Part | None:
        def item(index: int) -> Schema:
            own = (
                part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items")
                for part in parts
            )
            schemas = [schema for schema in own if schema is not None]
            return self.rewrite(schemas or _all(parts, "unevaluatedItems") or _all(parts, "contains"))

        length = max(map(len, _all(parts, "prefixItems")), default=0)
        *prefix, rest = map(item, range(length + 1))
        limits = [{"minItems": part.get("minContains", 1)} for part in parts if "contains" in part]
        if isinstance(rest, dict) and "enum" in rest and any(_all(parts, "uniqueItems")):
            limits.append({"maxItems": length + len(rest["enum"])})
        if (merged := _counts([*parts, *limits], "Items")) is None:
            return None
        return (
            merged
            | ({"prefixItems": prefix} if prefix else {})
            | ({} if rest in (True, {}) else {"items": rest})
        )

    def _object(self, parts: Sequence[Part]) -> Part | None:
        required = list(dict.fromkeys(name for names in _all(parts, "required") for name in names))
        key_rules = self._flattener.flatten(_all(parts, "propertyNames"), Conjunction())
        key_parts = key_rules.parts if key_rules else ({"enum": []},)
        counts = _counts(parts, "Properties")
        if counts is None:
            return None
        names = [*(name for declared in _all(parts, "properties") for name in declared), *required]
        is_open = not _all(parts, "properties") or counts.get("minProperties", 0) > len(set(names))
        is_open |= bool(_all(parts, "additionalProperties") or _all(parts, "unevaluatedProperties"))
        sources = list(
            dict.fromkeys(source for given in _all(parts, "patternProperties") for source in given)
        )
        is_open &= not sources or bool(_all(parts, "additionalProperties"))
        other = self._value(parts, None, ()) if is_open else False
        patterns = {source: self._value(parts, None, (source,)) for source in sources}
        if other is not False and (keys := _key_pattern(key_parts, self._listed_keys(key_rules))) is not None:
            patterns, other = patterns or {keys: other}, False
        for source in list(patterns):
            # A pattern whose keys have all been written would still allow a comma, and then nothing.
            if (listed := read_pattern(source).all_matches()) is not None:
                names += listed
                del patterns[source]
        allowed = self._listed_keys(key_rules)
        if allowed is not None:
            names, patterns = names + (allowed if is_open or patterns else []), {}
        absent = {no["required"][0] for no in _all(parts, "not") if _is_one_required(no)}
        properties = {
            name: name not in absent
            and (allowed is None or name in allowed)
            and self._value(parts, name, [s for s in sources if read_pattern(s).matches(name)])
            for name in dict.fromkeys(names + list(absent if other is not False or patterns else ()))
        }
        if any(properties[name] is False for name in required):
            return None
        return self._write_object(properties, required, patterns, other, counts)

    def _write_object(
        self,
        properties: dict[str, Schema],
        required: list[str],
        patterns: dict[str, Schema],
        other: Schema,
        counts: Part,
    ) -> Part:
        if other is False and not patterns:
            properties = {name: schema for name, schema in properties.items() if schema is not False}
        merged: Part = (
            {"properties": properties, "required": required} if properties or other is False else {}
        )
        if patterns:
            self._is_exact = False  # a key may match in ways that the grammar does not see
            if any(_may_overlap(*pair) for pair in combinations(patterns, 2)):  # llguidance refuses those
                either = "|".join(read_pattern(source).for_grammar for source in patterns)
                patterns = {either: {"anyOf": list(patterns.values())}}
            merged["patternProperties"] = {self._pattern(source): one for source, one in patterns.items()}
        if other not in (True, {}):
            merged["additionalProperties"] = other
        if len(properties) > len(required) and counts:  # llguidance counts optional keys only up to one
            self._is_exact = False
            is_closed = other is False and not patterns
            counts = {key: count for key, count in counts.items() if is_closed and count == len(required) + 1}
        return merged | counts

    def _value(self, parts: Sequence[Part], name: str | None, sources: Sequence[str]) -> Schema:
        """The schema of the key with this name, or of any undeclared one, that matches these patterns."""
        schemas: list[Schema] = []
        for part in parts:
            own = [one for source, one in part.get("patternProperties", {}).items() if source in sources]
            own += [part["properties"][name]] if name in part.get("properties", ()) else []
            schemas += own or _all([part], "additionalProperties")
        return self.rewrite(schemas or _all(parts, "unevaluatedProperties"))

    def _listed_keys(self, rules: Conjunction | None) -> list[str] | None:
        """The keys that `propertyNames` allows, if it lists them."""
        if rules is None:
            return []
        if rules.choices:
            rest = rules._replace(choices=rules.choices[1:])
            lists = [self._listed_keys(self._flattener.flatten([one], rest)) for one in rules.choices[0]]
            return None if None in lists else [key for keys in lists for key in keys or ()]
        values = _values(rules.parts)
        return values and [value for value in values if isinstance(value, str)]


def _all(parts: Iterable[Part], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _types(parts: Sequence[Part]) -> set[str]:
    types = set(TYPES)
    for names in _all(parts, "type"):
        types &= _with_integers(names)
    for schema in _all(parts, "not"):
        if schema in (True, {}) or (schema and schema.keys() == {"type"}):
            types -= _with_integers(TYPES if schema is True else schema.get("type", TYPES))
    if not any(part.keys() & {"type", "enum", "const"} for part in parts):  # its author took it for granted
        if _all(parts, "properties"):
            return types & {"object"}
        if _all(parts, "items"):
            return types & {"array"}
    return types


def _with_integers(names: Sequence[str]) -> set[str]:
    return {*names, "integer"} if "number" in names else set(names)


def _has_type(value: Any, types: set[str]) -> bool:
    if type(value) in (int, float):
        return "number" in types or ("integer" in types and value % 1 == 0)
    return TYPE_OF.get(type(value), "object") in types


def _values(parts: Sequence[Part]) -> list[Any] | None:
    """What `enum` and `const` leave, or None if there is neither."""
    lists = [*_all(parts, "enum"), *([value] for value in _all(parts, "const"))]
    if not lists:
        is_boolean = _all(parts, "not") and _types(parts) == {"boolean"}
        return _not_refused(parts, [True, False]) if is_boolean else None
    return _not_refused(parts, [value for value in lists[0] if all(_is_in(value, one) for one in lists[1:])])


def _not_refused(parts: Sequence[Part], values: list[Any]) -> list[Any]:
    for schema in _all(parts, "not"):
        if isinstance(schema, dict) and schema.keys() - {"type"} in ({"enum"}, {"const"}):
            values = [value for value in values if not _is_in(value, _values([schema]) or [])]
    return values


def _is_in(value: object, values: list[Any]) -> bool:
    return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in values)


def _counts(parts: Sequence[Part], what: str) -> Part | None:
    """The tightest `min` and `max` of these, or None if they cross."""
    least, most = max(_all(parts, f"min{what}"), default=0), min(_all(parts, f"max{what}"), default=MAX_BOUND)
    if least > most:
        return None
    return ({f"min{what}": least} if least else {}) | ({f"max{what}": most} if most < 2**31 - 1 else {})


def _key_pattern(parts: Sequence[Part], listed: list[str] | None) -> str | None:
    """What a grammar can hold of `propertyNames`. The keys that it lists need no pattern."""
    if listed is not None:
        return "^[]$"
    if patterns := _all(parts, "pattern"):
        return str(patterns[0])
    for name in _all(parts, "format"):
        if name == "uuid" or name in _FORMAT_PATTERNS:
            return _FORMAT_PATTERNS.get(name, _UUID % "[1-8]")
    lengths = _counts(parts, "Length")
    return f"^[^]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$" if lengths else None


def _with_a_narrow_range_closed(bounds: Part) -> Part:
    """In a range narrower than 1, llguidance allows a whole number that is an exclusive bound."""
    lows = [bound for keyword, bound in bounds.items() if keyword.endswith("inimum")]
    highs = [bound for keyword, bound in bounds.items() if keyword.endswith("aximum")]
    if not (lows and highs and 0 < (width := min(highs) - max(lows)) < 1):
        return bounds
    step, closed = 10 ** Decimal(Decimal(str(width)).adjusted() - INSET_DIGITS), dict(bounds)
    for exclusive, inclusive, bound, inset in (
        ("exclusiveMinimum", "minimum", max(lows), step),
        ("exclusiveMaximum", "maximum", min(highs), -step),
    ):
        if closed.get(exclusive) == bound and bound % 1 == 0 and step >= MIN_BOUND:
            closed[inclusive] = float(Decimal(closed.pop(exclusive)) + inset)
    return closed


def _has_few_digits(step: float) -> bool:
    return len(f"{Decimal(str(step)):f}".replace(".", "")) <= MAX_STEP_DIGITS


def _may_overlap(one: str, other: str) -> bool:
    ours, theirs = read_pattern(one).first_part(), read_pattern(other).first_part()
    return any(a.startswith(b) or b.startswith(a) for a in ours for b in theirs)


def _is_one_required(schema: Schema) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"required"} and len(schema["required"]) == 1


def _is_large(schema: Schema) -> bool:
    """Whether it is worth a definition, as it may be referred to many times."""
    if isinstance(schema, bool):
        return False
    is_nested = schema.keys() & {"properties", "items", "prefixItems", "anyOf", "additionalProperties"}
    return bool(is_nested) or len(schema.get("enum", ())) > MAX_INLINE_CHOICES
