import json
from functools import partial

import pytest

from ninelives.parsers.gemma4 import Gemma4ToolParser
from tests.parsers.families import Family, write_model
from tests.parsers.schemas.shapes import INTEGER, STRING, obj, text
from tests.parsers.schemas.walking import allows, tool_spec
from tests.parsers.support import TYPES, parse_with
from tests.text.support import Host

Q = '<|"|>'
FRAGMENTS = ["<|tool_call>call:f{", f"{Q},", f"{Q}}}", "call:", *(f"{key}:{Q}" for key in TYPES), "count:"]
# A model's turn goes on through its tools' results. Its text comes after them, and then the turn ends.
TEMPLATE = r"""
{%- macro show(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for key, one in v | dictsort %}{{ key }}:{{ show(one) }}{{ '' if loop.last else ',' }}{% endfor %}}
  {%- elif v is sequence %}[{% for one in v %}{{ show(one) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- set seen = namespace(user=-1, open=false) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}
{{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') }}
{{- messages[0].content if messages[0].role == 'system' else '' }}
{%- for one in tools or [] %}<|tool>declaration:{{ one.function.name }}{{ show(one.function) }}<tool|>
{%- endfor %}
{{- '<turn|>\n' }}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {{- ('<turn|>\n' if seen.open else '') ~ '<|turn>user\n' ~ m.content | trim ~ '<turn|>\n' }}
    {%- set seen.open = false %}
  {%- elif m.role == 'assistant' %}
    {{- '' if seen.open else '<|turn>model\n' }}
    {%- if m.reasoning and loop.index0 > seen.user %}
      {{- '<|channel>thought\n' ~ m.reasoning ~ '\n<channel|>' }}
    {%- endif %}
    {%- for call in m.tool_calls %}
      {{- '<|tool_call>call:' ~ call.function.name ~ show(call.function.arguments) ~ '<tool_call|>' }}
    {%- endfor %}
    {%- for call in m.tool_calls %}
      {%- for result in messages if result.role == 'tool' and result.tool_call_id == call.id %}
        {{- '<|tool_response>response:' ~ call.function.name ~ show({'value': result.content}) }}
        {{- '<tool_response|>' }}
      {%- endfor %}
    {%- endfor %}
    {%- for part in m.content.split('<channel|>') %}{{ part.split('<|channel>')[0] }}{% endfor %}
    {%- set seen.open = m.tool_calls is defined and not m.content %}
    {{- '' if seen.open else '<turn|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
  {{- '<|turn>model\n' ~ ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- endif %}
"""

parse = partial(parse_with, "gemma4")


def written(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(one)}" for key, one in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)


def write_calls(calls):
    return "".join(f"<|tool_call>call:{name}{written(values)}<tool_call|>" for name, values in calls)


FAMILIES = {
    "Gemma 4": Family(
        ("gemma4", "gemma4"),
        TEMPLATE,
        special=(
            *("<|turn>", "<turn|>", "<|think|>", "<|tool>", "<tool|>", "<|channel>", "<channel|>"),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", Q),
        ),
        thinking="<|channel>thought\n{}\n<channel|>",
        calling="Looking."
        + write_calls([("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})]),
        variables={"enable_thinking": True},
    )
}


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ("tags:[1,-2.5e3,{a:[],b:{}},[null,true]]", {"tags": [1, -2500.0, {"a": [], "b": {}}, [None, True]]}),
        ("text:'a, \"b\": {c}\\n\n]'", {"text": 'a, "b": {c}\\n\n]'}),
        (" text : 'a' ,\n count : 3 , ", {"text": "a", "count": 3}),
        ("'a:b':1,two words:2", {"a:b": 1, "two words": 2}),
        (
            '"text": "a\\n", "tags": ["b", {"c": 1}], "count": "3"',
            {"text": "a\n", "tags": ["b", {"c": 1}], "count": 3},
        ),
        ("count:'3',flag:'True',tags:'[1]'", {"count": 3, "flag": True, "tags": [1]}),
        ("text:12,either:'12',maybe:'null'", {"text": "12", "either": "12", "maybe": "null"}),
        ("other:7,more:'7',tags:[{text:7}]", {"other": 7, "more": "7", "tags": [{"text": 7}]}),
        ("text:None,border:None,flag:False", {"text": None, "border": "None", "flag": False}),
        ("text:New York,count:few,any:NaN", {"text": "New York", "count": "few", "any": "NaN"}),
        ("text:a',count:1", {"text": "a", "count": 1}),
        ("text:'',tags:[[1", {"text": "", "tags": [[1]]}),
    ],
)
def test_arguments_become_json_of_the_types_in_the_schema(inside, arguments):
    output = "<|tool_call>call:f{" + inside.replace("'", Q) + "}<tool_call|>Sent."
    assert parse(output) == parse(*output)
    found, [(_, given)] = parse(output)
    assert (found, json.dumps(json.loads(given))) == ("Sent.", json.dumps(arguments))


@pytest.mark.parametrize(
    "value",
    [
        f"The token {Q} begins a string.",
        "a}<tool_call|> b",
        f"Call it so: {write_calls([('f', {'text': 'a', 'tags': ['b']})] * 2)} That is all.",
        write_calls([("f", {"text": write_calls([("f", {"text": "a"})])})]),
        "Open it with <|tool_call> first.",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"whole": 2}])
def test_a_quote_ends_a_string_only_where_the_calls_own_markup_follows(value, rest):
    output = write_calls([("f", {"text": value} | rest), ("g", {})])
    expected = ("", [("f", json.dumps({"text": value} | rest)), ("g", "{}")])
    assert parse(output) == parse(*output) == expected


@pytest.mark.parametrize(
    ("output", "found", "calls"),
    [
        ("<|tool_call>call:g<tool_call|>", "", [("g", "{}")]),
        ("<|tool_call>call:mcp:a.b-c{}<tool_call|><tool_call|>", "", [("mcp:a.b-c", "{}")]),
        (f"<|tool_call>call:f{{text:{Q}ab", "", [("f", '{"text": "ab"}')]),
        (
            f"<|tool_call>call:f{{text:{Q}<|tool_call>call:g{{{Q}}}<tool_call|>",
            "",
            [("f", '{"text": "<|tool_call>call:g{"}')],
        ),
        ("Use <|tool_call> for it.", "Use <|tool_call> for it.", []),
        ("<|tool_call>call: then the name", "<|tool_call>call: then the name", []),
        ("Just call:g{} now.", "Just call:g{} now.", []),
    ],
)
def test_what_models_write_is_understood_or_left_as_text(output, found, calls):
    assert parse(output) == parse(*output) == (found, calls)


def test_a_bare_key_may_hold_colons():
    inner = {"build:prod": "tsc", "a:b:c": {"x:y": [1]}, "aws:Secure": False, "xs:min": -1.5, "z": "a:"}
    output = write_calls([("f", {"any": inner, "dc:title": "A"})])
    for _, [(_, given)] in (parse(output), parse(*output)):
        assert json.loads(given) == {"any": inner, "dc:title": "A"}
    _, [(_, given)] = parse("<|tool_call>call:f{text:localhost:80,any:{at:12:30}}<tool_call|>")
    assert json.loads(given) == {"text": "localhost:80", "any": {"at": "12:30"}}


async def test_a_thinking_that_was_not_asked_for_leaves_no_label_in_the_text(tmp_path):
    host, empty = Host(write_model(tmp_path, FAMILIES["Gemma 4"])), "<|channel>thought\n<channel|>"
    for output, reasoning, answer in (
        (f"{empty}Hi", "", "Hi"),
        ("<|channel>thought\nHm.<channel|>Hi", "Hm.", "Hi"),
        (f"{empty}<|channel>thought\nHm.<channel|>Hi", "Hm.", "Hi"),
        (f"A {empty}thought\n", "", "A thought\n"),
    ):
        for thinks in (False, True):
            valid = host.valid(chat_template_kwargs={"enable_thinking": thinks})
            result = await host.read(valid, host.encode(f"{output}<|im_end|>"))
            assert (result.reasoning, result.text) == (reasoning, answer)


def test_any_depth_of_brackets_is_read():
    _, [(_, given)] = parse("<|tool_call>call:f{tags:", *"[" * 5000, *"]" * 5000, "}<tool_call|>")
    assert given == '{"tags": ' + "[" * 5000 + "]" * 5000 + "}"


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (obj(["b"], c=STRING, b=INTEGER, a=STRING), [{"b": 1}, {"a": "x", "b": 1, "c": "}"}], [{"a": "x"}]),
        (obj([], a=INTEGER, b=INTEGER), [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "1"}]),
        (
            {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2},
            [["a"], ["a", ""]],
            [[], ["a"] * 3],
        ),
        ({"type": "array", "maxItems": 1}, [[], [{"a": ["b", 1.5, None]}]], [[1, 2]]),
        ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1, "b c": 2}], [{"a": "b"}]),
        ({"enum": ["a", 1, None, {"b": ["c"]}]}, ["a", 1, None, {"b": ["c"]}], ["b", 2]),
        ({"type": ["string", "integer"], "maximum": 3}, ["9", 3], [4, None]),
        (obj([], next={"$ref": "#/properties/v"}), [{"next": {"next": {}}}], [{"next": 1}]),
    ],
)
def test_a_grammar_keeps_to_the_models_own_form(schema, right, wrong):
    spec = tool_spec("gemma4", obj(v=schema))
    found = [allows(spec, Gemma4ToolParser.write_call("f", {"v": value})) for value in (*right, *wrong)]
    assert found == [True] * len(right) + [False] * len(wrong)


def test_only_the_string_that_has_a_pattern_is_json():
    spec = tool_spec("gemma4", obj(a=text("^x+$"), b=STRING))
    call = f"<|tool_call>call:f{{a:%s,b:{Q}y{Q}}}<tool_call|>"
    assert [allows(spec, call % value) for value in ('"xx"', '"y"', f"{Q}y{Q}")] == [True, False, False]
