"""Whole engines on tiny vision models, against transformers in fp32."""

import asyncio
import os
import shutil
import signal

import peft
import pytest

from ninelives.gpu.step import GpuStep
from ninelives.messages.media import span_around
from ninelives.messages.scheduling import Launch
from tests.faults.harness import harness_engine
from tests.observe.scraping import scrape
from tests.support.adapters import write_adapter
from tests.support.engines import open_engine, until
from tests.support.media import noise, video_file
from tests.support.speculating import drafts, open_drafting
from tests.support.tiny_vision import write_tiny_vision
from tests.support.vision_oracle import VisionOracle

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("qwen3_5_moe", "mtp"),
        ("gemma4", "ngram"),
        ("qwen3_vl", "ngram"),
        ("smolvlm", "ngram"),
    ],
)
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


async def test_a_video_s_frames_beside_a_picture_with_drafts_a_killed_worker_and_a_hit(tmp_path, plans):
    folder = write_tiny_vision(tmp_path, "qwen3_5")
    (message,) = chat(WIDE, "What happens?")
    message["content"].insert(
        0, {"type": "video", "video": video_file([noise(48, 32, at) for at in range(30)])}
    )
    options = OPTIONS | {"max_tokens": 30, "allowed_token_ids": [70, 71], "temperature": 5}
    async with harness_engine(folder, 0.02, **FLAGS | drafts("mtp")) as engine:
        answer = asyncio.create_task(engine.chat([message], **options))
        await until(lambda: len({one.span.digest for plan in plans for one in plan.encodes}) > 1)
        os.kill(engine.status().workers[-1].pid, signal.SIGKILL)
        results = [await answer, await engine.chat([message], **options)]
        assert engine.status().worker_restarts == 1
        assert scrape(engine.metrics())["vllm:spec_decode_num_draft_tokens_total"] > 0
    (spans,) = {opening.media for plan in plans for opening in plan.openings if opening.media}
    pixels = {one.span.digest: one.pixels for plan in plans for one in plan.encodes if one.pixels}
    assert [span.frames for span in spans] == [2, 2, 2, 1]
    assert results[1].usage.cached_tokens > spans[2].end
    assert any(row.end < spans[2].end for row in rows_ending_inside(plans))
    oracle = VisionOracle(folder)
    for result in results:
        rows = oracle.logprobs(result.prompt_token_ids + result.token_ids, spans, pixels)
        compare(rows, len(result.prompt_token_ids), result.choices[0])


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


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_vl"])
async def test_an_adapter_reads_a_picture_beside_the_base_as_in_peft(tmp_path, kind):
    folder, messages = write_tiny_vision(tmp_path / "model", kind), chat(WIDE, "What is this?")
    targets = r".*language_model\..*(embed_tokens|[qo]_proj|down_proj)"
    adapter = write_adapter(
        folder, tmp_path / "adapter", load=lambda one: VisionOracle(one).model, r=4, target_modules=targets
    )
    async with open_engine(folder, enable_lora=True, lora_modules=[f"own={adapter}"], **FLAGS) as engine:
        base, adapted = await asyncio.gather(
            *(engine.chat(messages, adapter=name, **OPTIONS) for name in (None, "own"))
        )
    check(oracle := VisionOracle(folder), messages, base)
    peft.PeftModel.from_pretrained(oracle.model, adapter)  # in place
    check(oracle, messages, adapted)


async def test_new_weights_bring_their_tower_and_keep_the_processor_s_files(tmp_path):
    first, second = (write_tiny_vision(tmp_path / str(seed), "qwen3_5", seed=seed) for seed in (0, 1))
    bare = shutil.copytree(second, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    messages = chat(WIDE, "What is this?")
    async with open_engine(first, calm=False, enable_sleep_mode=True, **FLAGS) as engine:
        old = await engine.chat(messages, **OPTIONS)
        await engine.update_weights(bare)
        new, bare_fingerprint = await engine.chat(messages, **OPTIONS), engine.fingerprint
        await engine.sleep()
        await engine.wake_up()
        woken = await engine.chat(messages, **OPTIONS)
        await engine.update_weights(second)
        assert engine.fingerprint == bare_fingerprint
    check(VisionOracle(first), messages, old)
    for result in (new, woken):
        check(VisionOracle(second), messages, result)
