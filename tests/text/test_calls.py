import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninelives.text.calls import CallParser, merge_call_deltas
from ninelives.text.tools import ToolCallConfig, read_tools
from tests.text.support import tool

TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "tags": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "number", "object"]},
    "level": {"enum": [1, 2]},
    "place": {"$ref": "#/properties/tags"},
    "loop": {"$ref": "#/properties/loop"},
    "any": {},
}
TOOLS = read_tools([tool("f", **TYPES), tool("g")])


def parser(form="xml", other_content="text", *, is_enforced=False, is_single=False):
    return CallParser(
        ToolCallConfig(
            tools=TOOLS, form=form, other_content=other_content, is_enforced=is_enforced, is_single=is_single
        )
    )


def parse(*pieces, is_whole=True, **kind):
    one = parser(**kind)
    results = [*map(one.push, pieces), one.finish("", is_whole=is_whole)]
    calls = [piece for _, own in results for piece in own]
    assert [piece.index for piece in calls if piece.name] == list(range(one.count))
    text = "".join(text for text, _ in results) + one.trailing_text
    return text, [(c.name, c.arguments) for c in merge_call_deltas(calls)]


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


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
    ("output", "text", "calls"),
    [
        (f"Now.\n\n{xml('f', count=1)}\n{xml('g')} bye", "Now.\nbye", [("f", '{"count": 1}'), ("g", "{}")]),
        (f"{xml('g')}\nAnd now\n\n{xml('g')}Done.\n", "And now\nDone.", [("g", "{}")] * 2),
        ('<tool_call>{"name": "g"}}\n</tool_call> Sent.', "Sent.", [("g", "{}")]),
        ('<tool_call>{"name": "g"}}\n</tool_c', "", [("g", "{}")]),
        ("<tool_call><function=g></tool_call>Sent.", "Sent.", [("g", "{}")]),
        ("<function=g></function> Sent.", "Sent.", [("g", "{}")]),
        ("<function=g></function>\n</tool_call>", "", [("g", "{}")]),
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


def test_hermes_does_not_read_parameter_lists():
    assert parse(xml("g"), form="json") == (xml("g"), [])


def test_a_tag_inside_a_formatted_answer_is_text():
    answer = json.dumps({"a": '<tool_call>{"name": "g"}', "b": xml("g")})
    assert parse(*answer, other_content="format", is_enforced=True) == (answer, [])
    assert parse(*xml("g"), other_content="format", is_enforced=True) == ("", [("g", "{}")])


def test_arguments_that_were_cut_short_are_never_closed():
    for output in (xml("f", text="abc", count=12), '<tool_call>{"name": "f", "arguments": {"count": 12}'):
        for cut in range(output.rindex("12") + 3):
            for _, arguments in parse(output[:cut], is_whole=False)[1]:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


@pytest.mark.parametrize(
    "start",
    [
        "<tool_call>\n<function=f>\n<parameter=text>\n",
        "<tool_call>\n<function=f>\n<parameter=maybe>\n",
        '<tool_call>\n{"name": "f", "arguments": {"text": "',
    ],
)
def test_a_long_string_streams_as_it_comes(start):
    one = parser()
    assert one.push(start + "first")[1][0].name == "f"
    assert [one.push(word)[1][0].arguments for word in (" second", " third")] == [" second", " third"]


def test_a_single_call_ends_the_answer():
    one = parser(is_single=True)
    assert [call.name for call in one.push(xml("g") + xml("f"))[1]] == ["g"]
    assert one.is_done


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<function=",
        "<function=f>",
        "</function>",
        "</parameter>",
        "<parameter=",
    ),
    *(f"<parameter={key}>" for key in TYPES),
    *('{"name": "f"', '"name"', ', "arguments": ', "true", "None", "nul", "12", "é", "word", "\\u00"),
    *'<>{}[]":,\\ \n',
    "<tool_call>\n<function=f>\n",
    '<tool_call>{"name": "g", "arguments": {',
]
KINDS = st.fixed_dictionaries(
    {
        "form": st.sampled_from(["xml", "xml", "json", "bare"]),
        "other_content": st.sampled_from(["text", "text", "format", "nothing"]),
        "is_enforced": st.booleans(),
        "is_single": st.booleans(),
        "is_whole": st.booleans(),
    }
)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=5, max_size=30), st.sets(st.integers(0, 200)), KINDS)
def test_any_split_of_any_output_gives_the_same_result(fragments, cuts, kind):
    output, cuts = "".join(fragments), sorted(cuts)
    pieces = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(output, **kind) == parse(*pieces, **kind) == parse(*output, **kind)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "text": st.text(),
            "count": st.integers(),
            "flag": st.booleans(),
            "tags": st.lists(st.text() | st.none()),
        },
    )
)
def test_arguments_come_back_as_a_template_wrote_them(arguments):
    written = {key: json.dumps(value) if key == "tags" else value for key, value in arguments.items()}
    for output in (xml("f", **written), "<tool_call>" + json.dumps({"name": "f", "arguments": arguments})):
        _, [(name, parsed)] = parse(*output)
        assert (name, json.loads(parsed)) == ("f", arguments)


def test_a_raw_line_break_in_a_json_string_is_escaped_however_it_is_split():
    written = '<tool_call>\n{"name": "f", "arguments": {\n"text": "a\n\tb\\n"\n}}\n</tool_call>'
    for pieces in ([written], written):
        _, [(_, arguments)] = parse(*pieces, form="json")
        assert json.loads(arguments) == {"text": "a\n\tb\n"}
