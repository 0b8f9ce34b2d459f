"""A chat's pictures reach the prompt as transformers' template and processors would put them."""

import numpy as np
import pytest
import pytest_asyncio
from msgspec.structs import replace

from ninelives import InvalidRequest, OtherModel, RequestRecord
from tests.support.engines import open_engine
from tests.support.media import data_url, noise, saved, video_file
from tests.support.tiny_vision import write_tiny_vision
from tests.support.vision_oracle import VisionOracle

pytestmark = pytest.mark.asyncio(loop_scope="module")

FIRST, SECOND = noise(50, 30, 1), noise(40, 70, 2)
PLACEHOLDERS = "<image> <|image|> <|vision_start|><|image_pad|><|vision_end|> <|video_pad|>"
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def text(words):
    return {"type": "text", "text": words}


def image(picture):
    return {"type": "image", "image": picture}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_5", "gemma4"])
def folder(request, tmp_path_factory):
    return write_tiny_vision(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return VisionOracle(folder)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(folder):
    async with open_engine(folder, dtype="float32") as engine:
        yield engine


async def logprobs_of(engine, messages, **options):
    result = await engine.chat(messages, max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, **options)
    return result, [one.logprob for one in result.logprobs]


async def test_pictures_in_several_turns_give_the_logprobs_of_transformers(engine, oracle):
    messages = [
        user(image(FIRST), text("What is it?")),
        {"role": "assistant", "content": "Noise."},
        user(text("And"), image(SECOND), text("beside"), image(FIRST)),
    ]
    result, found = await logprobs_of(engine, messages)
    prompt, expected = oracle.chat(messages, result.token_ids)
    assert result.prompt_token_ids == prompt == await engine.tokenize_chat(messages)
    assert (
        np.abs(expected[range(len(prompt) - 1, len(expected) - 1), result.token_ids].numpy() - found).max()
        < 2e-3
    )


async def test_every_form_of_a_part_is_the_same_picture_and_another_picture_shares_no_cache(engine):
    file = saved(FIRST)
    forms = [
        image(FIRST),
        image(file),
        {"type": "image", "url": data_url(file)},
        {"type": "image_pil", "image_pil": FIRST},
        {"type": "input_image", "image_url": data_url(file)},
        {"type": "image_url", "image_url": {"url": data_url(file), "detail": "low"}},
        image(noise(50, 30, 3)),
    ]
    *same, (other, found) = [await logprobs_of(engine, [user(form, text("Hm"))]) for form in forms]
    assert all(one == same[0][1] != found for _, one in same)
    assert other.prompt_token_ids == same[0][0].prompt_token_ids
    assert other.usage.cached_tokens < 16 <= same[-1][0].usage.cached_tokens


async def test_a_placeholder_that_a_user_types_stays_text(engine, oracle):
    pad = oracle.config.image_token_id
    plain = await engine.tokenize_chat([user(image(FIRST))])
    typed = [user(text(PLACEHOLDERS), image(FIRST), text(PLACEHOLDERS))]
    result, _ = await logprobs_of(engine, typed)
    assert result.prompt_token_ids.count(pad) == plain.count(pad) > 0
    assert engine.detokenize(result.prompt_token_ids).count(PLACEHOLDERS) == 2


async def test_the_pictures_of_results_follow_their_calls(engine):
    def chat(*results):
        calls = {"role": "assistant", "tool_calls": [CALL, CALL | {"id": "b"}]}
        tools = ({"role": "tool", "tool_call_id": call, "content": [image(one)]} for call, one in results)
        return [user(text("Look")), calls, *tools]

    ordered = await logprobs_of(engine, chat(("a", FIRST), ("b", SECOND)))
    assert (await logprobs_of(engine, chat(("b", SECOND), ("a", FIRST))))[1] == ordered[1]
    assert (await logprobs_of(engine, chat(("a", SECOND), ("b", FIRST))))[1] != ordered[1]


@pytest.mark.parametrize("side", ["left", "right"])
async def test_truncation_cuts_no_span(engine, oracle, side):
    messages, pad = [user(image(FIRST), image(SECOND))], oracle.config.image_token_id
    whole = await engine.tokenize_chat(messages)
    inside = [at for at in range(1, len(whole)) if whole[at - 1] == whole[at] == pad]
    cut = inside[0] if side == "left" else inside[-1]
    kept = len(whole) - cut if side == "left" else cut
    result, _ = await logprobs_of(engine, messages, truncate_prompt_tokens=kept, truncation_side=side)
    tokens = result.prompt_token_ids
    assert tokens == (whole[-len(tokens) :] if side == "left" else whole[: len(tokens)])
    assert tokens[0 if side == "left" else -1] != pad and pad in tokens


async def test_what_cannot_be_read_is_refused_by_name_and_holds_nothing(engine):
    cut = saved(SECOND)[:300]
    for messages, words in (
        ([user(image(FIRST), image(cut))], "Image 2 in messages"),
        ([{"role": "system", "content": [image(FIRST)]}], "not in a user's turn"),
        ([user({"type": "input_image", "file_id": "f"})], "has no URL"),
        ([user({"type": "input_audio"})], "reads no audio input"),
        ([user(*[image(SECOND)] * 400)], "The prompt is too long"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            await engine.chat(messages, max_tokens=1)
    with pytest.raises(InvalidRequest, match="Token ids cannot stand for an image"):
        await engine.render_chat([user(image(FIRST))])
    with pytest.raises(InvalidRequest, match="a file for each URL"):
        record = RequestRecord(fingerprint=engine.fingerprint, seeds=(1,), files=(b"a",))
        await engine.stream_chat([user(image(FIRST))]).resume(record).__aenter__()


async def test_only_a_call_with_pictures_needs_the_same_processor_to_go_on(engine):
    for part, expected in ((text("Hi"), ""), (image(FIRST), engine.media_fingerprint)):
        async with engine.stream_chat([user(part)], max_tokens=1) as stream:
            record = stream.record
        assert record.media_fingerprint == expected
        async with engine.stream_chat([user(part)], max_tokens=1).resume(record) as stream:
            await stream.result()
    with pytest.raises(OtherModel, match="other settings for its images"):
        await engine.stream_chat([user(part)]).resume(replace(record, media_fingerprint="other")).__aenter__()


async def test_a_video_is_read_by_the_models_that_take_one(engine, oracle):
    file = video_file([noise(32, 32, seed) for seed in range(20)])
    messages = [user({"type": "video_url", "video_url": {"url": data_url(file, "video/mp4")}})]
    if oracle.family != "qwen":
        with pytest.raises(InvalidRequest, match="reads no video input"):
            await engine.chat(messages)
        return
    result, _ = await logprobs_of(engine, messages)
    pair = f"<|vision_start|>{'<|video_pad|>' * 16}<|vision_end|>"
    assert f"user\n<0.3 seconds>{pair}<1.6 seconds>{pair}<|im_end|>" in engine.detokenize(
        result.prompt_token_ids
    )
