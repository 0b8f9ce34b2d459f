import json
import re

import pytest

from tests.parsers.families import Family, write_model
from tests.parsers.schemas.shapes import INTEGER, obj
from tests.parsers.schemas.walking import allows, tool_spec
from tests.parsers.support import parse_with
from tests.text.support import Host, tool
from tests.text.test_history import call

FRAGMENTS = [
    '[TOOL_CALLS][{"name": "f"',
    ', "arguments": {',
    "[TOOL_CALLS]f[CALL_ID]",
    "[ARGS]{",
    "}]",
    "}, {",
]
START = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('out of turn') }}{% endif %}
{%- endfor %}
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception('not nine characters') }}{% endmacro %}
{{- '<s>' ~ ('[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' if tools else '') }}
"""
# It shows thinking only as a part of the content.
MINISTRAL = """
{{- '[SYSTEM_PROMPT]' ~ (system or 'Draft in [THINK] and [/THINK].') ~ '[/SYSTEM_PROMPT]' }}
{%- for m in turns %}
  {%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
  {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
  {%- else %}{{ m.content if m.content or m.tool_calls else raise_exception('empty') }}
    {%- for one in m.tool_calls %}[TOOL_CALLS]{{ one.function.name }}[ARGS]
      {{- one.function.arguments | tojson }}
    {%- endfor %}</s>
  {%- endif %}
{%- endfor %}
"""
# It drops the text beside calls, and shows the system text only in a final question.
NEMO = r"""
{%- for m in turns %}
  {%- if m.role == 'user' %}[INST]{{ system ~ '\n\n' if system and loop.last }}{{ m.content }}[/INST]
  {%- elif m.role == 'tool' %}
    {{- '[TOOL_RESULTS]{"content": ' ~ m.content ~ ', "call_id": "' ~ checked(m.tool_call_id) }}
    {{- '"}[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls %}[TOOL_CALLS][
    {%- for one in m.tool_calls %}
      {{- (one.function | tojson)[:-1] }}, "id": "{{ checked(one.id) }}"}{{ ']</s>' if loop.last else ', ' }}
    {%- endfor %}
  {%- else %}{{ m.content }}</s>
  {%- endif %}
{%- endfor %}
"""
SPECIAL = ("<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]")
SPECIAL += ("[TOOL_RESULTS]", "[/TOOL_RESULTS]")
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})]


def write_calls(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(one, ensure_ascii=False)}" for name, one in calls)


def write_list(calls):
    listed = [{"name": name, "arguments": one, "id": f"c{i:08}"} for i, (name, one) in enumerate(calls, 1)]
    return f"[TOOL_CALLS]{json.dumps(listed)}"


FAMILIES = {
    "Ministral 3": Family(
        ("mistral", "mistral"),
        START + MINISTRAL,
        (*SPECIAL, "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        thinking="[THINK]{}[/THINK]",
        calling=f"Looking.{write_calls(CALLS)}",
    ),
    "Mistral Nemo": Family(("mistral", None), START + NEMO, SPECIAL, calling=f"Looking.{write_list(CALLS)}"),
}
FORMS = [
    '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]f[ARGS]{"count": 2}',
    '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"count": 1}[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"count": 2}',
    '[TOOL_CALLS] [{"name": "f", "arguments": {"count": 1}}, {"name": "f", "arguments": {"count": 2}}]',
    write_list([("f", {"count": 1}), ("f", {"count": 2})]),
]


def parse(output, **config):
    whole = parse_with("mistral", output, **config)
    assert whole == parse_with("mistral", *output, **config)
    return whole


@pytest.mark.parametrize("output", FORMS)
def test_each_form_is_read_and_held_to_the_schema(output):
    calls = [("f", '{"count": 1}'), ("f", '{"count": 2}')]
    assert parse(f"Now.{output} Sent.") == ("Now.\nSent.", calls)
    assert parse(output, is_single=True) == ("", calls[:1])
    assert parse(f"So: `{output}` calls it.") == (f"So: `{output}` calls it.", [])
    for cut in range(output.index('{"count'), len(output)):
        assert parse(output[:cut], is_whole=False)[0] in "[TOOL_CALLS]"
    assert allows(tool_spec("mistral", obj(count=INTEGER)), output)
    assert not allows(tool_spec("mistral", obj(count=INTEGER | {"maximum": 1})), output)


@pytest.mark.parametrize(
    ("output", "found", "calls"),
    [
        ('[TOOL_CALLS]f{"count": "1"}', "", [("f", '{"count": 1}')]),
        ("[TOOL_CALLS]g[ARGS]", "", [("g", "{}")]),
        ("[TOOL_CALLS]unknown[ARGS]{}", "", [("unknown", "{}")]),
        ('[TOOL_CALLS]{"name": "g"}', "", [("g", "{}")]),
        (
            write_calls([("f", {"text": "[TOOL_CALLS]g[ARGS]{}"})]),
            "",
            [("f", '{"text": "[TOOL_CALLS]g[ARGS]{}"}')],
        ),
        ("Use [TOOL_CALLS] so: [TOOL_CALLS]g[ARGS]{}", "Use [TOOL_CALLS] so:", [("g", "{}")]),
        ("[TOOL_CALLS]g[ARGS] is the form.", "[TOOL_CALLS]g[ARGS] is the form.", []),
        ("[TOOL_CALLS] takes {a}", "[TOOL_CALLS] takes {a}", []),
        ("[TOOL_CALLS][1, 2]", "[TOOL_CALLS][1, 2]", []),
    ],
)
def test_what_models_write_is_understood_or_left_as_text(output, found, calls):
    assert parse(output) == (found, calls)


@pytest.fixture(scope="module")
def nemo(tmp_path_factory):
    return Host(write_model(tmp_path_factory.mktemp("nemo"), FAMILIES["Mistral Nemo"]))


def loop(*ids):
    called = {"role": "assistant", "tool_calls": [call(one, {"n": n}) for n, one in enumerate(ids)]}
    return [called, *({"role": "tool", "tool_call_id": one, "content": "T"} for one in ids)]


@pytest.mark.parametrize(
    "ids", [("call_0123456789abcdef", "toolu_01"), ("same", "same"), (None, None), ("a-b|c[d]e", "")]
)
def test_any_ids_become_nine_letters_and_digits_that_tie_each_result_to_its_call(nemo, ids):
    messages = [{"role": "user", "content": "[INST]"}, *loop(*ids)]
    prompt = nemo.prompt([*messages, *loop(*ids, "a1B2c3D4e")], tools=[tool("read")])
    called, answered = (re.findall(f'"{key}": "([A-Za-z0-9]{{9}})"', prompt) for key in ("id", "call_id"))
    assert called == answered and len(set(called)) == 5 and called[-1] == "a1B2c3D4e"
    assert prompt.startswith(nemo.prompt(messages, tools=[tool("read")]))


def test_turns_that_do_not_alternate_are_merged_or_parted_by_a_blank_one(nemo):
    def said(role, text):
        return {"role": role, "content": text}

    messages = [said("assistant", "A0"), said("user", "U1"), said("user", "U2"), said("assistant", "A1")]
    prompt = nemo.prompt([*messages, *loop("a"), said("user", "U3")])
    assert prompt.startswith("<s>[INST] [/INST]A0</s>[INST]U1\n\nU2[/INST]A1[TOOL_CALLS][")
    assert prompt.endswith("[/TOOL_RESULTS] </s>[INST]U3[/INST]")


def test_a_greeting_and_an_empty_answer_are_not_refused(tmp_path):
    """The newest templates let turns repeat, but not the assistant begin."""
    first = "{{ raise_exception('who asked?') if messages[0].role == 'assistant' }}{% set turns = messages %}"
    family = FAMILIES["Ministral 3"]._replace(template=first + MINISTRAL)
    turns = (("assistant", "A0"), ("user", "U1"), ("assistant", None), ("user", "U2"))
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = Host(write_model(tmp_path, family)).prompt(messages)
    assert prompt.endswith("[INST] [/INST]A0</s>[INST]U1[/INST] </s>[INST]U2[/INST]")
