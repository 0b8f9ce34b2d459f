"""A request is what goes wrong, and it must go wrong alone."""

import asyncio

import pytest
from safetensors.torch import load_file, save_file

import ninelives
from ninelives.chaos.live.catalogue import FAULT_CALL
from ninelives.chaos.live.marks import FAULT_TYPES, Mark
from tests.faults.harness import (
    SECRET,
    Streams,
    ask,
    calm_answers,
    changes,
    eight_calls,
    harness_engine,
    serving,
    status_of,
)
from tests.support.engines import open_engine
from tests.support.tiny import write_tiny

CALLS = eight_calls()


@pytest.fixture(scope="module")
def calm(shared_server):
    return asyncio.run(calm_answers(shared_server, CALLS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mark", "stream"), [(Mark("segfault"), False), (Mark("raise", 3), True), (Mark("sigkill", 2), True)]
)
async def test_poison_fails_alone_and_its_repeat_crashes_nothing(server, calm, mark, stream):
    harmless = FAULT_CALL.with_fields(prompt=SECRET)
    poison, right = harmless.with_fields(**mark.fields()), (await ask(server.url, harmless)).answers[0]
    before = server.status()
    streams = await Streams(server.url, CALLS).grow()
    reply = await ask(server.url, poison, stream=stream)
    assert (reply.error["type"], reply.broken) == ("RequestQuarantinedError", None)
    if stream:
        assert (reply.status, reply.answers[0].tokens) == (200, right.tokens[: mark.amount])
    else:
        assert (reply.status, reply.should_retry) == (422, "false")
    assert await streams.answers() == calm
    quarantined = server.status()
    assert changes(before, quarantined)["requests_quarantined"] == 1
    assert changes(before, quarantined)["worker_restarts"] <= 4

    for is_streamed in (False, True):
        repeat = await ask(server.url, poison, stream=is_streamed)
        assert (repeat.status, repeat.should_retry) == (422, "false")
    assert (await ask(server.url, harmless)).answers[0] == right
    assert changes(quarantined, server.status()) == {}
    assert SECRET not in server.log()


@pytest.mark.slow
async def test_a_request_that_hangs_the_worker_is_quarantined(tiny):
    options = {"max_tokens": 30, "ignore_eos": True, "seed": 3}
    async with harness_engine(tiny, step_timeout=1) as engine:
        calm = await engine.generate("Hello", **options)
        innocent, poison = await asyncio.gather(
            engine.generate("Hello", **options),
            engine.generate("Once", **options, **Mark("hang", 2).fields()),
            return_exceptions=True,
        )
        assert isinstance(poison, ninelives.RequestQuarantined)
        assert innocent.token_ids == calm.token_ids
        assert {one.cause for one in engine.status().incidents} == {"worker hung", "request quarantined"}


async def test_running_out_of_memory_shrinks_the_step_and_blames_nobody(tiny):
    prompt, options = list(range(10, 210)), {"max_tokens": 20, "ignore_eos": True, "seed": 5}
    async with harness_engine(tiny, warm_spare=False, enable_prefix_caching=False) as engine:

        async def run(bias):
            calls = engine.generate(prompt, **options, logit_bias=bias), engine.generate("Hello", **options)
            return [result.token_ids for result in await asyncio.gather(*calls)]

        calm, before = await run(FAULT_CALL.body["logit_bias"]), status_of(engine)
        assert await run(Mark("out of memory", 30).fields()["logit_bias"]) == calm
        found = changes(before, status_of(engine))
        assert found.keys() == {"causes", "requests_resumed"}
        assert found["causes"] == ["out of memory"] * 3  # steps of 200 tokens, then 100, then 50
        assert status_of(engine)["workers"] == before["workers"]


async def test_non_finite_logits_fail_one_row_and_nothing_of_it_is_cached(tmp_path):
    cursed, folder = 200, write_tiny(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][cursed] = float("nan")
    save_file(weights, folder / "model.safetensors")
    prefix = list(range(10, 58))
    options = {"max_tokens": 60, "ignore_eos": True, "seed": 5, "logprobs": 1, "logit_bias": {cursed: -100}}

    async with open_engine(folder, calm=False, warm_spare=False, num_gpu_blocks_override=12) as engine:
        calm = await engine.generate("Hello", **options)
        undisturbed = await engine.generate([*prefix, 9], **options, cache_salt="apart")
        before = status_of(engine)
        innocent, failure = await asyncio.gather(
            engine.generate("Hello", **options),
            engine.generate([*prefix, cursed, *prefix], **options),
            return_exceptions=True,
        )
        assert type(failure) is ninelives.RequestFailed
        assert "non-finite" in str(failure)
        assert innocent.logprobs == calm.logprobs
        harmless = await engine.generate([*prefix, 9], **options)
        assert (harmless.usage.cached_tokens, harmless.logprobs) == (0, undisturbed.logprobs)
        assert changes(before, status_of(engine)) == {"causes": ["request failed"]}


async def test_a_normally_started_engine_takes_the_harness_marks_for_plain_biases(tiny):
    async with open_engine(tiny) as engine, serving(engine) as (url, _):
        blank = await ask(url, FAULT_CALL)
        assert blank.token_count == FAULT_CALL.body["max_tokens"]
        for fault_type in FAULT_TYPES:
            assert await ask(url, FAULT_CALL.with_fields(**Mark(fault_type, 1).fields())) == blank
