import json

import pytest

from tests.parsers.support import parse_with

FRAGMENTS = ['{"name": "f"', '<tool_call>{"name": "g", "arguments": {', ', "arguments": ', '"parameters"']


def write_calls(calls):
    objects = (json.dumps({"name": name, "arguments": values}, ensure_ascii=False) for name, values in calls)
    return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)


def test_hermes_does_not_read_parameter_lists():
    output = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
    assert parse_with("hermes", output) == (output, [])


def test_a_raw_line_break_in_a_json_string_is_escaped_however_it_is_split():
    written = '<tool_call>\n{"name": "f", "arguments": {\n"text": "a\n\tb\\n"\n}}\n</tool_call>'
    for pieces in ([written], written):
        _, [(_, arguments)] = parse_with("hermes", *pieces)
        assert json.loads(arguments) == {"text": "a\n\tb\n"}


def test_a_call_that_is_a_python_literal_becomes_json():
    arguments = {"text": 'it\'s "None"\\\x01\U000e0001', "tags": [None, True, {"a": False}, "'"]}
    written = f"<tool_call>\n{ {'name': 'f', 'arguments': arguments} }\n</tool_call>"
    for pieces in ([written], written):
        text, [(name, given)] = parse_with("hermes", *pieces)
        assert (text, name, json.loads(given)) == ("", "f", arguments)


def test_a_backslash_that_escapes_nothing_is_kept():
    _, [(_, given)] = parse_with("hermes", *r'<tool_call>{"name": "f", "arguments": {"text": "\d\users"}}')
    assert json.loads(given) == {"text": r"\d\users"}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{'tags': ('a', ('(b)',)), 'count': 1, }", {"tags": ["a", ["(b)"]], "count": 1}),
        ("{'text': '''it's\n\"so\"''', 'maybe': ''}", {"text": 'it\'s\n"so"', "maybe": ""}),
        ('{"count": "3", "flag": "True", "tags": "[\'a\']"}', {"count": 3, "flag": True, "tags": ["a"]}),
        ('{"tags": ["1", "count", "2"], "count": "few"}', {"tags": ["1", "count", "2"], "count": "few"}),
        ('{"text": "3", "either": "3", "other": "3"}', {"text": "3", "either": "3", "other": "3"}),
    ],
)
def test_arguments_become_json_of_the_types_in_the_schema(written, arguments):
    output = f'<tool_call>\n{{"name": "f", "arguments": {written}}}\n</tool_call>'
    for pieces in ([output], output):
        text, [(_, given)] = parse_with("hermes", *pieces)
        assert (text, json.loads(given)) == ("", arguments)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    "form", ["F\nG", "[F, G]", "```json\nF\nG\n```", "<tool_call>\nF</tool_call><tool_call>G"]
)
def test_calls_are_found_however_they_are_wrapped_between_the_markers(parser, form):
    inside = form.replace("F", '{"name": "f", "arguments": {}}').replace("G", '{"name": "g"}')
    output = f"<tool_call>\n{inside}\n</tool_call>\nDone."
    for pieces in ([output], output):
        assert parse_with(parser, *pieces) == ("Done.", [("f", "{}"), ("g", "{}")])
        assert parse_with(parser, *pieces, is_single=True) == ("", [("f", "{}")])
