"""Real schemas are accepted, and no answer that breaks one is returned."""

import json
import random

import pytest

from ninelives.parsers.base import ToolCall
from ninelives.parsers.registry import TOOL_PARSERS
from ninelives.text.grammars.answers import needs_validation, validate
from ninelives.text.grammars.protocol import Answer
from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs
from tests.parsers.schemas.shapes import DEFINITIONS, INTEGER, SHAPES, obj, text
from tests.parsers.schemas.walking import allows, answers, compile_spec, format_spec, tool_spec

UNIQUE = SHAPES["set"][0]


def whole(name):
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **obj(v=SHAPES[name][0]),
        "$defs": DEFINITIONS,
    }


@pytest.mark.parametrize("name", SHAPES)
def test_a_right_value_is_allowed_and_a_wrong_one_is_never_returned(name):
    _, right, wrong, keyword = SHAPES[name]
    spec = format_spec(whole(name))
    right, wrong = (json.dumps({"v": value}, ensure_ascii=False) for value in (right, wrong))
    assert allows(spec, right)
    validate(spec, Answer(right, []))
    assert allows(spec, wrong) == bool(keyword)
    if keyword:
        assert needs_validation(spec)
        with pytest.raises(ValueError, match=rf"breaks .*{keyword}.* at \$\.v"):
            validate(spec, Answer(wrong, []))


@pytest.mark.parametrize("name", SHAPES)
def test_gemmas_form_is_held_to_a_schema_as_tightly_as_json_is(name):
    _, right, wrong, keyword = SHAPES[name]
    spec, write = tool_spec("gemma4", whole(name)), TOOL_PARSERS["gemma4"].write_call

    def is_allowed(value):
        """In its own form, or with JSON for the value, or for each of its members."""
        forms = [json.dumps(value, ensure_ascii=False)]
        if isinstance(value, dict):
            forms.append("{" + ",".join(f"{key}:{json.dumps(one)}" for key, one in value.items()) + "}")
        calls = [write("f", {"v": value}), *(f"<|tool_call>call:f{{v:{one}}}<tool_call|>" for one in forms)]
        return any(allows(spec, call) for call in calls)

    assert is_allowed(right)
    assert keyword or not is_allowed(wrong)


@pytest.mark.parametrize("name", SHAPES)
def test_no_shape_has_a_dead_end_as_a_format_or_as_a_tool(name):
    rng, schema = random.Random(0), whole(name)
    parsers = ("hermes", "qwen3_coder", "glm45", "gemma4")  # the others hold arguments as one of these does
    for spec in (format_spec(schema), *(tool_spec(parser, schema) for parser in parsers)):
        found = list(answers(spec, rng, 4))
        assert found
        for output, reason in found:
            if not SHAPES[name][3]:
                assert reason is None
                validate(format_spec(schema), Answer(output, []))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "colour"}, "type is 'colour'"),
        ({"type": "object", "required": "a"}, "required is 'a'"),
        ({"minLength": -1}, "minLength is -1"),
        (text("(a"), "pattern '\\(a'"),
        (text(r"\p{Colour}"), "pattern"),
        ({"$ref": "http://127.0.0.1:9/a.json"}, "none is fetched"),
        ({"$ref": "#/$defs/missing"}, "not in the schema"),
    ],
)
def test_a_malformed_keyword_is_named_unless_the_tool_is_not_strict(schema, named):
    for spec in (format_spec(schema), tool_spec("hermes", obj(v=schema))):
        with pytest.raises(ValueError, match=named):
            compile_spec(spec)
    assert list(answers(tool_spec("hermes", obj(v=schema), strict=False), random.Random(0), 2))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    "schema",
    [text(enum=[1, 2]), {"allOf": [obj(**{key: INTEGER}) | {"additionalProperties": False} for key in "ab"]}],
)
def test_a_schema_that_nothing_meets_is_refused_unless_the_tool_is_not_strict(parser, schema):
    with pytest.raises(ValueError, match="no value meets"):
        compile_spec(tool_spec(parser, obj(v=schema)))
    call = TOOL_PARSERS["hermes"].write_call("f", {"v": 1})
    assert allows(tool_spec(parser, obj(v=schema), strict=False), call)


def test_only_a_strict_tool_is_validated():
    answer = Answer("", [ToolCall(0, "f", '{"v": [1, 1]}')])
    assert not needs_validation(tool_spec("hermes", obj(v=UNIQUE), strict=False))
    assert not needs_validation(tool_spec("hermes", obj(v=INTEGER)))
    with pytest.raises(ValueError, match="the call to f breaks uniqueItems"):
        validate(tool_spec("hermes", obj(v=UNIQUE)), answer)


def test_each_structure_of_a_structural_tag_is_validated():
    tags = {"structures": [{"begin": "<a>", "schema": UNIQUE, "end": ";"}], "triggers": ["<a"]}
    spec, right, wrong = GrammarSpec(StructuredOutputs(structural_tag=tags), None), "x<a>[1];", "<a>[2, 2];"
    assert needs_validation(spec) and allows(spec, right + wrong)
    validate(spec, Answer(right, []))
    with pytest.raises(ValueError, match="uniqueItems"):
        validate(spec, Answer(right + wrong, []))


@pytest.mark.parametrize("name", ["optional enum", "nullable", "set", "recursive", "path"])
def test_a_call_keeps_the_models_own_form_where_that_can_hold_the_schema(name):
    call = TOOL_PARSERS["qwen3_coder"].write_call("f", {"v": SHAPES[name][1]})
    assert "<parameter=v>" in call
    assert allows(tool_spec("qwen3_coder", whole(name)), call)


@pytest.mark.parametrize("quote", ["`{}`", "``a ` {}``", "```xml\n{}\n```"])
def test_a_grammar_lets_the_text_quote_the_opener(quote):
    spec, call = tool_spec("hermes", obj(), other_content="text"), TOOL_PARSERS["hermes"].write_call("f", {})
    talk = f"Write {quote.format('<tool_call>')} first.\n"
    assert allows(spec, talk) and allows(spec, talk + call)
    assert not allows(spec, f"{talk}<tool_call> and more")
