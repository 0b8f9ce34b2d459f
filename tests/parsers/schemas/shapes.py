"""Awkward schemas of the kinds that pydantic, zod and MCP servers emit.

Each is the schema of one property, with a value that must be allowed and one that must not be returned. The
last is the keyword that the error names, if only validation can refuse that value.
"""

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
SAFE = 2**53 - 1
UUID = "123e4567-e89b-42d3-a456-426614174000"


def obj(required=None, /, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def text(pattern=None, **more):
    return STRING | ({"pattern": pattern} if pattern else {}) | more


def record(names, values=INTEGER):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


DEFINITIONS = {
    "Cat": obj(["lives"], kind={"const": "cat", "default": "cat", "type": "string"}, lives=INTEGER),
    "Dog": obj([], kind={"const": "dog", "default": "dog", "type": "string"}, lives=INTEGER),
    "Colour": {"enum": ["red", "none"], "type": "string", "title": "Colour"},
    "Tree": obj(["n"], n=INTEGER, kids={"type": "array", "items": ref("Tree"), "maxItems": 2}),
    "Page[a/b]": obj(n=INTEGER),
    "Anchored": {"$anchor": "small", "type": "integer", "maximum": 3},
}
PETS = {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
A_OR_B = obj([], a=INTEGER, b=INTEGER)
SIZED = obj(["kind"], kind={"enum": ["disc", "box"]}, r=INTEGER, w=INTEGER)
IS_DISC = {"properties": {"kind": {"const": "disc"}}}
PAIR = {"type": "array", "items": [STRING, INTEGER], "additionalItems": False, "minItems": 2}

# fmt: off
SHAPES = {
    # pydantic
    "undeclared keys": (obj(a=INTEGER), {"a": 1}, {"a": 1, "b": 2}, None),
    "extra allowed": (obj(a=INTEGER) | {"additionalProperties": True}, {"a": 1, "b": [2]}, {"b": 2}, None),
    "plain dict": ({"type": "object"}, {"a": {"b": 1}}, [], None),
    "discriminated union": (PETS, {"kind": "cat", "lives": 9}, {"lives": 9}, None),
    "optional enum": ({"anyOf": [ref("Colour"), NULL], "default": None}, "none", "blue", None),
    "described reference": ({"allOf": [ref("Cat")], "description": "A cat"}, {"lives": 1}, {}, None),
    "recursive": (ref("Tree"), {"n": 1, "kids": [{"n": 2}]}, {"n": 1, "kids": [{"n": 2, "x": 1}]}, None),
    "generic's name": (ref("Page%5Ba~1b%5D"), {"n": 1}, {}, None),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
    "tuple": ({"type": "array", "prefixItems": [STRING, INTEGER], "maxItems": 2}, ["a", 1], [1], None),
    "decimal": ({"anyOf": [{"type": "number"}, text(DECIMAL)]}, "1.50", "-.", "pattern"),
    "path": (text(format="path"), "/a b", 1, None),
    "secret": (text(format="password", writeOnly=True), "x", None, None),
    "uuid4": (text(format="uuid4"), UUID, "x", None),
    "url": (text(format="uri", minLength=1, maxLength=2083), "https://a.example/b", "", None),
    "network": (text(format="ipvanynetwork"), "10.0.0.0/8", 1, None),
    "duration": (text(format="duration"), "P3D", "3 days", None),
    "json text": (text(contentMediaType="application/json", contentSchema=INTEGER), "1", 1, None),
    "enum keys": (record(ref("Colour")), {"red": 1}, {"blue": 1}, None),
    "uuid keys": (record({"format": "uuid"}), {UUID: 1}, {"x": 1}, None),
    "short keys": (record({"maxLength": 2}), {"ab": 1}, {"abc": 1}, None),
    "pattern keys": ({"type": "object", "patternProperties": {"^x_": INTEGER}}, {"x_a": 1}, {"y": 1}, None),
    "sized dict": (record(STRING) | {"minProperties": 1, "maxProperties": 2}, {"a": 1}, {}, None),
    "cents": ({"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 9}, 0.07, 0.071, None),
    "small rate": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.001, 0, None),
    "small loss": ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, -1.25, -1, None),
    "python's regex": (text(r"(?i)\A(?P<w>[a-c]+)\Z"), "aB", "d", None),
    "deprecated": (INTEGER | {"deprecated": True, "examples": [1], "x-order": 2}, 1, "1", None),
    # zod
    "record": (record(STRING), {"a": 1}, {"a": "1"}, None),
    "record of a pattern": (record(text("^[a-z]+$")), {"ab": 1}, {"A": 1}, None),
    "record of literals": (record({"anyOf": [{"const": "a"}, {"const": "b"}]}), {"b": 1}, {"c": 1}, None),
    "full record": (record({"enum": ["a", "b"]}) | {"required": ["a", "b"]},
                    {"a": 1, "b": 2}, {"a": 1}, None),
    "email": (text(EMAIL, format="email"), "kim@example.org", ".kim@example.org", None),
    "time with no zone": (text(r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d)?$", format="time"),
                          "09:30", "9", None),
    "local date": (text(r"^\d{4}-\d\d-\d\dT\d\d:\d\d$", format="date-time"),
                   "2024-05-06T09:30", "2024", None),
    "safe integer": (INTEGER | {"minimum": -SAFE, "maximum": SAFE}, SAFE, SAFE + 2, None),
    "int64": (INTEGER | {"format": "int64", "maximum": 2**63 - 1}, 2**62, 2**63, "maximum"),
    "double": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 1.5, 1.75e308, "maximum"),
    "tiny step": ({"type": "number", "multipleOf": 1e-12, "minimum": 5e-324}, 0.5, 0, "minimum"),
    "optional": ({"anyOf": [{"not": {}}, STRING]}, "a", 1, None),
    "never": (obj([], a={"not": {}}, b=INTEGER), {"b": 1}, {"a": 1}, None),
    "intersection": ({"allOf": [obj(a=INTEGER), obj(b=STRING)]}, {"a": 1, "b": ""}, {"a": 1}, None),
    "old tuple": (PAIR, ["a", 1], ["a", 1, 2], None),
    "reference by path": (obj(p=PAIR, q={"$ref": "#/properties/v/properties/p/items/1"}),
                          {"p": ["a", 1], "q": 2}, {"p": ["a", 1], "q": "2"}, None),
    "bracket in a class": (text(r"^[^[\]]{1,8}$"), "a&&b", "[", None),
    "any character": (text(r"^[^]\/\cJ[\w-.]{$"), "\n/\n-{", "a", None),
    "emoji": (text(r"^(\p{Emoji_Presentation}|\uD83D\uDE00|\u{e9})+$"), "🙂é", "a", None),
    "starts and ends": (text(maxLength=6) | {"allOf": [{"pattern": "^ab"}, {"pattern": r"\.c$"}]},
                        "abx.c", "ab", None),
    "either anchor": (text("^a|(?:^|/)b$", maxLength=3), "x/b", "xb", None),
    "password": (text(r"^(?=.*\d).{3,9}$"), "ab1", "abc", "pattern"),
    "backreference": (text(r"^(?<q>[ab])x\k<q>$"), "axa", "axb", "pattern"),
    "word boundary": (text(r"^[a ]{0,3}\bb$"), "a b", "ab", "pattern"),
    "cuid": (text(r"^[cC][^\s-]{8,}$", format="cuid"), "c12345678", "c-", None),
    "base64": (text("^$|^(?:[0-9a-zA-Z+/]{4})*$", contentEncoding="base64"), "", "abc", None),
    "overlapping union": ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, 7, "oneOf"),
    # MCP servers, often by way of OpenAPI
    "required null": (A_OR_B | {"required": None, "description": None}, {}, {"c": 1}, None),
    "required true": (obj(a=INTEGER | {"required": True}), {"a": 1}, {}, None),
    "required but undeclared": (obj(["a", "b"], a=INTEGER), {"a": 1, "b": "x"}, {"a": 1}, None),
    "nullable": (STRING | {"nullable": True}, None, 1, None),
    "capitals": ({"type": "INTEGER"}, 1, "1", None),
    "draft 4 bound": (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, 1, 0, None),
    "no type": ({"properties": {"a": INTEGER}}, {"a": 1}, {"b": 1}, None),
    "many types": ({"type": ["string", "integer", "null"], "maxLength": 1, "minimum": 0}, 12, "ab", None),
    "anchor": ({"$ref": "#small"}, 3, 4, None),
    "one of two keys": (A_OR_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
                        {"b": 1}, {"a": 1, "b": 1}, None),
    "any of two keys": (A_OR_B | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {}, None),
    "extended": (ref("Cat") | {"properties": {"age": INTEGER}}, {"lives": 1, "age": 2}, {"age": 2}, None),
    "titled choices": ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}]}, "b", "c", None),
    "condition": (SIZED | {"if": IS_DISC, "then": {"required": ["r"]}, "else": {"required": ["w"]}},
                  {"kind": "box", "w": 1}, {"kind": "disc", "w": 1}, None),
    "dependent": (A_OR_B | {"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}, None),
    "dependencies": (A_OR_B | {"dependencies": {"a": {"required": ["b"]}}}, {"a": 1, "b": 1}, {"a": 1}, None),
    "not a value": (STRING | {"not": {"const": "root"}}, "kim", "root", "not"),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"minimum": 1}}, [0, 1], [0], "contains"),
    "at least one": (A_OR_B | {"minProperties": 1}, {"b": 1}, {}, None),
    "at least two": (obj([], a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2},
                     {"a": 1, "c": 1}, {"a": 1}, "minProperties"),
    "unevaluated": ({"allOf": [obj(a=INTEGER)], "unevaluatedProperties": False},
                    {"a": 1}, {"a": 1, "b": 1}, None),
    "spent pattern": (obj(n=INTEGER) | {"patternProperties": {"^n$": {"maximum": 9}}},
                      {"n": 9}, {"n": 10}, None),
    "two patterns": ({"type": "object", "patternProperties": {"^s_": STRING, "^i_": INTEGER}},
                     {"s_": "", "i_": 1}, {"i_": ""}, None),
    "overlapping patterns": ({"type": "object", "patternProperties": {"^a": INTEGER, "z$": {"maximum": 5}}},
                             {"az": 1}, {"az": 6}, "maximum"),
    "keywords as names": (obj(pattern=STRING, oneOf=INTEGER, required={"const": {"$ref": "x"}}),
                          {"pattern": "(", "oneOf": 1, "required": {"$ref": "x"}}, {}, None),
}
# fmt: on
