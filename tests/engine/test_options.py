"""What each option does to an answer."""

import pytest
from tokenizers import Tokenizer

from ninelives import InvalidRequest
from tests.gpu.worker.driving import oracle_logprobs, random_tokens
from tests.support.engines import open_engine
from tests.support.tiny import IM_END, IM_START

PROMPT = random_tokens(40)


async def test_sampling_options_pick_the_tokens_that_their_definitions_give(tiny):
    greedy = {"max_tokens": 40, "ignore_eos": True, "temperature": 0}
    few = [20, 21, 22, 23, 24]
    async with open_engine(tiny) as engine:
        plain = await engine.generate(PROMPT, **greedy)
        for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-300}):
            result = await engine.generate(PROMPT, **greedy | {"temperature": 1} | narrow)
            assert result.token_ids == plain.token_ids, narrow

        shaped = await engine.generate(
            PROMPT,
            allowed_token_ids=few,
            logit_bias={20: 3, "21": -1.5},
            presence_penalty=1.5,
            frequency_penalty=0.4,
            logprobs=0,
            **greedy,
        )

        seeded = await engine.generate(PROMPT, max_tokens=12, ignore_eos=True, seed=-7, n=3)
        again = await engine.generate([[9], PROMPT], max_tokens=12, ignore_eos=True, seed=-7, n=3)
        other = await engine.generate(PROMPT, max_tokens=12, ignore_eos=True, seed=7)
        unseeded = [await engine.generate(PROMPT, max_tokens=12, ignore_eos=True) for _ in range(2)]

    plain_rows, rows = oracle_logprobs(tiny, [PROMPT + plain.token_ids, PROMPT + shaped.token_ids])
    assert plain.token_ids == plain_rows[39:-1].argmax(1).tolist()
    for count, (entry, row) in enumerate(zip(shaped.logprobs, rows[39:-1], strict=True)):
        seen = shaped.token_ids[:count]
        merit = {
            t: row[t] + {20: 3, 21: -1.5}.get(t, 0) - 1.5 * (t in seen) - 0.4 * seen.count(t) for t in few
        }
        assert entry.token_id == max(few, key=merit.get)
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-3)
        assert (entry.rank, entry.top) == (1 + int((row > row[entry.token_id]).sum()), ())

    assert [choice.token_ids for choice in again.choices[3:]] == [c.token_ids for c in seeded.choices]
    assert len({tuple(choice.token_ids) for choice in (*seeded.choices, other, *unseeded)}) == 6
    assert [choice.index for choice in again.choices] == list(range(6))
    assert (again.usage.prompt_tokens, again.usage.completion_tokens) == (41, 72)


async def test_an_answer_ends_where_its_options_say(tiny):
    oracle = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    letters = [oracle.token_to_id(letter) for letter in "abcdefgh"]
    spelled = {"max_tokens": 30, "seed": 1, "allowed_token_ids": letters}
    ending = {"max_tokens": 9, "logit_bias": {IM_END: 100}}

    async def outcome(**options):
        result = await engine.generate(PROMPT, **options)
        return result.text, len(result.token_ids), result.finish_reason, result.stop_reason

    async with open_engine(tiny, max_model_len=80) as engine:
        whole = await engine.generate(PROMPT, **spelled)
        text, stop = whole.text, whole.text[10:14]
        assert (text, whole.finish_reason) == (oracle.decode(whole.token_ids), "length")
        assert (len(text), text.index(stop)) == (30, 10)
        assert await outcome(stop=["never", stop], **spelled) == (text[:10], 14, "stop", stop)
        kept = await outcome(stop=stop, include_stop_str_in_output=True, **spelled)
        assert kept == (text[:14], 14, "stop", stop)
        assert await outcome(stop=text[-2:] + "never", **spelled) == (text, 30, "length", None)
        assert await outcome(stop=stop, min_tokens=14, **spelled) == (text, 30, "length", None)

        token = whole.token_ids[5]
        at = whole.token_ids.index(token)
        assert await outcome(stop_token_ids=[token], **spelled) == (text[:at], at + 1, "stop", token)

        assert await outcome(**ending) == ("", 1, "stop", None)
        assert (await outcome(min_tokens=4, **ending))[1:] == (5, "stop", None)
        assert await outcome(ignore_eos=True, **ending) == ("", 9, "length", None)
        shown = await outcome(ignore_eos=True, skip_special_tokens=False, **ending)
        assert shown[0] == "<|im_end|>" * 9

        for max_tokens in (None, 10**30):
            assert (await outcome(max_tokens=max_tokens, ignore_eos=True))[1:3] == (40, "length")
        assert await outcome(max_tokens=0, prompt_logprobs=0) == ("", 0, "length", None)

        for options, param in (
            ({"max_tokens": 0}, "max_tokens"),
            ({"min_tokens": 41}, "min_tokens"),
            ({"min_tokens": 1, "allowed_token_ids": [IM_END]}, "min_tokens"),
            ({"max_token": 5}, "max_token"),
        ):
            with pytest.raises(InvalidRequest) as refusal:
                await engine.generate(PROMPT, **options)
            assert refusal.value.param == param

        reply = await engine.chat([{"role": "user", "content": "Hello"}], max_tokens=1)
        assert reply.prompt_token_ids[0] == IM_START
        rendered = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        assert engine.detokenize(reply.prompt_token_ids) == rendered
        for wrong in (None, 5, "text", [-1]):
            with pytest.raises(InvalidRequest, match="token_ids"):
                engine.detokenize(wrong)
