import json

import pytest

from ninelives.parsers.harmony import read_header
from tests.parsers.support import parse_with

FRAGMENTS = ["<|start|>assistant<|channel|>commentary to=functions.f", " <|constrain|>json<|message|>{"]


def write_calls(calls):
    return "".join(
        f"<|start|>assistant<|channel|>commentary to=functions.{name} <|constrain|>json"
        f"<|message|>{json.dumps(values, ensure_ascii=False)}<|call|>"
        for name, values in calls
    )


@pytest.mark.parametrize(
    ("header", "recipient"),
    [
        ("<|channel|>commentary to=functions.f <|constrain|>json", "f"),
        ("<|channel|>commentary to=functions.f<|constrain|>json", "f"),
        ("<|channel|>commentary to=functions.f json", "f"),
        (" to=functions.f<|channel|>commentary json", "f"),
        (" to=functions.f<|channel|>commentary to=functions.f", "f"),
        ("<|channel|>analysis to=functions.f code", "f"),
        ("<|channel|>commentary to=functions.f<|channel|>commentary", "f"),
        ("<|channel|>commentary to=assistant<|channel|>commentary to=functions.f", "f"),
        ("<|channel|>commentary to=functions.fjson", "f"),
        ("<|channel|>commentary to=functions.functions.f", "f"),
        ("<|channel|>commentary to=functions.f?", "f"),
        ("<|channel|>commentary to=f", "f"),
        ("<|channel|>commentary functions.f", "f"),
        ("<|channel|>f<|channel|>commentary", "f"),
        ("<|channel|>commentary to=functions.my tool <|constrain|>json", "my tool"),
        ("<|channel|>commentary to=functions.to_json", "to_json"),
        ("<|channel|>commentary to=functions.web-search.v2 json", "web-search.v2"),
        ("<|channel|>analysis to=browser.search code", "browser.search"),
        ("<|channel|>commentary to=user_lookup", "user_lookup"),
        ("<|channel|>commentary to=<|constrain|>json", ""),
        ("<|channel|>commentary to=assistant", ""),
        ("<|channel|>final <|constrain|>json", ""),
    ],
)
def test_the_recipient_is_found_wherever_the_model_puts_it(header, recipient):
    assert (
        read_header(f"<|start|>assistant{header}", {"f", "my tool", "to_", "to_json"}).recipient == recipient
    )


@pytest.mark.parametrize(
    ("name", "body", "arguments"),
    [
        ("g", "", {}),
        ("f", ' {"count": "3", "tags": [True]} and so on', {"count": 3, "tags": [True]}),
        ("python", 'print("a")\n', {"input": 'print("a")\n'}),
    ],
)
def test_any_body_becomes_a_json_object(name, body, arguments):
    output = f"<|start|>assistant<|channel|>commentary to={name}<|message|>{body}<|call|>"
    for pieces in ([output], output):
        text, [(called, given)] = parse_with("openai", *pieces)
        assert (text, called, json.loads(given)) == ("", name, arguments)
