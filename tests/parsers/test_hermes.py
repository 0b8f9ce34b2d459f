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
