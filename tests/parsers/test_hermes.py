import json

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
