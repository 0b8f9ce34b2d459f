"""A model that picks at random among the bytes that a grammar allows, and leans to closing what is open."""

import msgspec

from ninelives.parsers.base import Tool, ToolCall
from ninelives.text.grammars.answers import needs_validation, validate
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.protocol import Answer
from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs, Vocabulary, write_grammar_spec
from tests.parsers.support import make_config, parse_with

ENDS = [b"\n</parameter>", b"</arg_value>", b'<|"|>']
HABITS = [*ENDS, b'"', b"}", b"]", b",", b"@"]
_PIECES = [*(bytes([one]) for one in range(256)), *ENDS]
MATCHERS = Matchers(msgspec.msgpack.encode(Vocabulary(_PIECES, [])))
_LIKED = [_PIECES.index(habit) for habit in HABITS]


def format_spec(schema):
    return GrammarSpec(StructuredOutputs(json=schema), None)


def tool_spec(parser, parameters, *, strict=True, other_content="nothing"):
    tools = {"f": Tool("f", parameters, strict)}
    return GrammarSpec(
        None, make_config(parser, other_content, is_enforced=True, is_single=True, tools=tools)
    )


def compile_spec(spec):
    return MATCHERS.compile(write_grammar_spec(spec))


def allows(spec, output):
    matcher, tokens = compile_spec(spec), list(output.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walk(matcher, rng, limit=3000):
    """An output that has ended by itself, or None. A dead end fails the test."""
    matcher, output = matcher.deep_copy(), b""
    for _ in range(limit):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        assert mask and not matcher.is_error(), (output, matcher.get_error())
        if mask >> MATCHERS.end & 1:
            return output.decode()
        liked = [token for token in _LIKED if mask >> token & 1]
        if not liked or rng.random() < 0.7:
            liked = [token for token in range(32, 127) if mask >> token & 1]
        token = rng.choice(liked or [token for token in range(MATCHERS.end) if mask >> token & 1])
        matcher.consume_token(token)
        output += _PIECES[token]
    return None


def answers(spec, rng, count):
    """The JSON of each answer that ends by itself, and the reason why the engine would fail it, if any."""
    matcher, is_validated = compile_spec(spec), needs_validation(spec)
    for output in filter(None, (walk(matcher, rng) for _ in range(count))):
        answer, reason = Answer(output, []), None
        if config := spec.tool_config:
            settings = {"other_content": "nothing", "is_enforced": True, "tools": config.tools}
            _, [(name, output)] = parse_with(config.parser, output, **settings)
            answer = Answer("", [ToolCall(0, name, output)])
        try:
            if is_validated:
                validate(spec, answer)
        except ValueError as error:
            reason = str(error)
        yield output, reason
