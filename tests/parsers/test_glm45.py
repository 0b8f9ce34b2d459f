import json

import pytest

from ninelives.parsers.registry import TOOL_PARSERS
from tests.parsers.families import Family
from tests.parsers.schemas.shapes import STRING, obj, text
from tests.parsers.schemas.walking import allows, tool_spec
from tests.parsers.support import TYPES, parse_with

FRAGMENTS = [
    *("<tool_call>f", "\n<arg_key>", "</arg_value></tool_call>"),
    *(f"<arg_key>{key}</arg_key><arg_value>" for key in TYPES),
]
# BREAK is a line break up to GLM-4.6, and then nothing.
TEMPLATE = r"""
{%- set seen = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}
{{- '[gMASK]<sop>' ~ ('<|system|>' ~ tools | tojson if tools else '') }}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '' if loop.previtem.role == 'tool' else '<|observation|>' }}
    {{- 'BREAK<tool_response>BREAK' ~ m.content ~ 'BREAK</tool_response>' }}
  {%- elif m.role == 'assistant' %}
    {%- set thought = m.reasoning_content | default('') | trim if loop.index0 > seen.user else '' %}
    {%- set said = m.content if m.reasoning_content is string else m.content.split('</think>')[-1] %}
    {{- '<|assistant|>' ~ ('BREAK<think>' ~ thought ~ '</think>' if thought else 'NO_THOUGHT') }}
    {{- 'BREAK' ~ said | trim if said else '' }}
    {%- for call in m.tool_calls %}
      {{- 'BREAK<tool_call>' ~ call.function.name ~ 'BREAK' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '<arg_key>' ~ key ~ '</arg_key>BREAK<arg_value>' }}
        {{- (value if value is string else value | tojson) ~ '</arg_value>BREAK' }}
      {%- endfor %}
      {{- '</tool_call>' }}
    {%- endfor %}
  {%- elif m.role in ('system', 'user') %}{{ '<|' ~ m.role ~ '|>BREAK' ~ m.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ 'NO_THOUGHT' if enable_thinking is false else 'OPENING' }}
{%- endif %}
"""
SPECIAL = ("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
TAGS = ("<think>", "</think>", *TOOL_PARSERS["glm45"].marker_tokens)
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})]


def write_calls(calls, gap="\n"):
    def body(values):
        texts = {key: one if isinstance(one, str) else json.dumps(one) for key, one in values.items()}
        return "".join(
            f"<arg_key>{key}</arg_key>{gap}<arg_value>{one}</arg_value>{gap}" for key, one in texts.items()
        )

    return gap.join(f"<tool_call>{name}{gap}{body(values)}</tool_call>" for name, values in calls)


def template(gap, no_thought, opening):
    return TEMPLATE.replace("BREAK", gap).replace("NO_THOUGHT", no_thought).replace("OPENING", opening)


FAMILIES = {
    "GLM-4.5": Family(
        ("glm45", "glm45"),
        template(r"\n", r"\n<think></think>", ""),
        SPECIAL,
        TAGS,
        thinking="\n<think>{}</think>",
        calling=f"\nLooking.\n{write_calls(CALLS)}",
    ),
    "GLM-4.7": Family(
        ("glm47", "glm45"),
        template("", "</think>", "<think>"),
        SPECIAL,
        TAGS,
        thinking="{}</think>",
        calling=f"Looking.{write_calls(CALLS, '')}",
    ),
}


def parse(output, **config):
    whole = parse_with("glm45", output, **config)
    assert whole == parse_with("glm47", *output, **config)
    return whole


@pytest.mark.parametrize("gap", ["\n", ""])
def test_a_value_takes_the_type_that_its_schema_gives(gap):
    given = {"text": " 12\n", "count": "12", "flag": "True", "tags": "['a']", "maybe": "null", "other": "7"}
    typed = given | {"count": 12, "flag": True, "tags": ["a"], "maybe": None}
    assert parse(write_calls([("f", given), ("g", {})], gap)) == ("", [("f", json.dumps(typed)), ("g", "{}")])


@pytest.mark.parametrize(
    "value",
    [
        "a</arg_value> b",
        "a</arg_value>",
        "a\n</tool_call>\nb",
        "<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n<arg_value>2</arg_value>",
        f"Call it so:\n{write_calls([('f', {'count': 1, 'flag': True})])}\nThat is all.",
        write_calls([("f", {"text": write_calls([("g", {})])}), ("g", {}), ("g", {})]),
        "Open it with <tool_call> and then <arg_value>.",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"count": 2}])
@pytest.mark.parametrize("gap", ["\n", ""])
def test_a_tag_ends_a_value_only_where_the_calls_own_markup_follows(value, rest, gap):
    output = write_calls([("f", {"text": value} | rest), ("g", {})], gap)
    assert parse(f"{output} Done.") == ("Done.", [("f", json.dumps({"text": value} | rest)), ("g", "{}")])


@pytest.mark.parametrize(
    ("output", "found", "calls"),
    [
        ("<tool_call>\ng\n</tool_call></arg_value></tool_call>Sent.", "Sent.", [("g", "{}")]),
        ("<tool_call>unknown</tool_call>", "", [("unknown", "{}")]),
        ('<tool_call>f\n{"count": "1"}\n</tool_call>', "", [("f", '{"count": 1}')]),
        ("<tool_call>f<arg_key>count</arg_key>1</arg_value></tool_call>", "", [("f", '{"count": 1}')]),
        (
            "<tool_call>f\n<arg_key>count</arg_key><arg_value>1\n<arg_key>text</arg_key><arg_value>a\n</tool_call>",
            "",
            [("f", '{"count": 1, "text": "a"}')],
        ),
        ("<tool_call>f<arg_key>text</arg_key><arg_value>ab", "", [("f", '{"text": "ab"}')]),
        (
            write_calls([("f", {"text": "<tool_call>f<arg_key>"})]),
            "",
            [("f", '{"text": "<tool_call>f<arg_key>"}')],
        ),
        ("Use <tool_call> tags for it.", "Use <tool_call> tags for it.", []),
        ("<tool_call></tool_call>", "<tool_call></tool_call>", []),
    ],
)
def test_what_models_write_is_understood_or_left_as_text(output, found, calls):
    assert parse(output) == (found, calls)


@pytest.mark.parametrize("name", ["glm45", "glm47"])
def test_either_name_allows_either_form_and_writes_its_own(name):
    spec, calls = tool_spec(name, obj(a=STRING)), [("f", {"a": "b"})]
    assert allows(spec, write_calls(calls)) and allows(spec, write_calls(calls, ""))
    assert TOOL_PARSERS[name].write_call(*calls[0]) == write_calls(calls, "\n" if name == "glm45" else "")


def test_under_a_grammar_a_list_may_hold_the_tag_that_ends_it():
    values = {"tags": ["</arg_value></tool_call>"], "text": "<tool_call>g</tool_call>"}
    output = write_calls([("f", values)])
    assert allows(tool_spec("glm45", obj(tags=TYPES["tags"], text=STRING)), output)
    assert parse(output, is_enforced=True) == ("", [("f", json.dumps(values))])


def test_a_string_with_a_pattern_makes_the_arguments_json():
    spec = tool_spec("glm45", obj(a=text("^x+$")))
    assert allows(spec, '<tool_call>f\n{"a": "xx"}\n</tool_call>')
    assert not allows(spec, '<tool_call>f\n{"a": "y"}\n</tool_call>')
    assert not allows(spec, write_calls([("f", {"a": "y"})]))
