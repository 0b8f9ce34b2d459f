"""Whole engines on tiny vision models, against transformers in fp32."""

import asyncio
import os
import signal

import pytest

from ninelives.gpu.step import GpuStep
from ninelives.messages.media import span_around
from ninelives.messages.scheduling import Launch
from tests.faults.harness import harness_engine
from tests.observe.scraping import scrape
from tests.support.engines import open_engine, until
from tests.support.media import noise, video_file
from tests.support.speculating import drafts, open_drafting
from tests.support.tiny_vision import write_tiny_vision
from tests.support.vision_oracle import VisionOracle

STEP = 12  # shorter than a span
FLAGS = {"dtype": "float32", "block_size": 4, "max_num_batched_tokens": STEP, "max_model_len": 400}
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "seed": 2}
WIDE, TALL, OTHER = noise(56, 32, 1), noise(24, 48, 2), noise(56, 32, 3)


@pytest.fixture
def plans(monkeypatch):
    """All that were launched."""
    seen, handle = [], GpuStep.handle

    def watching(actor, message):
        seen.extend([message.plan] if isinstance(message, Launch) else [])
        return handle(actor, message)

    monkeypatch.setattr(GpuStep, "handle", watching)
    return seen


def chat(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def counted(engine):
    metrics = scrape(engine.metrics())
    return metrics["ninelives:spans_encoded_total"], metrics["ninelives:encoder_cache_hits_total"]


def check(oracle, messages, result):
    for choice in result.choices:
        prompt, rows = oracle.chat(messages, choice.token_ids)
        assert prompt == result.prompt_token_ids
        compare(rows, len(prompt), choice)


def compare(rows, prompt_length, choice):
    first = 0 if choice.prompt_logprobs else prompt_length - 1
    found = [*choice.prompt_logprobs, *choice.logprobs]
    expected = [float(rows[at, one.token_id]) for at, one in enumerate(found, first)]
    assert len(choice.logprobs) >= OPTIONS["max_tokens"]
    assert [one.logprob for one in found] == pytest.approx(expected, abs=2e-3)


def rows_ending_inside(plans):
    media = {(plan.epoch, one.lease): one.media for plan in plans for one in plan.openings}
    return [
        row
        for plan in plans
        for row in plan.rows
        if row.start < row.end and span_around(media[plan.epoch, row.lease], row.end)
    ]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5", "qwen3_vl", "gemma4"])
async def test_pictures_that_are_cut_cached_repeated_and_alike(tmp_path, plans, kind):
    folder, asked = write_tiny_vision(tmp_path, kind), []

    async def ask(*parts, **options):
        """Return how many spans it had encoded and found, and how much of its prompt was cached."""
        before = counted(engine)
        asked.append((chat(*parts), result := await engine.chat(chat(*parts), **OPTIONS | options)))
        return *(now - then for now, then in zip(counted(engine), before, strict=True)), result.usage

    async with open_engine(folder, **FLAGS) as engine:
        wide = (await ask(WIDE, "What is in this picture, if anything?"))[0]
        encoded, _, usage = await ask(WIDE, "Is there any writing in it?")
        assert encoded == 0
        assert usage.cached_tokens > plans[0].openings[0].media[-1].end - FLAGS["block_size"]
        assert (await ask(OTHER, "What is in this picture, if anything?"))[:2] == (wide, 0)
        tall, hits, _ = await ask("Compare", WIDE, "and", TALL, "and", WIDE, n=2)
        assert 0 < tall <= wide
        assert hits >= 2 * wide
        assert (await ask(WIDE, "Whose?", cache_salt="another"))[:2] == (wide, 0)
        assert (await ask("Score", TALL, "this.", prompt_logprobs=0))[:2] == (0, tall)
        text = await engine.generate(asked[0][1].prompt_token_ids, **OPTIONS)
    oracle = VisionOracle(folder)
    for messages, result in asked:
        check(oracle, messages, result)
    compare(
        oracle.logprobs(text.prompt_token_ids + text.token_ids), len(text.prompt_token_ids), text.choices[0]
    )
    assert bool(rows_ending_inside(plans)) == (kind != "gemma4")
    assert any(encode.until < 1 for plan in plans for encode in plan.encodes)


@pytest.mark.parametrize(("kind", "method"), [("qwen3_5_moe", "mtp"), ("gemma4", "ngram")])
async def test_drafts_and_preemption_change_nothing(tmp_path, kind, method):
    folder, chats = write_tiny_vision(tmp_path, kind), [chat(one, "Go") for one in (WIDE, TALL)]
    flags = (
        FLAGS | drafts(method, prompt_lookup_min=1) | {"max_model_len": 200, "num_gpu_blocks_override": 56}
    )
    options = OPTIONS | {"max_tokens": 100, "n": 2, "allowed_token_ids": [70, 71], "temperature": 5}
    async with open_drafting(folder, **flags) as engine:
        results = await asyncio.gather(*(engine.chat(one, **options) for one in chats))
        metrics = scrape(engine.metrics())
    assert metrics["vllm:num_preemptions_total"] > 0
    assert (
        0
        < metrics["vllm:spec_decode_num_accepted_tokens_total"]
        < metrics["vllm:spec_decode_num_draft_tokens_total"]
    )
    oracle = VisionOracle(folder)
    for messages, result in zip(chats, results, strict=True):
        check(oracle, messages, result)


async def test_a_video_s_frames_beside_a_picture(tmp_path, plans):
    folder, video = (
        write_tiny_vision(tmp_path, "qwen3_5"),
        video_file([noise(48, 32, at) for at in range(30)]),
    )
    (message,) = chat(WIDE, "What happens?")
    message["content"].insert(0, {"type": "video", "video": video})
    async with open_engine(folder, **FLAGS) as engine:
        result = await engine.chat([message], **OPTIONS)
    (spans,) = (opening.media for plan in plans for opening in plan.openings)
    pixels = {one.span.digest: one.pixels for plan in plans for one in plan.encodes if one.pixels}
    assert [span.frames for span in spans] == [2, 2, 2, 1]
    rows = VisionOracle(folder).logprobs(result.prompt_token_ids + result.token_ids, spans, pixels)
    compare(rows, len(result.prompt_token_ids), result.choices[0])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("smolvlm", 1), ("qwen3_5", 2), ("gemma4", 1), ("qwen3_vl", 1)])
async def test_a_worker_is_killed_as_it_encodes_and_another_as_it_decodes(tmp_path, plans, kind, ranks):
    folder, messages = write_tiny_vision(tmp_path, kind), chat(WIDE, "and", TALL, "are these.")

    def is_encoding_the_second():
        begun = {one.span.digest for plan in plans for one in plan.encodes}
        return len(begun) > 1 and any(one.until < 1 for one in plans[-1].encodes)

    async with harness_engine(folder, 0.02, tensor_parallel_size=ranks, **FLAGS) as engine:
        answer = asyncio.create_task(engine.chat(messages, **OPTIONS | {"max_tokens": 40}))
        for condition in (is_encoding_the_second, lambda: engine.status().tokens.output > 5):
            await until(condition)
            os.kill(engine.status().workers[-1].pid, signal.SIGKILL)
        result = await answer
        assert engine.status().worker_restarts == 2
    check(VisionOracle(folder), messages, result)
    assert {plan.epoch for plan in plans if plan.encodes} == {1, 2}  # the third found every span computed
