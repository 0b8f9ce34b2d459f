"""Grammars and tools through real workers."""

import asyncio
import json
import os
import re
import signal

import jsonschema
import pytest

from ninelives import InvalidRequest
from tests.support.engines import SMOL, open_engine
from tests.support.tiny import write_tiny
from tests.text.support import PARSERS, tool, write_thinker

HELLO = [{"role": "user", "content": "Hello"}]
ROW = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": ["small", "large"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
ROWS = {"type": "array", "items": ROW, "minItems": 3, "maxItems": 4}
TOOLS = [tool("save", rows=ROWS, flag={"type": "boolean"})]
NAMED = {"type": "function", "function": {"name": "save"}}
WORDS = r"((the cat|the time) ){14}\d"
CALLS = [
    {"structured_outputs": {"json": ROWS}, "thinking_token_budget": 5, "logprobs": 1},
    {"structured_outputs": {"regex": WORDS}, "reasoning_effort": "none", "temperature": 0},
    {"tools": TOOLS, "tool_choice": NAMED, "thinking_token_budget": 9, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": WORDS}, "thinking_token_budget": 0, "bad_words": ["time"], "n": 2},
    {"thinking_token_budget": 7, "max_tokens": 80, "min_tokens": 80, "bad_words": ["a", "the"]},
]


async def ask_all(engine):
    return await asyncio.gather(*(engine.chat(HELLO, seed=i, **call) for i, call in enumerate(CALLS)))


def counted(engine, name):
    return sum(map(float, re.findall(rf"^vllm:{name}_total\S* (\S+)", engine.metrics(), re.MULTILINE)))


@pytest.mark.slow
async def test_answers_are_valid_and_the_same_with_drafts_preemption_and_a_killed_worker(tmp_path):
    folder = write_thinker(tmp_path, "qwen3_5", max_position_embeddings=768)
    async with open_engine(folder, **PARSERS) as engine:
        calm = [result.choices for result in await ask_all(engine)]
    jsonschema.validate(json.loads(calm[0][0].text), ROWS)
    assert calm[0][0].reasoning
    assert all(re.fullmatch(WORDS, choice.text) for choice in calm[1] + calm[3])
    jsonschema.validate(json.loads(calm[2][0].tool_calls[0].arguments), TOOLS[0]["function"]["parameters"])

    for method in ("ngram", "mtp"):
        drafts = {"method": method, "num_speculative_tokens": 3}
        flags = {"speculative_config": drafts, "num_gpu_blocks_override": 52, "enable_prefix_caching": False}
        async with open_engine(folder, calm=False, **PARSERS, **flags) as engine:
            asking = asyncio.create_task(ask_all(engine))
            async with engine.stream_chat(HELLO, seed=0, **CALLS[0]) as stream:
                async for _ in stream:
                    if stream.usage.completion_tokens > 20:
                        break
                os.kill(engine.status().workers[0].pid, signal.SIGKILL)
            assert [result.choices for result in await asking] == calm
            assert engine.status().requests_resumed
            assert counted(engine, "num_preemptions")
            assert counted(engine, "spec_decode_num_draft_tokens")


async def test_a_rendered_call_gives_the_same_answer(tmp_path):
    async with open_engine(write_thinker(tmp_path), **PARSERS) as engine:
        for call in [*CALLS, CALLS[0] | {"chat_template_kwargs": {"unopened": True}, "logit_bias": {5: 1}}]:
            rendered = await engine.render_chat(HELLO, seed=1, **call)
            again = await engine.generate(rendered.token_ids, **json.loads(json.dumps(rendered.options)))
            assert again.choices == (await engine.chat(HELLO, seed=1, **call)).choices
            assert rendered.token_ids == await engine.tokenize_chat(HELLO, **call)

        tokens = await engine.tokenize("Once upon" * 2000)
        assert (len(tokens), engine.token_strings(tokens[:2])) == (4000, ["Once", "Ġupon"])
        for options, kept in (
            ({"truncate_prompt_tokens": 3}, tokens[-3:]),
            ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, tokens[:3]),
            ({"truncate_prompt_tokens": -1, "max_tokens": 48}, tokens[-2000:]),
        ):
            both = await engine.render(["Once upon" * 2000, tokens], **options)
            assert [one.token_ids for one in both] == [kept, kept]
        with pytest.raises(InvalidRequest, match="structured_outputs cannot be enforced"):
            await engine.render("a", structured_outputs={"regex": "("})


@pytest.mark.slow
async def test_a_real_model_with_no_parser_obeys_formats_forced_tools_and_bad_words():
    weather = tool("weather", city={"type": "string", "maxLength": 20}, unit={"enum": ["c", "f"]})
    ask = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = {"temperature": 0, "max_tokens": 80}
    async with open_engine(SMOL, max_model_len=512) as engine:
        row, city, called, plain, censored = await asyncio.gather(
            engine.chat(ask, structured_outputs={"json": ROW}, **greedy),
            engine.chat(ask, structured_outputs={"choice": ["Berlin", "Paris", "Rome"]}, **greedy),
            engine.chat(ask, tools=[weather], tool_choice="required", parallel_tool_calls=False, **greedy),
            engine.chat(ask, temperature=0, max_tokens=12),
            engine.chat(ask, bad_words=["Paris"], temperature=0, max_tokens=12),
        )
    jsonschema.validate(json.loads(row.text), ROW)
    assert (city.text, city.finish_reason) == ("Paris", "stop")
    assert ([call.name for call in called.tool_calls], called.finish_reason) == (["weather"], "tool_calls")
    jsonschema.validate(json.loads(called.tool_calls[0].arguments), weather["function"]["parameters"])
    assert "Paris" in plain.text
    assert "Paris" not in censored.text


async def test_a_model_with_no_tokenizer_follows_a_grammar(tmp_path):
    folder = write_thinker(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    async with open_engine(folder, load_format="dummy") as engine:
        result = await engine.generate("a", structured_outputs={"regex": "é[a-c]{3}"}, n=4)
    assert all(re.fullmatch("é[a-c]{3}", choice.text) for choice in result.choices)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
async def test_a_grammar_that_fails_costs_nobody_their_cached_prefix(tmp_path, kind):
    prompt, options = [3 + at % 250 for at in range(400)], {"max_tokens": 4, "seed": 1, "logprobs": 0}
    async with open_engine(write_tiny(tmp_path, kind)) as engine:
        _, before = [await engine.generate(prompt, **options) for _ in range(2)]
        dead_end = {"structured_outputs": {"regex": "zz"}, "stop_token_ids": await engine.tokenize("z")}
        with pytest.raises(InvalidRequest):
            await engine.generate(prompt, **dead_end)
        after = await engine.generate(prompt, **options)
    assert after == before and after.usage.cached_tokens > 0
