"""Adapters that the real peft package wrote, through the library, against its own forward pass."""

import asyncio
import os
import shutil
import signal

import pytest

from ninelives import EngineBusy, InvalidRequest, OtherModel, StartupError
from tests.support.adapters import ATTENTION, FOUR, MLP, peft_logprobs, write_adapter
from tests.support.engines import open_engine, until
from tests.support.tiny import write_tiny

PROMPT = [7, 8, 9, 30, 31, 32] * 6 + [50, 51, 52]
SCORED = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 0, "prompt_logprobs": 0}
SAMPLED = {"max_tokens": 150, "ignore_eos": True, "seed": 2, "logprobs": 0}
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "shared_expert_gate"]


@pytest.fixture(scope="module")
def four(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(tiny, folder / name, seed, **config)
        for seed, (name, config) in enumerate(FOUR.items())
    }


def flags(adapters, **more):
    return {"enable_lora": True, "lora_modules": [f"{name}={path}" for name, path in adapters.items()]} | more


def bits(result):
    (choice,) = result.choices
    return choice.token_ids, [entry.logprob for entry in (*choice.prompt_logprobs, *choice.logprobs)]


async def together(engine, names, **options):
    results = await asyncio.gather(*(engine.generate(PROMPT, adapter=name, **options) for name in names))
    return [bits(result) for result in results]


def check_against_peft(model, adapters, found):
    for folder, (tokens, logprobs) in zip(adapters, found, strict=True):
        log = PROMPT + tokens
        assert logprobs == pytest.approx(peft_logprobs(model, folder, [log])[0], abs=1e-3)
        if folder:
            assert logprobs != pytest.approx(peft_logprobs(model, None, [log])[0], abs=0.05)


async def test_four_adapters_in_a_batch_match_peft_and_change_no_bit_of_anyone(tiny, four):
    names = [*four, None]
    async with open_engine(tiny) as engine:
        (plain,) = await together(engine, [None], **SCORED)
        with pytest.raises(InvalidRequest, match="--enable-lora"):
            await engine.generate(PROMPT, adapter="every")
    async with open_engine(tiny, **flags(four)) as engine:
        alone = [(await together(engine, [name], **SCORED))[0] for name in names]
        assert await together(engine, names * 3, **SCORED) == alone * 3
    assert alone[-1] == plain
    check_against_peft(tiny, [*four.values(), None], alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "written", "targets", "more"),
    [
        ("qwen2", {}, ["lm_head", "embed_tokens"], {"kernels": "reference"}),
        (
            "qwen3_5_moe",
            {},
            DELTA_NET,
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        ),
        (
            "qwen3_5_moe",
            {"conditional": False},
            [*DELTA_NET, "lm_head", "embed_tokens"],
            {"tensor_parallel_size": 2},
        ),
        ("gemma4_e2b", {}, ["per_layer_input_gate", "per_layer_projection", "embed_tokens"], {}),
        (
            "llama",
            {"quant": "gptq"},
            [],
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
    ],
)
async def test_each_kind_of_projection_matches_peft(tmp_path, kind, written, targets, more):
    model = write_tiny(tmp_path / "model", kind, **written)
    names = "|".join([*ATTENTION, *MLP, *targets])
    pattern = rf"(?!.*(vis|audio|\.experts))(.*\.)?({names})"
    adapters = {
        str(rank): write_adapter(model, tmp_path / str(rank), rank, r=rank, target_modules=pattern)
        for rank in (5, 16)
    }
    async with open_engine(model, dtype="float32", **flags(adapters, **more)) as engine:
        found = await together(engine, [*adapters, None], **SCORED)
    check_against_peft(model, [*adapters.values(), None], found)


@pytest.mark.slow
async def test_adapters_take_turns_and_outlive_their_names_their_files_and_their_worker(tiny, four, tmp_path):
    own = {name: shutil.copytree(path, tmp_path / name) for name, path in four.items()}
    async with open_engine(tiny, calm=False, **flags(own, max_loras=2, max_cpu_loras=4)) as engine:
        expected = [(await together(engine, [name], **SAMPLED))[0] for name in own]
        worker = engine.status().workers[0].pid
        os.kill(worker, signal.SIGSTOP)
        running = asyncio.create_task(together(engine, own, **SAMPLED))
        await until(lambda: len(engine.open_requests()) == 4)
        for name, folder in own.items():
            engine.unload_lora_adapter(name)
            shutil.rmtree(folder)
        with pytest.raises(InvalidRequest, match="No adapter named 'every'"):
            await engine.generate(PROMPT, adapter="every")
        with pytest.raises(EngineBusy, match="open requests still use"):
            await engine.load_lora_adapter("every", four["patterned"])
        os.kill(worker, signal.SIGKILL)
        assert await running == expected
        assert engine.status().worker_restarts == 1
        assert engine.status().replicas[0].preemptions


async def test_a_call_that_waits_out_a_pause_counts_its_adapter(tiny, four):
    async with open_engine(tiny, **flags({"name": four["every"]}, max_loras=1, max_cpu_loras=1)) as engine:
        await engine.pause()
        waiting = asyncio.create_task(engine.generate(PROMPT, adapter="name", max_tokens=1))
        await asyncio.sleep(0.1)
        engine.unload_lora_adapter("name")
        with pytest.raises(EngineBusy, match="open requests still use"):
            await engine.load_lora_adapter("other", four["patterned"])
        await engine.resume()
        await waiting
        await engine.load_lora_adapter("other", four["patterned"])


async def test_a_name_with_other_weights_shares_no_page_and_resumes_no_call(tiny, four):
    async with open_engine(tiny, **flags({"name": four["every"]})) as engine:

        async def cached(name):
            return (await engine.generate(PROMPT, adapter=name, max_tokens=1)).usage.cached_tokens

        assert [await cached(name) for name in (None, "name", "name")] == [0, 0, 32]
        async with engine.stream(PROMPT, adapter="name") as stream:
            record = stream.record
        with pytest.raises(InvalidRequest, match="loaded already"):
            await engine.load_lora_adapter("name", four["patterned"])
        with pytest.raises(InvalidRequest, match="has no adapter_config"):
            await engine.load_lora_adapter("name", tiny, load_inplace=True)
        assert await cached("name") == 32
        await engine.load_lora_adapter("name", four["patterned"], load_inplace=True)
        await engine.load_lora_adapter("again", four["every"])
        assert [await cached(name) for name in ("name", "again")] == [0, 32]
        for name in ("name", None):
            with pytest.raises(OtherModel, match="another adapter"):
                await engine.stream(PROMPT, adapter=name).resume(record).__aenter__()
        async with engine.stream(PROMPT, adapter="again").resume(record):
            pass


@pytest.mark.slow
async def test_adapters_follow_their_requests_to_a_new_replica_and_outlive_new_weights(tiny, four, tmp_path):
    newer = write_tiny(tmp_path, seed=1)
    async with open_engine(tiny, calm=False, warm_spare=False, **flags(four)) as engine:
        await engine.scale(2)
        found = await together(engine, four, data_parallel_rank=1, **SCORED)
        check_against_peft(tiny, four.values(), found)
        await engine.update_weights(newer)
        check_against_peft(newer, [four["every"]], await together(engine, ["every"], **SCORED))


async def test_an_adapter_that_cannot_be_served_stops_the_start(tiny, four):
    with pytest.raises(StartupError, match=r"every cannot be loaded: .* rank 8, .* --max-lora-rank"):
        async with open_engine(tiny, **flags(four, max_lora_rank=4)):
            pass
