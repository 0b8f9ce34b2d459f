"""New weights, pause and sleep, on real workers. The oracle is transformers on each checkpoint."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack

import psutil
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ninelives
from ninelives.core import switchboard
from ninelives.errors import RequestAborted
from tests.faults.harness import frozen, kill
from tests.support.engines import open_engine, until
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 45))
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Two folders, each with the answer that transformers gives."""
    found = []
    for seed in (0, 1):
        folder = write_tiny(tmp_path_factory.mktemp("checkpoint"), seed=seed, tie_word_embeddings=False)
        model, tokens = AutoModelForCausalLM.from_pretrained(folder), list(PROMPT)
        for _ in range(GREEDY["max_tokens"]):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        found.append((folder, tokens[len(PROMPT) :]))
    assert found[0][1] != found[1][1]
    return found


@pytest.fixture
def latest(checkpoints, tmp_path):
    """The one folder that a trainer keeps writing to."""
    return shutil.copytree(checkpoints[0][0], tmp_path / "latest")


def save(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)


def spoil(folder, name, value):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = value(tensors[name])
    save_file(tensors, folder / "model.safetensors")


async def answer(engine):
    return (await engine.generate(PROMPT, **GREEDY)).token_ids


def kept_descriptors():
    return psutil.Process().num_fds()


async def test_calls_finish_on_the_old_weights_and_later_ones_get_the_new(checkpoints, latest):
    (_, old), (second, new) = checkpoints
    async with open_engine(latest, calm=False, max_num_seqs=1, step_timeout=300) as engine:
        first_name, first_fingerprint = engine.weight_version, engine.fingerprint
        assert await answer(engine) == old
        save(second, latest)
        async with AsyncExitStack() as streams:
            with frozen(engine.status().workers[0].pid):
                begun, queued, recorded = [
                    await streams.enter_async_context(engine.stream(PROMPT, **GREEDY)) for _ in range(3)
                ]
                record = recorded.record
                update = asyncio.create_task(engine.update_weights(latest, weight_version="step-1"))
                await until(lambda: engine.status().state == "updating")
                late = asyncio.create_task(engine.generate(PROMPT, **GREEDY))
                await until(lambda: engine.status().requests["preparing"])
            results = [await one for one in (begun.result(), recorded.result(), queued.result(), late)]
        assert await update == engine.weight_version == "step-1"
        assert [(one.token_ids, one.weight_version) for one in results] == [
            *[(old, first_name)] * 2,
            *[(new, "step-1")] * 2,
        ]
        assert results[0].usage.cached_tokens > results[2].usage.cached_tokens == 0

        assert engine.fingerprint != first_fingerprint
        with pytest.raises(ninelives.OtherModel):
            await engine.stream(PROMPT, **GREEDY).resume(record).__aenter__()
        elsewhere = replace(record, fingerprint=engine.fingerprint, weight_version="its name there")
        async with engine.stream(PROMPT, **GREEDY).resume(elsewhere) as stream:
            assert (await stream.result()).weight_version == "its name there"

        shutil.rmtree(latest)
        for restarts in (1, 2):  # the standby, and then a worker that was started since
            await until(lambda: engine.status().replicas[0].has_standby)
            kill(engine.status().workers[0].pid)
            assert await answer(engine) == new
            assert engine.status().worker_restarts == restarts

        await engine.pause("keep")
        await asyncio.gather(engine.update_weights(second), engine.update_weights(checkpoints[0][0]))
        assert (engine.fingerprint, engine.weight_version) == (first_fingerprint, first_name)
        assert engine.status().state == "paused"
        await engine.resume()
        assert await answer(engine) == old


@pytest.mark.parametrize("has_room_for_two", [True, False], ids=["beside", "in place"])
async def test_a_bad_checkpoint_in_the_same_folder_leaves_the_old_weights_serving(
    checkpoints, latest, has_room_for_two
):
    (_, old), (second, new) = checkpoints
    weights, config = latest / "model.safetensors", latest / "config.json"
    embedding, norm = "model.embed_tokens.weight", "model.norm.weight"
    flaws = {
        "is missing": weights.unlink,
        "truncated": lambda: weights.write_bytes(weights.read_bytes()[:-8]),
        "gives norm_eps as 0.5": lambda: config.write_text(
            json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5})
        ),
        f"{embedding} holds a NaN": lambda: spoil(
            latest, embedding, lambda rows: rows.index_fill(0, torch.tensor([99]), torch.nan)
        ),
        f"{norm} has the shape": lambda: spoil(latest, norm, lambda row: row[1:].clone()),
        "non-finite logits": lambda: spoil(latest, norm, lambda row: torch.full_like(row, 3e38)),
    }
    async with open_engine(latest) as engine:
        engine._tree.switchboard.has_room_for_two = has_room_for_two
        fingerprint, descriptors = engine.fingerprint, kept_descriptors()
        for words, flaw in flaws.items():
            save(second, latest)
            flaw()
            with pytest.raises((ninelives.InvalidRequest, ninelives.RequestFailed), match=words):
                await engine.update_weights(latest)
            assert (await answer(engine), engine.fingerprint) == (old, fingerprint)
        save(second, latest)
        with pytest.raises(ninelives.RequestFailed, match="raise load_timeout"):
            await engine.update_weights(latest, load_timeout=0.2)
        await engine.update_weights(latest)
        assert await answer(engine) == new
        assert engine.status().weight_updates == {"done": 1, "failed": len(flaws) + 1}
        await until(lambda: kept_descriptors() <= descriptors)


async def test_a_checkpoint_that_is_overwritten_while_it_loads_is_refused(checkpoints, latest, monkeypatch):
    class Overwritten(switchboard.Trial):
        def __init__(self, *arguments):
            save(checkpoints[1][0], latest)
            super().__init__(*arguments)

    monkeypatch.setattr(switchboard, "Trial", Overwritten)
    async with open_engine(latest) as engine:
        with pytest.raises(ninelives.InvalidRequest, match="changed while they were read"):
            await engine.update_weights(latest)
        with pytest.raises(ninelives.InvalidRequest, match="--enable-sleep-mode"):
            await engine.sleep()


async def test_a_pause_aborts_or_keeps_calls_and_an_update_ends_the_kept(checkpoints):
    (first, old), (second, _) = checkpoints
    async with open_engine(first, queue_timeout=0.5, max_num_seqs=1) as engine:

        async def pause_under(streams, mode):
            """The first stream has begun, and the second has not."""
            with frozen(engine.status().workers[0].pid):
                both = [await streams.enter_async_context(engine.stream(PROMPT, **GREEDY)) for _ in range(2)]
                assert not engine.reset_prefix_cache()
                pausing = asyncio.create_task(engine.pause(mode))
                await until(lambda: engine.status().state == "paused")
            await pausing
            return both

        async with AsyncExitStack() as streams:
            begun, queued = await pause_under(streams, "keep")
            made = engine.status().tokens.output
            await asyncio.sleep(1)  # past the queue's timeout
            assert engine.status().tokens.output == made
            await engine.resume()
            assert (await begun.result()).token_ids == (await queued.result()).token_ids == old

            begun, queued = await pause_under(streams, "wait")
            assert (await begun.result()).token_ids == old
            assert (engine.status().requests["queued"], engine.status().pool.cached) == (1, 0)
            await engine.resume()
            await queued.result()
            assert engine.status().pool.cached
            assert engine.reset_prefix_cache()
            assert (await engine.generate(PROMPT, **GREEDY)).usage.cached_tokens == 0

            for stream in await pause_under(streams, "abort"):
                with pytest.raises(RequestAborted):
                    await stream.result()
            await engine.resume()

            begun, queued = await pause_under(streams, "keep")
            name = await engine.update_weights(second)
            await engine.resume()
            with pytest.raises(ninelives.WeightsChanged):
                await begun.result()
            assert (await queued.result()).weight_version == name


@pytest.mark.parametrize("has_room_for_two", [True, False], ids=["on the host", "offloaded"])
async def test_sleep_ends_the_workers_and_only_level_2_needs_the_files(checkpoints, latest, has_room_for_two):
    (_, old), (second, new) = checkpoints
    others = psutil.Process().children()
    async with open_engine(latest, enable_sleep_mode=True, data_parallel_size=1 + has_room_for_two) as engine:
        engine._tree.switchboard.has_room_for_two = has_room_for_two
        vaults = engine._tree._launcher._store._vaults

        def filled():
            return sum(not vault.is_empty for vault in vaults.values())

        save(second, latest)
        await engine.sleep(1)
        assert (psutil.Process().children(), filled()) == (others, 1)
        waiting = asyncio.create_task(answer(engine))
        await engine.wake_up(["weights"])
        assert engine.is_sleeping
        await engine.wake_up(["kv_cache"])
        assert await waiting == old

        await engine.sleep(2)
        assert (psutil.Process().children(), filled()) == (others, 0)
        with pytest.raises(ninelives.RequestFailed, match=r"still asleep.*have changed"):
            await engine.wake_up()
        assert (engine.status().state, filled()) == ("sleeping", 0)
        await engine.update_weights(latest)
        assert (psutil.Process().children(), filled()) == (others, 1)
        shutil.rmtree(latest)
        await engine.wake_up()
        await engine.scale(2)
        for replica in range(2):
            assert (await engine.generate(PROMPT, data_parallel_rank=replica, **GREEDY)).token_ids == new


async def test_the_ranks_of_a_hybrid_switch_together(tmp_path):
    first, second = (write_tiny(tmp_path / str(seed), "qwen3_5", seed=seed) for seed in (0, 1))
    async with open_engine(second) as fresh:
        new, fingerprint = await answer(fresh), fresh.fingerprint
    async with open_engine(first, tensor_parallel_size=2, enable_sleep_mode=True) as engine:
        assert await answer(engine) != new
        await engine.sleep(2)
        await engine.update_weights(second)
        await engine.wake_up()
        assert (await answer(engine), engine.fingerprint) == (new, fingerprint)
