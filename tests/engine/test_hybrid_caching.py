"""A hybrid's prefix cache hits within 64 tokens of where it could, and a hit changes nothing but latency."""

import asyncio
import operator
import random
from itertools import accumulate

import pytest

from tests.support.engines import open_engine
from tests.support.published import QWEN_FILES
from tests.support.tiny import write_tiny

# As Qwen3.5's does, this template keeps reasoning only after the last user message.
FORGETFUL = """
{%- set seen = namespace(last=0) %}
{%- for message in messages if message.role == 'user' %}{% set seen.last = seen.last + 1 %}{% endfor %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set seen.last = seen.last - 1 %}{% endif %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' and not seen.last %}
        {{- '<think>\\n' + message.reasoning_content | default('') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}{{ call.function.arguments | items | list }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"""
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 0}
FLAGS = {"num_state_slots": 7, "max_num_batched_tokens": 700}


@pytest.fixture
def hybrid(tmp_path):
    return write_tiny(tmp_path, "qwen3_5", max_position_embeddings=16384)


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 250), k=count)


def words(seed, count):
    return "".join(random.Random(seed).choices("abcdefgh", k=count))


async def test_a_repeated_prompt_hits_to_its_end(hybrid):
    async with open_engine(hybrid, **FLAGS) as engine:
        for length in (17, 40, 64, 65, 1000):
            cold, warm = [await engine.generate(tokens(length, length), **OPTIONS) for _ in range(2)]
            assert warm.usage.cached_tokens == (length - 1) // 16 * 16
            assert warm.logprobs == cold.logprobs


@pytest.mark.parametrize("rest", [5, 300, 9000])
async def test_a_shared_prefix_hits_from_its_third_request_however_long_the_rest_is(hybrid, rest):
    prompts = [tokens(0, 333) + tokens(seed, rest) for seed in (1, 2, 3, 4)]
    pages = (333 + rest) // 16 + 30  # each request evicts nearly all of the last
    async with open_engine(hybrid, num_gpu_blocks_override=pages, **FLAGS) as engine:
        results = [await engine.generate(prompt, **OPTIONS) for prompt in prompts]
        assert [result.usage.cached_tokens for result in results[2:]] == [320, 320]
        cold = await engine.generate(prompts[-1], cache_salt="cold", **OPTIONS)
        assert (cold.usage.cached_tokens, cold.logprobs) == (0, results[-1].logprobs)


async def test_a_prompt_that_carries_on_from_an_output_hits_near_its_end(hybrid):
    async with open_engine(hybrid, **FLAGS) as engine:
        first = await engine.generate(tokens(0, 50), **OPTIONS | {"max_tokens": 300})
        second = await engine.generate(tokens(0, 50) + first.token_ids + [9, 9], **OPTIONS)
        assert 350 - 64 <= second.usage.cached_tokens <= 350


def conversation():
    """Yield the messages of each call: plain turns, a tool loop longer than the pool, and more turns."""
    messages = [{"role": "system", "content": words(0, 150)}]
    for turn in range(1, 6):
        messages.append({"role": "user", "content": words(turn, 120)})
        yield list(messages)
        for step in range(9 if turn == 3 else 0):
            call = {"type": "function", "function": {"name": "look", "arguments": f'{{"page": {step}}}'}}
            thought = words(20 + step, 90)
            messages.append(
                {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]}
            )
            messages.append({"role": "tool", "content": words(40 + step, 110)})
            yield list(messages)
        messages.append(
            {"role": "assistant", "content": words(60 + turn, 100), "reasoning_content": words(turn, 80)}
        )


@pytest.mark.parametrize("name", [None, "qwen3_5_think", "qwen3_5_nothink"])
async def test_each_turn_hits_where_it_diverges_also_after_a_tool_loop(hybrid, name):
    path = QWEN_FILES / f"{name}.chat_template.jinja"
    if name and not path.exists():
        pytest.skip("the published templates are not here")
    (hybrid / "chat_template.jinja").write_text(path.read_text() if name else FORGETFUL)
    async with open_engine(hybrid, **FLAGS) as engine:
        earlier, lost = [], []
        for messages in conversation():
            result = await engine.chat(messages, **OPTIONS)
            shared = sum(accumulate(map(operator.eq, earlier, result.prompt_token_ids), operator.and_))
            assert result.usage.cached_tokens > shared - 64
            lost.append(len(earlier) - shared)
            earlier = result.prompt_token_ids
        assert max(lost) > 1000  # the template really did drop the loop's reasoning
        cold = await engine.chat(messages, cache_salt="cold", **OPTIONS)
        assert cold.logprobs == result.logprobs


async def test_requests_that_arrive_together_share_a_prefix_from_the_third_on(hybrid):
    async with open_engine(hybrid) as engine:
        calls = [engine.generate(tokens(0, 1000) + tokens(seed, 90), **OPTIONS) for seed in range(1, 7)]
        results = await asyncio.gather(*calls)
    assert [result.usage.cached_tokens for result in results[2:]] == [992] * 4


@pytest.mark.slow
async def test_many_conversations_and_their_system_prompt_outlast_one_another(hybrid):
    (hybrid / "chat_template.jinja").write_text(FORGETFUL)
    chats = [[{"role": "system", "content": words(0, 300)}] for _ in range(13)]
    async with open_engine(hybrid, num_state_slots=20) as engine:
        before = {}
        for user in [*range(12)] * 3 + [0] * 25 + [1, 12]:
            chats[user].append({"role": "user", "content": words(f"{user} {len(chats[user])}", 80)})
            result = await engine.chat(chats[user], **OPTIONS | {"max_tokens": 50})
            chats[user].append({"role": "assistant", "content": "ok"})
            assert result.usage.cached_tokens > before.get(user, 300 if user > 1 else 0) - 64
            before[user] = len(result.prompt_token_ids)


async def test_a_second_conversation_hits_the_system_prompt_that_the_first_never_left(hybrid):
    system, reply = {"role": "system", "content": words(0, 300)}, {"role": "assistant", "content": "ok"}
    one, two, other = ({"role": "user", "content": words(seed, 200)} for seed in (1, 2, 3))
    async with open_engine(hybrid, **FLAGS) as engine:
        for messages in ([system, one], [system, one, reply, two], [system, other]):
            result = await engine.chat(messages, **OPTIONS)
        cold = await engine.chat([system, other], cache_salt="cold", **OPTIONS)
    assert result.usage.cached_tokens > 300 - 64
    assert result.logprobs == cold.logprobs
