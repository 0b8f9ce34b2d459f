"""A custom tool's grammar binds its text, in every format of call."""

import json

import pytest

from ninelives.parsers.registry import tool_parser_class
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.spec import GrammarSpec, write_grammar_spec
from ninelives.text.loading import pack_vocabulary
from ninelives.text.tokenizer import byte_tokenizer
from ninelives.text.tools import read_tools
from tests.parsers.support import PARSERS, make_config, parse_with
from tests.text.support import tool

EDITS = r"""
// A file, and the lines to add to it.
start: head line+ "== End" LF?
head: "== File: " /(.+)/ LF
line: ("+" | "-") /(.*)/ LF -> change
    | "@@"i LF
%import common.LF
"""
SUMS = """
?start: sum
sum: atom | sum "+" atom
atom.2: NUMBER | "(" sum ")" | "a".."c" ~ 2..3
%import common (NUMBER, WS_INLINE)
%ignore WS_INLINE
"""
CASES = [
    ("lark", EDITS, ['== File: a/é.py\n+print("\\n")\t\n-\n@@\n== End', "== File: b\n+\n== End\n"], True),
    ("lark", EDITS, ["== File: a\n== End", "== File: a\nx\n== End", "== File: a\n+x\n== End\n\n", ""], False),
    ("lark", SUMS, ["1", " 1.5 + (2+ab) ", "(((1+2))+3)+abc", "1+" * 99 + "1"], True),
    ("lark", SUMS, ["1 2", "(1", "a", "abca", "1+"], False),
    ("lark", 'start: "a" start | "b"', ["b", "a" * 99 + "b"], True),
    ("lark", r"start: /[\s\S]+/", ["any\n\ttext </p> \\"], True),
    ("lark", r'start: "a\x2f" ["b"] "\\x"{2}', ["a/\\x\\x", "a/b\\x\\x"], True),
    ("regex", r'^\d{2}/"(a|b)"$', ['12/"a"'], True),
    ("regex", r'^\d{2}/"(a|b)"$', ['1/"a"', '12/"a" ', '12/"c"'], False),
]


@pytest.fixture(scope="module")
def matchers():
    return Matchers(pack_vocabulary(byte_tokenizer(), 256))


def tools_with(syntax, definition):
    edit = tool("edit", input={"type": "string"})
    edit["function"]["input_grammar"] = {"syntax": syntax, "definition": definition}
    return read_tools([edit, tool("other")])


def compiled(matchers, parser, tools):
    config = make_config(parser, "nothing", is_enforced=True, tools=tools)
    return matchers.compile(write_grammar_spec(GrammarSpec(None, config)))


@pytest.mark.parametrize("parser", [None, *PARSERS])
@pytest.mark.parametrize(("syntax", "definition", "texts", "are_allowed"), CASES)
def test_just_the_texts_of_the_grammar_can_be_written(
    matchers, parser, syntax, definition, texts, are_allowed
):
    tools = tools_with(syntax, definition)
    matcher = compiled(matchers, parser, tools)
    for text in texts:
        written = tool_parser_class(parser).write_call("edit", {"input": text})
        tokens = [*written.encode(), matchers.end]
        assert (matcher.validate_tokens(tokens) == len(tokens)) == are_allowed, text
        _, ((_, arguments),) = parse_with(parser, written, is_enforced=True, tools=tools)
        assert json.loads(arguments) == {"input": text}


def test_a_text_that_may_be_anything_still_ends_at_its_tag(matchers):
    matcher = compiled(matchers, "qwen3_coder", tools_with("regex", r"[\s\S]+"))
    ended = b"<tool_call>\n<function=edit>\n<parameter=input>\na\n</parameter>"
    assert matcher.validate_tokens([*ended, *b"more"]) == len(ended)


DOUBLING = "\n".join(f"r{i}: r{i + 1} r{i + 1}" for i in range(40))


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("start: other", "does not define other"),
        ('first: "a"', "does not define start"),
        ('start: ("a"', r"where '\)' belongs"),
        ("start: <|im_end|>", "'<' where a name belongs"),
        ("start: A\n%import common.A", "no terminal A"),
        ('start: "a" start', "matches no text"),
        (f'start: r0\n{DOUBLING}\nr40: "a"', "over 262144 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_cannot_be_used_is_refused_with_the_reason(matchers, definition, words):
    with pytest.raises(ValueError, match=words):
        compiled(matchers, "hermes", tools_with("lark", definition))
