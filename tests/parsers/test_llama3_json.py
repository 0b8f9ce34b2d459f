import json

import pytest

from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs
from tests.parsers.families import Family
from tests.parsers.schemas.shapes import INTEGER, STRING, obj
from tests.parsers.schemas.walking import allows, tool_spec
from tests.parsers.support import make_parser, parse_with

TAG = "<|python_tag|>"
FRAGMENTS = [
    '\n{"name": "f", "parameters": {',
    '{"name": "g"',
    '{"type": "function", ',
    ', "arguments": ',
    "}; ",
]
# It shows one call, and none of the text beside it.
TEMPLATE = r"""
{%- macro turn(role, text) %}
  {{- '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ text }}
{%- endmacro %}
{%- if tools %}
  {%- set form = '{"name": function name, "parameters": dictionary of argument name and its value}' %}
  {{- turn('system', 'Call with ' ~ form ~ tools | tojson) }}<|eot_id|>
{%- endif %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {{- raise_exception('one call at once') if m.tool_calls | length > 1 }}
    {%- set one = m.tool_calls[0].function %}
    {{- turn('assistant', {'name': one.name, 'parameters': one.arguments} | tojson) }}
  {%- elif m.role == 'tool' %}{{ turn('ipython', m.content | tojson) }}
  {%- else %}{{ turn(m.role, m.content | trim) }}
  {%- endif %}<|eot_id|>
{%- endfor %}
{{- turn('assistant', '') if add_generation_prompt }}
"""
F, G = '{"name": "f", "parameters": {"count": 1}}', '{"name": "g", "arguments": {}}'
READ = [("f", '{"count": 1}'), ("g", "{}")]


def write_calls(calls):
    objects = (json.dumps({"name": name, "parameters": values}, ensure_ascii=False) for name, values in calls)
    return TAG + "; ".join(objects)


FAMILIES = {
    "Llama 3.1": Family(
        ("llama3_json", None),
        TEMPLATE,
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", TAG),
        calling=f"Looking.\n{write_calls([('weather', {'city': 'Oslo', 'days': 2})])}\n"
        + write_calls([("weather", {"city": "Rome"})]),
    )
}


def parse(output, **config):
    whole = parse_with("llama3_json", output, **config)
    assert whole == parse_with("llama3_json", *output, **config)
    return whole


@pytest.mark.parametrize("tag", ["", TAG])
@pytest.mark.parametrize("separator", ["; ", ";", "\n", ", ", " ", "", f"\n{TAG}", f";{TAG}"])
def test_several_calls_are_read_with_or_without_the_tag(tag, separator):
    assert parse(f"{tag}{F}{separator}{G};") == ("", READ)
    assert parse(f"Now:\n{tag}{F}{separator}{G}\nSent.") == ("Now:\nSent.", READ)
    assert parse(f"{tag}{F}{separator}{G}", is_single=True) == ("", READ[:1])


@pytest.mark.parametrize(
    ("output", "found", "calls"),
    [
        ('{"type": "function", "name": "f", "parameters": {"count": "1"}}', "", READ[:1]),
        (json.dumps({"name": "g", "parameters": {}}, indent=4), "", READ[1:]),
        (TAG + '{"parameters": {}, "name": "unknown"}', "", [("unknown", "{}")]),
        (f'{F}\n{{"a": 1}}', '{"a": 1}', READ[:1]),
        (f"{TAG}print(1)", "print(1)", []),
        (f'{TAG}{{"a": 1}}', '{"a": 1}', []),
    ],
)
def test_what_models_write_is_understood_and_the_tag_is_never_text(output, found, calls):
    assert parse(output) == (found, calls)


ANSWERS = [
    '{"name": "Ada", "parameters": {"age": 3}}',
    '{"name": "f", "age": 3}',
    '{"name": "f",\n  "age": 3}\n{"name": "ff"}\n{"name":',
    '{"name": "f"}',
    "{}",
    f'{{"example": {F}}}',
    json.dumps([json.loads(F)], indent=2),
    f"Send {F} to it.",
    f"```json\n{F}\n```",
]


@pytest.mark.parametrize("answer", ANSWERS)
def test_json_that_is_no_call_is_an_answer_even_beside_a_strict_tool(answer):
    assert parse(answer) == parse(answer, is_whole=False) == (answer, [])
    assert allows(tool_spec("llama3_json", obj(text=STRING), other_content="text"), answer)


def test_a_json_answer_streams():
    parser, pieces = make_parser("llama3_json"), ('{"name": "', "Ada", '", "a')
    assert [parser.push(piece)[0] for piece in pieces] == [
        "",
        '{"name": "Ada',
        '", "a',
    ]


@pytest.mark.parametrize("before", ["", "Now:\n", '{"name": "Ada"}\n'])
@pytest.mark.parametrize(
    "head",
    [
        '{"name": "f", "parameters"',
        '{"type":"function","name":"f","arguments"',
        '{\n "name":\n"f",\n "parameters"',
        TAG + '{"name": "f", "parameters"',
    ],
)
def test_whatever_is_read_as_a_call_is_held_to_a_strict_tools_schema(before, head):
    spec = tool_spec("llama3_json", obj(count=INTEGER), other_content="text")
    right, wrong = (f'{before}{head}: {{"count": {value}}}}}' for value in ("1", "true"))
    assert parse(right, is_enforced=True) == (before.strip(), READ[:1])
    assert allows(spec, right) and not allows(spec, wrong)


def test_a_forced_call_needs_no_tag_and_one_beside_a_format_does():
    assert allows(tool_spec("llama3_json", obj(count=INTEGER)), F)
    assert parse(F, other_content="nothing", is_enforced=True) == ("", READ[:1])
    config = tool_spec("llama3_json", obj(count=INTEGER), other_content="format").tool_config
    spec = GrammarSpec(StructuredOutputs(json=obj(name=STRING)), config)
    assert [allows(spec, output) for output in ('{"name": "f"}', TAG + F, F)] == [True, True, False]
