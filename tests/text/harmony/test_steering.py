"""A model that picks at random among the allowed tokens must still write Harmony, and what was asked for."""

import json
import random

import jsonschema
import pytest

from ninelives.errors import InvalidRequest
from ninelives.gpu.worker.constraint import Grammars
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.protocol import Output
from ninelives.text.grammars.sandbox import _follow
from ninelives.text.thinking import follow
from tests.gpu.worker.test_constraint import SCHEMA, TOOLS, allowed, check_calls, resume
from tests.text.harmony.support import ANSWER, MARKERS, NEXT, THINK, call_to, spelled

pytestmark = pytest.mark.usefixtures("unweighed_grammars")

HELLO = {"role": "user", "content": "Hello"}
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}
FORMAT = {"structured_outputs": {"json": SCHEMA}}


def walk(host, grammars, valid, seed):
    """It leans to every marker, and to spelling out a call. Half-way, it moves to a new worker."""
    draw, size, tokens, habit = random.Random(seed), host.spec.model.vocab_size, [], []
    habits = [*map(host.encode, (*MARKERS, *3 * '"}]')), spelled(host, "<|start|>assistant<|channel|>")]
    constraint, moved_at = resume(grammars, valid.sampling.grammar, []), draw.randint(1, 60)
    while not (tokens and tokens[-1] in valid.sampling.stop_token_ids):
        (mask,) = constraint.masks([])
        if len(tokens) == moved_at:
            constraint = resume(grammars, valid.sampling.grammar, tokens)
            assert allowed(constraint.masks([])[0], size) == allowed(mask, size)
        choices = allowed(mask, size)
        habit = habit or (list(draw.choice(habits)) if draw.random() < 0.6 else [])
        if not habit or habit[0] not in choices:
            habit = [draw.choice([one for one in choices if one not in valid.eos_token_ids] or choices)]
        tokens.append(habit.pop(0))
        constraint.advance(tokens[-1:])
    return tokens


async def answers(host, count=12, messages=(HELLO,), **options):
    valid, grammars = host.validator.chat(list(messages), options)[0], Grammars(host.spec)
    return [await host.read(valid, walk(host, grammars, valid, seed)) for seed in range(count)]


def check_formats(results):
    for result in results:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), SCHEMA)


@pytest.mark.parametrize("effort", ["high", "none"])
async def test_a_format_holds_the_final_message_alone(host, effort):
    results = await answers(host, **FORMAT, reasoning_effort=effort)
    check_formats(results)
    assert any(result.reasoning for result in results) == (effort != "none")


@pytest.mark.slow
async def test_a_forced_call_is_valid(host):
    results = await answers(host, tools=TOOLS, tool_choice="required")
    assert check_calls(results) == {"plain", "plain2", "bare"}
    assert all(len(result.tool_calls) == 1 and not result.text for result in results)
    assert any(result.reasoning for result in results)
    named = await answers(
        host, 5, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "plain"}}
    )
    assert [result.tool_calls[0].name for result in named] == ["plain"] * 5


@pytest.mark.slow
async def test_under_auto_a_call_is_optional_but_strict(host):
    results = await answers(host, 60, tools=TOOLS)
    assert check_calls(results) == {"plain", "plain2", "bare"}
    kinds = {(bool(result.text), bool(result.tool_calls)) for result in results}
    assert kinds >= {(True, True), (True, False), (False, True)}


async def test_tools_and_a_format_give_one_or_the_other(host):
    results = await answers(host, 16, tools=TOOLS, **FORMAT)
    assert check_calls(results)
    assert all(bool(result.text) != bool(result.tool_calls) for result in results)
    answered = [result for result in results if result.text]
    assert answered
    check_formats(answered)


async def test_a_custom_tools_text_keeps_to_its_grammar(host):
    custom = {"name": "sum", "input_grammar": {"syntax": "regex", "definition": r"\d\+\d"}}
    for result in await answers(host, 4, tools=[{"function": custom}], tool_choice="required"):
        assert json.loads(result.tool_calls[0].arguments)["input"][1] == "+"


async def test_tool_choice_none_leaves_the_model_no_way_to_call(host):
    for result in await answers(host, tools=TOOLS, tool_choice="none"):
        output = host.tokenizer.decode(result.token_ids)
        assert ANSWER in output and "to=" not in output and output.endswith("<|return|>")


async def test_with_thinking_off_a_model_that_has_tools_cannot_think(host):
    results = await answers(host, tools=TOOLS[2:], reasoning_effort="none")
    assert {result.usage.reasoning_tokens for result in results} == {0}
    assert {bool(result.tool_calls) for result in results} == {True, False}


@pytest.mark.parametrize("budget", [0, 3])
async def test_a_budget_covers_all_the_thinking(host, budget):
    results = await answers(host, thinking_token_budget=budget)
    markup, between = len(host.encode(f"{THINK}<|end|>")), len(host.encode("<|start|>assistant"))
    used = set()
    for result in results:
        output = host.tokenizer.decode(result.token_ids)
        count = output.count(THINK)
        used.add(result.usage.reasoning_tokens - count * markup - max(0, count - 1) * between)
        assert ANSWER in output
    assert max(used) == budget


def test_a_spent_budget_forces_the_way_to_the_answer_before_a_grammar(host):
    options = {"thinking_token_budget": 2, "structured_outputs": {"regex": "a"}}
    (valid,) = host.validator.completion(f"<|start|>assistant{THINK}", options)
    steering, forced = follow(None, valid.sampling.grammar.channels), []
    for token in host.encode("ab"):
        assert not steering.choices
        steering.for_grammar(token, b"")
    while steering.choices:
        forced += steering.choices
        steering.for_grammar(forced[-1], b"")
    assert forced == host.encode(NEXT + ANSWER)


async def test_a_grammar_holds_after_a_prefill(host):
    thinking, text = ({"role": "assistant", key: "So"} for key in ("reasoning", "content"))
    check_formats(await answers(host, 4, [HELLO, thinking], **FORMAT, **CONTINUED))
    check_formats(await answers(host, 4, [HELLO, text], **FORMAT, **CONTINUED, tools=TOOLS))
    forced = await answers(host, 4, [HELLO, text], **CONTINUED, tools=TOOLS, tool_choice="required")
    assert check_calls(forced) and all(result.tool_calls and not result.text for result in forced)
    with pytest.raises(InvalidRequest, match="ends in a header"):
        host.validator.completion("<|start|>assistant to=", FORMAT)


def test_a_plain_chat_needs_no_masks(host):
    for options in ({}, {"reasoning_effort": "none"}, {"tools": TOOLS[2:]}):
        assert host.valid(**options).sampling.grammar is None


def test_a_records_tokens_must_follow_the_grammar(host):
    grammar = host.valid(tools=TOOLS[2:], tool_choice="required").sampling.grammar
    call, matchers = call_to("bare", "{}").removesuffix("<|call|>"), Matchers(host.spec.vocabulary)

    def outcome(output):
        return _follow(matchers, grammar.spec, [Output(host.encode(output), None, grammar.channels)]).outcome

    assert outcome(f"{THINK}Hm.{NEXT}{call}") == "valid"
    assert outcome(call.replace("{}", "[]")) == outcome(f"{ANSWER}Hi") == "invalid"
