import json
from functools import partial

import pytest

from tests.parsers import test_hermes
from tests.parsers.support import TYPES, make_parser, parse_with

FRAGMENTS = [
    *("<function=", "<function=f>", "</function>", "<parameter=", "</parameter>"),
    *(f"<parameter={key}>" for key in TYPES),
    "<tool_call>\n<function=f>\n",
    *test_hermes.FRAGMENTS,
]

parse = partial(parse_with, "qwen3_coder")


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def write_calls(calls):
    def written(values):
        return {key: json.dumps(one) if isinstance(one, list) else one for key, one in values.items()}

    return "\n".join(xml(name, **written(values)) for name, values in calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *[("text", text, text) for text in ("123", "null", "True", "", '\n a < b "é"\\\n', "<tool_call>")],
        ("count", " 3 ", 3),
        ("count", "three", "three"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("tags", '["a", {"b": null}]', ["a", {"b": None}]),
        ("tags", "[1, ", "[1, "),
        ("tags", "[" * 5000, "[" * 5000),
        (
            "tags",
            "['a', \"b's\", (1, 2,), {'k': None, 3: True},]",
            ["a", "b's", [1, 2], {"k": None, "3": True}],
        ),
        ("tags", r"['\'\"\x41\d\n', '''a'b''', 'None, ]']", ["'\"A\\d\n", "a'b", "None, ]"]),
        ("tags", '[{"a": "b\n\tc"}]', [{"a": "b\n\tc"}]),
        ("tags", '"[1]"', [1]),
        ("tags", "[a, 'b']", "[a, 'b']"),
        ("either", "{'a': 1}", {"a": 1}),
        ("border", "None", "None"),
        ("border", "null", None),
        ("whole", "5.5", "5.5"),
        ("whole", "None", None),
        ("maybe", "none", "none"),
        ("maybe", "None", None),
        ("maybe", "none of it", "none of it"),
        ("maybe", "5", "5"),
        ("either", "5.5", 5.5),
        ("either", "5 cats", "5 cats"),
        ("either", "[5]", "[5]"),
        ("level", "2", 2),
        ("place", "[]", []),
        ("loop", "7", 7),
        ("any", "true", True),
        ("undeclared", "7", "7"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_value_takes_the_type_that_its_schema_gives(key, written, value):
    _, [(_, arguments)] = parse(*xml("f", **{key: written}))
    assert json.dumps(json.loads(arguments)) == json.dumps({key: value})


@pytest.mark.parametrize(
    "value",
    [
        "<job>\n  <parameter>a</parameter>\n</job>",
        "<function>\n<parameter>\na\n</parameter>\n</function>\n</job>",
        "a\n</parameter>",
        "a\n</function>\nb\n</tool_call>\nc",
        "a\n<parameter=other>\nb\n<parameter=text>",
        f"Call it so:\n{xml('f', count=1, flag=True)}\nThat is all.",
        f"{xml('f', text=xml('g'))}\n{xml('g')}",
        test_hermes.write_calls([("g", {})] * 2),
        "Open it with <function=f> or\n<function=g> first.",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"count": 2}])
def test_a_tag_ends_a_value_only_where_the_calls_own_markup_follows(value, rest):
    output = f"{xml('f', text=value, **rest)}\n{xml('g')} Done."
    expected = ("Done.", [("f", json.dumps({"text": value} | rest)), ("g", "{}")])
    assert parse(output) == parse(*output) == expected


def test_a_quoted_call_that_never_closes_leaves_the_last_tags_alone():
    value = "<function=f>\n<parameter=count>\n1"
    assert parse(*xml("f", text=value)) == ("", [("f", json.dumps({"text": value}))])


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (f"Now.\n\n{xml('f', count=1)}\n{xml('g')} bye", "Now.\nbye", [("f", '{"count": 1}'), ("g", "{}")]),
        (f"{xml('g')}\nAnd now\n\n{xml('g')}Done.\n", "And now\nDone.", [("g", "{}")] * 2),
        ('<tool_call>{"name": "g"}}\n</tool_call> Sent.', "Sent.", [("g", "{}")]),
        ('<tool_call>{"name": "g"}}\n</tool_c', "", [("g", "{}")]),
        ("<tool_call><function=g></tool_call>Sent.", "Sent.", [("g", "{}")]),
        ("<function=g></function> Sent.", "Sent.", [("g", "{}")]),
        ("<function=g></function>\n</tool_call>", "", [("g", "{}")]),
        ("The tag <function=g> opens it.", "The tag <function=g> opens it.", []),
        ("Use <tool_call><function=g> for it.", "Use <tool_call><function=g> for it.", []),
        (f"{xml('g')}\n</function>\n</tool_call>\n<tool_call>", "", [("g", "{}")]),
        ("<tool_call><function=g></function> Sent.", "Sent.", [("g", "{}")]),
        ("a < b \n", "a < b \n", []),
        ("Use <tool_call> tags.", "Use <tool_call> tags.", []),
        ("<function=h> is none", "<function=h> is none", []),
        ("<function=g>\n</function>", "", [("g", "{}")]),
        (xml("unknown"), "", [("unknown", "{}")]),
        (
            "<tool_call><function=f><parameter=count>1\n<parameter=text>\na\n</function>",
            "",
            [("f", '{"count": 1, "text": "a"}')],
        ),
        (
            "<function=f>\n<parameter=count>\n1\n</tool_call>" + xml("g"),
            "",
            [("f", '{"count": 1}'), ("g", "{}")],
        ),
        ("<tool_call>\n<function=f>\n<parameter=text>\nab", "", [("f", '{"text": "ab"}')]),
        (
            '<tool_call>\n{"name": "f", "arguments": {"a": "}\\""}}\n</tool_call>',
            "",
            [("f", '{"a": "}\\""}')],
        ),
        ('<tool_call>{"arguments": {"a": [1]}, "id": 5, "name": "f"}', "", [("f", '{"a": [1]}')]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ('<tool_call>{"name": "g", "arguments": null}', "", [("g", "{}")]),
        (
            '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>' + xml("g"),
            "",
            [("f", '{"a": [1'), ("g", "{}")],
        ),
        ('<tool_call>{"a": 1, "b": 2}</tool_call>', '<tool_call>{"a": 1, "b": 2}</tool_call>', []),
    ],
)
def test_what_models_write_is_understood_or_left_as_text(output, text, calls):
    assert parse(output) == parse(*output) == (text, calls)


@pytest.mark.parametrize(
    "start",
    [
        "<tool_call>\n<function=f>\n<parameter=text>\n",
        "<tool_call>\n<function=f>\n<parameter=maybe>\n",
        '<tool_call>\n{"name": "f", "arguments": {"text": "',
    ],
)
def test_a_long_string_streams_as_it_comes(start):
    one = make_parser("qwen3_coder")
    assert one.push(start + "first")[1][0].name == "f"
    assert [one.push(word)[1][0].arguments for word in (" second", " third")] == [" second", " third"]
