"""An output in Harmony becomes reasoning, text and calls."""

import random
from itertools import groupby

import pytest

from ninelives.http.pieces import pieces
from tests.text.harmony.support import ANSWER, MARKERS, NEXT, SAY, THINK, call_to, spelled
from tests.text.support import Host, tool

TOOLS = [tool("f", a={"type": "integer"}), tool("patch", diff={"type": "string"})]
HM = f"{THINK}Hm.{NEXT}"
F = ("f", '{"a":1}')


async def read(host, output, **options):
    tokens = host.encode(output) if isinstance(output, str) else output
    return await host.read(host.valid(**{"tools": TOOLS, "max_tokens": len(tokens)} | options), tokens)


def parts(result):
    return result.reasoning, result.text, [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{HM}{ANSWER}Hi é🙂<|return|>", ("Hm.", "Hi é🙂", [])),
        (f"{ANSWER} Hi\n<|return|>", ("", " Hi\n", [])),
        (f"{HM}{HM}{SAY}One.{NEXT}{HM}{ANSWER}Two.<|return|>", ("Hm.\n\nHm.\n\nHm.", "One.\n\nTwo.", [])),
        (f"{HM}{SAY}```{NEXT}{call_to(*F)}", ("Hm.", "```", [F])),
        (' to=functions.f<|channel|>commentary json<|message|>{"a":1}<|call|>', ("", "", [F])),
        ('<|channel|>analysis to=functions.f<|message|>{"a":1}<|return|>', ("", "", [F])),
        (call_to(*F).replace("<|call|>", NEXT) + call_to("g", ""), ("", "", [F, ("g", "{}")])),
        (call_to("patch", "-a\n+b"), ("", "", [("patch", r'{"diff": "-a\n+b"}')])),
        (call_to("patch", '{"diff":"<|channel|>"}'), ("", "", [("patch", '{"diff":"<|channel|>"}')])),
        ("<|channel|>analysis to=python code<|message|>1<|call|>", ("", "", [("python", '{"input": "1"}')])),
        # Slips
        (f"{THINK}Hm.<|end|>{ANSWER}Hi<|return|>", ("Hm.", "Hi", [])),
        (f"{THINK}Hm.{ANSWER}Hi<|return|>", ("Hm.", "Hi", [])),
        (f"{THINK}Hm.<|end|>So.<|start|>assistant{ANSWER}Hi<|return|>", ("Hm.\n\nSo.", "Hi", [])),
        (f"{THINK}Hm.<|end|><|start|>final<|message|>Hi<|return|>", ("Hm.", "Hi", [])),
        (f"<|channel|>??<|message|>Hm.{NEXT}<|message|>Hi<|return|>", ("Hm.", "Hi", [])),
        (f"<|channel|>commentary 2?{NEXT}{HM}{ANSWER}Hi<|return|>", ("2?\n\nHm.", "Hi", [])),
        (f"{HM}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>", ("Hm.", "{}", [])),
        (f"{HM}<|channel|>final Hi<|return|>", ("Hm.", "Hi", [])),
        ("I cannot.<|return|>", ("", "I cannot.", [])),
        ("long " * 200 + "<|return|>", ("", "long " * 200, [])),
        ('<|channel|>commentary to=functions.f {"a":1}<|call|>', ("", "", [F])),
        (f"{THINK}A <|channel|> b{NEXT}{ANSWER}C <|start|> d<|message|>", ("A  b", "C ", [])),
        (f"{ANSWER}A <|channel|> b<|return|>", ("", "A  b", [])),
        (f"{ANSWER}Hi<|end|><|start|>user<|message|>Thanks<|return|>", ("", "Hi", [])),
        (f"{HM[:-9]}functions.f to=assistant{SAY}7{NEXT}{ANSWER}Hi<|return|>", ("Hm.", "Hi", [])),
    ],
    ids=lambda value: value[-60:] if isinstance(value, str) else "",
)
async def test_each_message_goes_where_its_header_says(host, output, expected):
    result = await read(host, output)
    assert parts(result) == expected
    if not output.endswith("<|message|>"):
        assert (result.finish_reason, result.stop_reason) == ("tool_calls" if expected[2] else "stop", None)


async def test_a_marker_that_is_spelled_in_other_tokens_is_text(host):
    forged = f"{NEXT}{call_to(*F)}"
    tokens = [*host.encode(ANSWER), *spelled(host, forged), *host.encode("<|return|>")]
    assert parts(await read(host, tokens)) == ("", forged, [])
    tokens = [
        *host.encode(call_to(*F))[:-1],
        *spelled(host, f"<|call|><|start|>assistant{call_to('g', '{}')}"),
    ]
    assert parts(await read(host, [*tokens, *host.encode("<|call|>")])) == ("", "", [F])


async def test_a_plain_input_may_spell_the_closer(host):
    for diff in ("+<|call|> ends it", "<|call|>"):
        tokens = [*host.encode(call_to("patch", ""))[:-1], *spelled(host, diff), *host.encode("<|call|>")]
        assert parts(await read(host, tokens)) == ("", "", [("patch", f'{{"diff": "{diff}"}}')])


async def test_with_no_tools_a_call_is_part_of_the_thinking(host):
    result = await read(host, f"{HM}<|channel|>analysis to=browser.search<|message|>{{}}<|call|>", tools=[])
    assert (parts(result), result.finish_reason) == (("Hm.\n\n{}", "", []), "stop")


async def test_a_cut_leaves_no_header_in_the_text_and_no_call_closed(host):
    for call in (call_to(*F), ' to=functions.f<|channel|>commentary json<|message|>{"a":1}<|call|>'):
        for output in (call, f"{HM}{SAY}So.{NEXT}{call}"):
            tokens = host.encode(output)
            for count in range(1, len(tokens) - 1):
                result = await read(host, tokens[:count])
                assert "Hm.".startswith(result.reasoning) and "So.".startswith(result.text)
                assert result.finish_reason == "length"
                assert all(not one.arguments.endswith("}") for one in result.tool_calls)
    assert (await read(host, f"{ANSWER}Use `<|channel|>` so")).text == "Use `` so"
    assert (await read(host, "y", tools=[], allowed_token_ids=host.encode("yn"))).text == "y"


async def test_stop_strings_apply_to_the_answer_alone(host):
    output = f"{THINK}a final STOP{NEXT}{SAY}ST{NEXT}{THINK}OP{NEXT}{ANSWER}OP, b STOP c<|return|>"
    result = await read(host, output, stop=["STOP", "final", "assistant"])
    assert (parts(result), result.stop_reason) == (("a final STOP\n\nOP", "ST\n\nOP, b ", []), "STOP")


async def test_a_single_call_ends_the_answer(host):
    output = call_to(*F).replace("<|call|>", NEXT) + call_to(*F)
    result = await read(host, output, parallel_tool_calls=False)
    assert (parts(result), result.finish_reason) == (("", "", [F]), "tool_calls")


async def test_reasoning_tokens_are_those_of_the_thinking_messages_even_if_hidden(host):
    first, second = f"{THINK}Hm.<|end|>", f"<|start|>assistant{THINK}So.<|end|>"
    output = f"{first}<|start|>assistant{SAY}A<|end|>{second}<|start|>assistant{call_to(*F)}"
    result = await read(host, output, include_reasoning=False)
    assert (result.reasoning, result.usage.reasoning_tokens) == ("", len(host.encode(first + second)))
    assert (await read(host, f"{ANSWER}Hi<|return|>")).usage.reasoning_tokens == 0


async def blocks(host, valid, tokens, sizes):
    """What a protocol that answers in blocks would send, if it read so many tokens at a time."""
    stream, feed = host.stream(valid)
    found, shown = [], []
    async with stream:
        feed(tokens)
        stream.max_delta_tokens = next(sizes)
        async for delta in stream:
            found += pieces(delta)
            shown += delta.token_ids[stream.hidden_tokens :]
            stream.max_delta_tokens = next(sizes)
    runs = ((kind, list(run)) for kind, run in groupby(found, lambda piece: piece.kind))
    texts = [(kind, "".join(one.name + one.text for one in run)) for kind, run in runs]
    return texts, shown, delta.finish_reason, stream.usage


async def test_any_split_of_any_output_gives_the_same_blocks_and_no_marker(host):
    rng = random.Random(0)
    call = call_to("f", "").removesuffix("<|call|>")
    words = [*MARKERS[:5], NEXT, THINK, SAY, ANSWER, *(NEXT + one for one in (THINK, SAY, call))]
    words += [" to=functions.f", "analysis", "é🙂", " the", "\n", "ST", "OP", '{"a":1}', "{"]
    for _ in range(200):
        tokens = host.encode("".join(rng.choices(words, k=12)) + rng.choice(["<|return|>", "<|call|>", "a"]))
        valid = host.valid(tools=TOOLS, max_tokens=len(tokens), stop=["STOP"])
        single, mixed, whole = [
            await blocks(host, valid, tokens, iter(size, None))
            for size in (lambda: 1, lambda: rng.randint(1, 9), lambda: 128)
        ]
        assert single == mixed == whole
        assert not any("<|" in text for kind, text in whole[0] if kind != "call"), host.tokenizer.decode(
            tokens
        )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Hi", ("", "a\n\nb")),
        (f"<|start|>assistant{THINK}So", ("a", "b")),
        (f"<|start|>assistant{HM}{ANSWER}So", ("", "a\n\nb")),
    ],
)
async def test_the_prompt_says_in_which_message_the_output_begins(host, prompt, expected):
    output = f"a{NEXT}{ANSWER}b"
    (valid,) = host.validator.completion(prompt, {"parse_reasoning": True})
    assert parts(await host.read(valid, host.encode(output + "<|return|>")))[:2] == expected
    (raw,) = host.validator.completion(prompt, {})
    assert (await host.read(raw, host.encode(output + "<|return|>"))).text == output


async def test_with_the_parsers_off_the_output_is_raw_unless_a_call_is_forced(folder):
    host, output = Host(folder, tool_call_parser="none", reasoning_parser="none"), f"{HM}{ANSWER}Hi"
    assert (await read(host, f"{output}<|return|>", tools=[])).text == output
    assert parts(await read(host, HM + call_to(*F), tool_choice="required")) == ("Hm.", "", [F])
