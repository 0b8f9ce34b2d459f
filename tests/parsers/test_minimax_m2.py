import json

import pytest

from tests.parsers.families import Family
from tests.parsers.support import TYPES, parse_with

OPENER, CLOSER = "<minimax:tool_call>", "</minimax:tool_call>"
FRAGMENTS = [f'{OPENER}<invoke name="f">', "<invoke name=", "</invoke>", "</parameter>"]
FRAGMENTS += [f'<parameter name="{key}">' for key in TYPES]
TEMPLATE = r"""
{%- set seen = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}
{{- ']~!b[]~b]system\n' ~ (messages[0].content if messages[0].role == 'system' else '') }}
{{- (tools | tojson if tools else '') ~ '[e~[\n' }}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ ']~b]user\n' ~ m.content ~ '[e~[\n' }}
  {%- elif m.role == 'tool' %}
    {{- raise_exception('no call came') if loop.previtem.role != 'tool' and not loop.previtem.tool_calls }}
    {{- ']~b]tool\n<response>' ~ m.content ~ '</response>[e~[\n' }}
  {%- elif m.role == 'assistant' %}
    {{- ']~b]ai\n' }}
    {%- if m.reasoning_content and loop.index0 > seen.user %}
      {{- '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}
      {{- ('\n<minimax:tool_call>\n' if loop.first) ~ '<invoke name="' ~ call.function.name ~ '">\n' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '<parameter name="' ~ key ~ '">' ~ (value if value is string else value | tojson) }}
        {{- '</parameter>\n' }}
      {%- endfor %}
      {{- '</invoke>\n' ~ ('</minimax:tool_call>' if loop.last) }}
    {%- endfor %}
    {{- '[e~[\n' }}
  {%- endif %}
{%- endfor %}
{{- ']~b]ai\n<think>\n' if add_generation_prompt }}
"""


def invoke(name, values):
    texts = {key: one if isinstance(one, str) else json.dumps(one) for key, one in values.items()}
    body = "".join(f'<parameter name="{key}">{one}</parameter>\n' for key, one in texts.items())
    return f'<invoke name="{name}">\n{body}</invoke>\n'


def write_calls(calls):
    return f"{OPENER}\n{''.join(invoke(*call) for call in calls)}{CLOSER}"


FAMILIES = {
    "MiniMax M2": Family(
        ("minimax_m2", "minimax_m2"),
        TEMPLATE,
        special=("]~!b[", "]~b]", "[e~["),
        tags=("<think>", "</think>", OPENER, CLOSER),
        thinking="{}\n</think>\n\n",
        calling="Looking.\n"
        + write_calls([("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})]),
    )
}


def parse(output):
    whole = parse_with("minimax_m2", output)
    assert whole == parse_with("minimax_m2", *output)
    return whole


@pytest.mark.parametrize(
    "value",
    [
        "a</parameter> b",
        "a</parameter>\n</invoke>\nb",
        '<job>\n<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n</job>',
        '<parameter name="a">1</parameter>',
        f"Call it so:\n{write_calls([('f', {'count': 1, 'flag': True}), ('g', {})])}\nThat is all.",
        'Open it with <invoke name="f"> and then <parameter name="a">.',
    ],
)
@pytest.mark.parametrize("rest", [{}, {"count": 2}])
def test_a_tag_ends_a_value_only_where_the_calls_own_markup_follows(value, rest):
    output = write_calls([("f", {"text": value} | rest), ("g", {})])
    assert parse(f"{output} Done.") == ("Done.", [("f", json.dumps({"text": value} | rest)), ("g", "{}")])


COUNTED = ("f", '{"count": 1}')


@pytest.mark.parametrize(
    ("output", "found", "calls"),
    [
        (f"{OPENER}<invoke name=f><parameter name='count'>1</parameter></invoke>", "", [COUNTED]),
        (f'{OPENER}<invoke name="f"><parameter name="count">1</parameter>{CLOSER}Sent.', "Sent.", [COUNTED]),
        (f'{OPENER}<invoke name="f"><parameter name="count">1\n</invoke>{CLOSER}', "", [COUNTED]),
        (f'{OPENER}<invoke name="f">{{"count": "1"}}</invoke>{invoke("g", {})}', "", [COUNTED, ("g", "{}")]),
        (f"{write_calls([('g', {})])}\nAnd\n{write_calls([('g', {})])}", "And", [("g", "{}")] * 2),
        (f'Use {OPENER}<invoke name="g"> for it.', f'Use {OPENER}<invoke name="g"> for it.', []),
        (invoke("g", {}), invoke("g", {}), []),
    ],
)
def test_what_models_write_is_understood_or_left_as_text(output, found, calls):
    assert parse(output) == (found, calls)
