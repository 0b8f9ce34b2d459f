"""A model that picks at random among the allowed tokens must still write what was asked for."""

import json
import random
import re

import jsonschema
import msgspec
import numpy as np
import pytest

from ninelives.gpu.worker.constraint import Grammars
from ninelives.messages.steps import Opening, Sampling
from ninelives.specs.speculation import Speculation
from ninelives.text.grammars import matcher
from tests.text.support import PARSERS, Host, tool, write_thinker

pytestmark = pytest.mark.usefixtures("unweighed_grammars")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{2,5}$"},
        "age": {"type": "integer", "minimum": 3, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", 7, None]}},
}
PLAIN = tool(
    "plain",
    strict=True,
    required=["text", "count"],
    text={"type": "string", "description": "Anything"},
    count={"type": "integer", "maximum": 50, "minimum": -5},
    flag={"type": "boolean"},
    unit={"type": "string", "enum": ["c", "cm", "12"]},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    pets=SCHEMA["properties"]["pets"],
)
PLAIN["function"]["parameters"]["$defs"] = SCHEMA["$defs"]
PATTERNED = {"type": "function", "function": {"name": "plain2", "parameters": SCHEMA, "strict": True}}
TOOLS = [PLAIN, PATTERNED, {"type": "function", "function": {"name": "bare"}}]
# The walker leans to these, or it would seldom close a tag.
HABITS = (
    "\n</parameter>",
    "</think>",
    "<think>",
    "<tool_call>",
    '"',
    "}",
    "]",
    "<|im_end|>",
    "\n<parameter=",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"), max_position_embeddings=16384)


@pytest.fixture(scope="module")
def host(folder):
    return Host(folder, **PARSERS)


def allowed(mask, size):
    if mask is None:
        return list(range(size))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def resume(grammars, grammar, output):
    return grammars.open(Opening(0, (0, *output), 1, Sampling(), 1), grammar).result()


def walk(host, valid, seed, grammars=None):
    draw, size, tokens, habit = random.Random(seed), host.spec.model.vocab_size, [], []
    constraint = resume(grammars or Grammars(host.spec), valid.sampling.grammar, [])
    while len(tokens) < valid.max_tokens and not (tokens and tokens[-1] in valid.sampling.stop_token_ids):
        (mask,) = constraint.masks([])
        choices = allowed(mask, size)
        assert choices[-1] < size
        habit = habit or (host.encode(draw.choice(HABITS)) if draw.random() < 0.4 else [])
        if not habit or habit[0] not in choices:
            habit = [draw.choice(choices)]
        tokens.append(habit.pop(0))
        constraint.advance(tokens[-1:])
    return tokens


async def answers(host, count=15, **options):
    valid, grammars = host.valid(**options), Grammars(host.spec)
    return [await host.read(valid, walk(host, valid, seed, grammars)) for seed in range(count)]


def is_valid(text):
    jsonschema.validate(json.loads(text), SCHEMA)
    return not re.search(r"\s{34}", text) and text == text.strip()


def is_nested(text):
    return text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2)


TAGGED = {
    "structures": [{"begin": "<think>a", "schema": {"enum": [1, 2]}, "end": ";"}],
    "triggers": ["<think>"],
}


@pytest.mark.parametrize(
    ("asked", "check"),
    [
        ({"json": SCHEMA}, is_valid),
        ({"json": json.dumps(SCHEMA | {"x-guidance": {"whitespace_pattern": " {40}"}})}, is_valid),
        ({"json": SCHEMA, "disable_any_whitespace": True}, lambda text: is_valid(text) and "\n" not in text),
        ({"json_object": True, "regex": None}, lambda text: isinstance(json.loads(text), dict)),
        ({"regex": r"^\n?\d{2,4}/(é|🙂)+$"}, re.compile(r"\n?[0-9]{2,4}/(é|🙂)+").fullmatch),
        ({"regex": ""}, "".__eq__),
        ({"choice": ["", "a", 'a "b"\n', "🙂"]}, ["", "a", 'a "b"\n', "🙂"].__contains__),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-c]+'}, re.compile("[a-c]+(,[a-c]+)?").fullmatch),
        ({"grammar": 'start: "(" start ")" | "x"'}, is_nested),
        ({"structural_tag": TAGGED}, lambda text: not re.search(r"<think>(?!a\s*[12]\s*;)", text)),
    ],
    ids=lambda value: repr(value)[:24] if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("variables", [{}, {"unopened": True}, {"enable_thinking": False}], ids=str)
async def test_the_text_is_in_the_format_whatever_the_thinking_held(host, asked, check, variables):
    results = await answers(host, structured_outputs=asked, chat_template_kwargs=variables)
    for result in results:
        assert result.finish_reason == "stop"
        assert check(result.text), result.text
    assert any(result.reasoning for result in results) == ("enable_thinking" not in variables)


def check_calls(results):
    schemas = {one["function"]["name"]: one["function"].get("parameters", {"const": {}}) for one in TOOLS}
    for result in results:
        assert result.finish_reason == ("tool_calls" if result.tool_calls else "stop")
        for call in result.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    return {call.name for result in results for call in result.tool_calls}


@pytest.mark.parametrize("parser", ["qwen3_coder", "hermes", "none"])
async def test_a_forced_call_is_valid_with_any_parser_or_none(folder, parser):
    host = Host(folder, tool_call_parser=parser, reasoning_parser="qwen3")
    results = await answers(host, 60, tools=TOOLS, tool_choice="required", structured_outputs={"regex": "a"})
    assert check_calls(results) == {"plain", "plain2", "bare"}
    assert all(result.tool_calls and not result.text for result in results)
    assert any(len(result.tool_calls) > 1 for result in results)

    named = await answers(host, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "plain"}})
    assert check_calls(named) == {"plain"}
    assert {len(result.tool_calls) for result in named} == {1}
    assert ("<function=plain>" in host.tokenizer.decode(named[0].token_ids)) == (parser == "qwen3_coder")


async def test_under_auto_a_call_is_optional_but_strict(host):
    results = await answers(host, 60, tools=TOOLS)
    assert check_calls(results) == {"plain", "plain2", "bare"}
    assert {(bool(r.text), bool(r.tool_calls)) for r in results} >= {(True, True), (True, False)}

    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[2:]}}
    assert check_calls(await answers(host, tools=TOOLS, tool_choice=narrowed)) == {"bare"}


async def test_tools_and_a_format_give_one_or_the_other(host):
    results = await answers(host, 40, tools=TOOLS, structured_outputs={"json": SCHEMA})
    assert check_calls(results)
    for result in results:
        output = host.tokenizer.decode(result.token_ids)
        assert (result.text == "") == bool(result.tool_calls), output
        assert result.tool_calls or (result.text[0] == "{" and is_valid(result.text)), output
    assert any(result.text for result in results)


async def test_with_no_reasoning_parser_a_grammar_binds_from_the_first_token(folder):
    host = Host(folder, reasoning_parser="none")
    results = await answers(host, structured_outputs={"json": SCHEMA}, thinking_token_budget=3)
    assert all(is_valid(result.text) for result in results)


async def test_stop_tokens_are_held_off_until_nothing_else_may_follow(host):
    options = {"structured_outputs": {"regex": "[ab]{1,9}"}, "reasoning_effort": "none"}
    assert {len(r.text) for r in await answers(host, **options, min_tokens=7)} == {7, 8, 9}
    for holding in ({"min_tokens": 50}, {"ignore_eos": True}):
        results = await answers(host, **options, **holding)
        assert {(len(result.text), result.finish_reason) for result in results} == {(9, "stop")}
    options["structured_outputs"] = {"regex": "[ab]{3}"}
    assert {r.text for r in await answers(host, **options, stop_token_ids=host.encode("b"))} == {"aaa"}


@pytest.mark.parametrize("budget", [0, 1, 3])
async def test_a_budget_closes_the_thinking(host, budget):
    results = await answers(host, thinking_token_budget=budget, max_tokens=9, ignore_eos=True)
    assert max(result.usage.reasoning_tokens for result in results) == budget + 1


async def test_bad_words_are_avoided_unless_the_grammar_leaves_nothing_else(host):
    options = {"reasoning_effort": "none", "bad_words": ["xy", "z"]}
    texts = {r.text for r in await answers(host, structured_outputs={"regex": "[xyz]{3}"}, **options)}
    assert texts == {"xxx", "yxx", "yyx", "yyy"}
    assert {r.text for r in await answers(host, structured_outputs={"regex": "z"}, **options)} == {"z"}


def with_drafts(spec):
    return Grammars(msgspec.structs.replace(spec, speculation=Speculation(method="ngram", drafts=4)))


def follow(constraint, tokens, draw, size):
    """The masks that a worker sees along `tokens`, as it tries right and wrong drafts."""
    seen = []
    while len(seen) < len(tokens):
        ahead = tokens[len(seen) : -1]
        drafts = ahead[: draw.randint(0, 4)] if draw else []
        masks = constraint.masks(drafts)
        if masks and drafts and draw.random() < 0.5:
            wrong = draw.randrange(len(masks))
            drafts = [*drafts[:wrong], draw.choice(allowed(masks[wrong], size)), draw.randrange(size)]
            masks = constraint.masks(drafts)
        if not masks:
            break
        right = next((i for i, pair in enumerate(zip(drafts, ahead, strict=False)) if len(set(pair)) > 1), 9)
        masks = masks[: min(right, len(ahead)) + 1]
        kept = constraint.advance(tokens[len(seen) : len(seen) + len(masks)])
        seen += [allowed(mask, size) for mask in masks[:kept]]
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_drafts_and_resuming_change_no_mask(host, seed):
    valid = host.valid(
        tools=TOOLS, tool_choice="required", thinking_token_budget=4, bad_words=["ab"], min_tokens=9
    )
    grammars, grammar, size = with_drafts(host.spec), valid.sampling.grammar, host.spec.model.vocab_size
    tokens = walk(host, valid, seed)
    plain = follow(resume(grammars, grammar, []), tokens, None, size)
    assert len(plain) == len(tokens)
    assert follow(resume(grammars, grammar, []), tokens, random.Random(seed), size) == plain
    for cut in [*range(12), *range(12, len(tokens), 19)]:
        assert (
            follow(resume(grammars, grammar, tokens[:cut]), tokens[cut : cut + 9], None, size)
            == plain[cut : cut + 9]
        )


def test_where_the_fuel_runs_out_does_not_depend_on_drafts_or_resuming(host, monkeypatch):
    asked = {"regex": r"([a-z]{0,9}[a-m][a-z ]{12}\d){9}"}
    valid = host.valid(structured_outputs=asked, reasoning_effort="none")
    grammar, size, tokens = valid.sampling.grammar, host.spec.model.vocab_size, walk(host, valid, 0)
    ends = set()
    for limits in [{"step_lexer_fuel": 500 * 3**i} for i in range(6)] + [{"max_lexer_states": 300}]:
        monkeypatch.setattr(matcher, "LIMITS", limits)
        grammars = with_drafts(host.spec)
        end = len(follow(resume(grammars, grammar, []), tokens, None, size))
        ends.add(end)
        for seed in range(8):
            assert len(follow(resume(grammars, grammar, []), tokens, random.Random(seed), size)) == end
        for cut in range(0, end, 7):
            assert cut + len(follow(resume(grammars, grammar, tokens[:cut]), tokens[cut:], None, size)) >= end
    assert len(ends - {0, len(tokens)}) >= 2
