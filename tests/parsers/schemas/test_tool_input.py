"""A custom tool's grammar holds its input, though that is written as a JSON string."""

import json
import random
import re

import pytest

from ninelives.parsers.base import InputGrammar
from ninelives.parsers.hermes import HermesToolParser
from tests.parsers.schemas.shapes import STRING, obj
from tests.parsers.schemas.walking import allows, answers, compile_spec, tool_spec

EDITS = r"""
start: "Begin"i LF edit+ "End" LF?  // "a comment
edit: "file " /(.+)/ LF (("+" | "-") /(.*)/ LF)+ -> change
%import common.LF
"""
SUMS = r"""
start: item ("+" item)~0..2
item: INT | ESCAPED_STRING | "!".."#" | "(" start ")"
%import common (INT, ESCAPED_STRING, WS)
%ignore WS
"""


def spec_of(parser, syntax, definition):
    return tool_spec(parser, obj(input=STRING), strict=None, grammar=InputGrammar(syntax, definition))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("syntax", "definition", "right", "wrong"),
    [
        ("regex", r'^say "\w+"\s\d$', 'say "é"\n1', 'say "é"1'),
        ("regex", r"(?s).*", 'a"\\\n', None),
        ("lark", EDITS, 'BEGIN\nfile a\n+\t"\\n"\n-\nEnd\n', "Begin\nfile a\nb\nEnd"),
        ("lark", SUMS, '1 +\n("a\\"" + #)', "1 + 2 + 3 + 4"),
    ],
)
def test_the_input_must_match(parser, syntax, definition, right, wrong):
    spec = spec_of(parser, syntax, definition)
    assert allows(spec, HermesToolParser.write_call("f", {"input": right}))
    assert not allows(spec, HermesToolParser.write_call("f", {"input": wrong}))


def test_a_raw_line_break_ends_a_terminal_that_an_escaped_one_cannot():
    spec = spec_of("hermes", "lark", 'start: /.+/ "\\n" start?')
    assert allows(spec, HermesToolParser.write_call("f", {"input": "a\nb\n"}).replace("\\n", "\n"))


def test_whatever_is_forced_is_json_whose_input_matches():
    pattern = r'(?i)[^a-z]{3}"\\[\t-\r]/n'
    found = list(answers(spec_of("hermes", "regex", pattern), random.Random(0), 30))
    assert len(found) == 30
    assert all(re.fullmatch(pattern, json.loads(arguments)["input"]) for arguments, _ in found)


@pytest.mark.parametrize(
    ("syntax", "definition", "named"),
    [("regex", "(?=a)b", "look-around"), ("lark", "start: %json {}", "%json"), ("lark", "start: x", "x")],
)
def test_what_cannot_be_enforced_is_refused(syntax, definition, named):
    with pytest.raises(ValueError, match=named):
        compile_spec(spec_of("hermes", syntax, definition))
