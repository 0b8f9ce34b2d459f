"""Whatever passes the gate, the real worker serves. Whatever does not is refused by name."""

import asyncio
import functools
import math
import random

import numpy as np
import pytest

from ninelives import InvalidRequest
from ninelives.lifecycle import options as limits
from ninelives.lifecycle.options import Options
from tests.lifecycle.extremes import EXTREMES
from tests.support.engines import open_engine
from tests.support.tiny import write_tiny

FIELDS = Options.__struct_fields__
MESSAGES = [{"role": "user", "content": "Hi"}]
NOT_JSON = [
    b"a",
    {3},
    (3, 4),
    range(3),
    np.array([3, 4]),
    np.array(3),
    object(),
    {3: 1},
    {3.5: 1},
    {(1,): 1},
    {None: 1},
    {10**5000: 1},
    10**5000,
]


async def blamed(call, subject, /, **options):
    """The field that the refusal names, or None if the call was served."""
    try:
        result = await call(subject, **{"max_tokens": 3} | options)
    except InvalidRequest as error:
        assert error.param in str(error) or error.param == "input_tokens"
        assert len(str(error)) < 500
        return error.param
    for choice in result.choices:
        assert choice.finish_reason in ("stop", "length")
        assert all(math.isfinite(entry.logprob) for entry in choice.logprobs + choice.prompt_logprobs)
    return None


@pytest.mark.slow
async def test_every_extreme_option_is_refused_by_name_or_served_alone_and_in_combination(tiny):
    values, served = EXTREMES + NOT_JSON, {}
    async with open_engine(tiny, max_model_len=32) as engine:
        for call, subject in ((engine.generate, "Hi"), (engine.chat, MESSAGES)):
            for field in FIELDS:
                params = await asyncio.gather(*(blamed(call, subject, **{field: v}) for v in values))
                lengthens_prompt = field in ("documents", "tools") and call == engine.chat
                assert set(params) == {None, field, *["input_tokens"] * lengthens_prompt}, field
                served[field] = [v for v, param in zip(values, params, strict=True) if param is None]

        for call, field in ((engine.generate, "prompt"), (engine.chat, "messages")):
            subjects = values + [[{"role": "user", key: v}] for key in ("role", "content") for v in values]
            params = await asyncio.gather(*(blamed(call, subject) for subject in subjects))
            assert set(params) == {None, field, "input_tokens"}

        draw = random.Random(0)
        mixes = [{f: draw.choice(served[f]) for f in draw.sample(FIELDS, 14)} for _ in range(400)]
        params = await asyncio.gather(*(blamed(engine.generate, "Hi", **mix) for mix in mixes))
        assert params.count(None) > 300
        assert set(params) <= {None, "min_tokens", "max_tokens"}


async def test_each_limit_admits_its_bound_and_refuses_one_more(tmp_path):
    folder = write_tiny(tmp_path, vocab_size=1100, max_position_embeddings=4096)
    async with open_engine(folder) as engine:
        for field, bound, make in (
            ("n", limits.MAX_N, int),
            ("logprobs", 20, int),
            ("prompt_logprobs", 20, int),
            ("stop", limits.MAX_STOPS, lambda count: [f"stop {i}" for i in range(count)]),
            ("stop", limits.MAX_STOP_CHARS, lambda count: "s" * count),
            ("stop_token_ids", limits.MAX_LISTED_TOKENS, lambda count: list(range(count))),
            ("logit_bias", limits.MAX_LISTED_TOKENS, lambda count: dict.fromkeys(range(count), 1)),
            ("allowed_token_ids", limits.MAX_ALLOWED_TOKENS, lambda count: [5] * count),
            ("allowed_token_ids", 1099, lambda token: [token]),
            ("cache_salt", limits.MAX_SALT_CHARS, lambda count: "s" * count),
        ):
            assert await blamed(engine.generate, "Hi", **{field: make(bound)}) is None
            assert await blamed(engine.generate, "Hi", **{field: make(bound + 1)}) == field

        for prompts, beyond, options, field in (
            ([[5]] * limits.MAX_CHOICES, [5], {}, "prompt"),
            ([[5] * 4000] * 262, [5] * 4000, {}, "prompt"),
            ([[5]] * 64, [5], {"max_tokens": 2048, "logprobs": 15}, "logprobs"),
            ([[5] * 2048] * 64, [5], {"prompt_logprobs": 15}, "prompt_logprobs"),
        ):
            async with engine.stream(prompts, **options):
                pass
            with pytest.raises(InvalidRequest, match="the limit is") as refusal:
                await engine.stream([*prompts, beyond], **options).__aenter__()
            assert refusal.value.param == field


async def test_what_a_calls_prompts_share_is_counted_once_and_its_copies_are_limited(tmp_path):
    allowed = {"allowed_token_ids": [*range(5000)], "max_tokens": 400, "ignore_eos": True}
    async with open_engine(write_tiny(tmp_path, vocab_size=5000)) as engine:
        async with engine.stream([[5]] * 20, n=2, **allowed):
            many_bytes = engine.memory_budget.used_bytes
            async with engine.stream([5], **allowed):
                one_bytes = engine.memory_budget.used_bytes - many_bytes
        assert 5000 * 32 < one_bytes < many_bytes < 3 * one_bytes
        most = limits.MAX_COPIED_TOKENS // 5000
        assert len(await engine.render([[5]] * most, **allowed)) == most
        assert await blamed(engine.render, [[5]] * (most + 1), **allowed) == "n"


async def test_a_value_of_the_wrong_type_is_called_by_its_type(tiny):
    def nested():
        schema = functools.reduce(lambda inner, _: {"items": inner}, range(20_000), {})
        return {"function": {"name": "f", "parameters": schema}}

    async with open_engine(tiny) as engine:
        for call, told in (
            (engine.generate(list(np.array([5, 6]))), "int, not int64"),
            (engine.generate(MESSAGES), "int, not dict"),
            (engine.generate(range(5, 9)), "not range"),
            (engine.tokenize("a", add_special_tokens="yes"), "add_special_tokens.*got `str`"),
            (engine.generate("a", tools=[nested(), nested()]), "nested too deeply"),
        ):
            with pytest.raises(InvalidRequest, match=told):
                await call


async def test_a_chat_is_tokenized_as_it_is_truncated(tiny):
    async with open_engine(tiny) as engine:
        whole = await engine.tokenize_chat(MESSAGES)
        for side, kept in (("left", whole[-2:]), ("right", whole[:2])):
            assert (
                await engine.tokenize_chat(MESSAGES, truncate_prompt_tokens=2, truncation_side=side) == kept
            )
