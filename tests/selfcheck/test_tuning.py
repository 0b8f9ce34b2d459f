"""The fastest kernel that is right wins, within the time limit, and a later start remembers it."""

import re

import anyio
import pytest

from ninelives import StartupError
from ninelives.cli.plan import describe, render
from ninelives.config.backend import expected_memory
from ninelives.config.files import read_model
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.selfcheck import driver, tasks
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.process import run_tasks
from ninelives.selfcheck.tuning import Tuner, Tuning, fastest
from ninelives.specs.device import DeviceSpec
from ninelives.specs.tuning import Candidate
from tests.gpu.worker.driving import worker_spec
from tests.support.interpreter import interpret_in_children
from tests.support.tiny import write_tiny


def timed(kernel, times, layout=""):
    return [
        Candidate("int4 matmul", "8 x 8", rows, kernel, layout, time_ns) for rows, time_ns in times.items()
    ]


def winners(*candidates):
    return [one.kernel for one in fastest(one for some in candidates for one in some)]


def test_each_number_of_rows_has_its_own_winner_but_a_shape_has_one_layout():
    tall, flat = timed("tall", {1: 30, 256: 100}), timed("flat", {1: 20, 256: 400})
    assert winners(tall, flat) == ["flat", "tall"]
    assert winners(tall, flat, timed("other", {1: 10, 256: 900}, "other")) == ["flat", "tall"]
    assert winners(tall, flat, timed("other", {1: 10, 256: 110}, "other")) == ["other", "other"]
    assert winners(tall, flat, timed("other", {1: 1}, "other")) == ["flat", "tall"]  # it was not tried on 256


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """A self-check whose kernels are scripted: a time, a problem, or None for no answer ever."""
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    async def start(kernels, limit_s=60, fails=lambda task, spec: False, **device):
        offered = [one for name in kernels for one in timed(name, {1: 0, 16: 0})]

        async def scripted(order, timeout_s, on_answer=lambda *_: None):
            answers = []
            for task in order.tasks:
                start.tasks.append(task)
                result = (
                    kernels[task.kernel]
                    if isinstance(task, Candidate)
                    else "no"
                    if fails(task, order.spec)
                    else 0
                )
                if result is None:
                    await anyio.sleep_forever()
                if isinstance(result, int):
                    result = tasks.Answer([result], candidates=offered)
                answers.append(tasks.Answer(problem=result) if isinstance(result, str) else result)
                on_answer(task, answers[-1])
                if answers[-1].problem:
                    break
            return answers

        start.tasks = []
        monkeypatch.setattr(driver, "run_tasks", scripted)
        return await driver.self_check(
            worker_spec(tiny, "triton", device=DeviceSpec(tuning_limit_s=limit_s, **device)), 1
        )

    return start


def chosen(outcome):
    return [one.kernel for one in outcome.device.choices]


async def test_a_later_start_pays_nothing_and_a_limit_of_zero_takes_the_defaults(start):
    first = await start({"default": 9, "bad": "it crashed", "best": 3})
    assert (chosen(first), first.has_tuned) == (["best", "best"], True)
    assert first.notices == ["The bad kernel for int4 matmul is left out: it crashed."]
    second = await start({})
    assert (second.device, second.has_tuned, second.notices, start.tasks) == (first.device, False, [], [])
    assert chosen(await start({}, limit_s=0)) == []


async def test_what_was_timed_within_the_limit_counts_and_only_a_longer_limit_tunes_again(start):
    kernels = {"default": 9, "FlashInfer building": None, "better": 5}
    outcome = await start(kernels, limit_s=0.5)
    assert chosen(outcome) == ["better", "better"] and "Tuning stopped after 0.5 s" in outcome.notices[0]
    assert not (await start(kernels, limit_s=0.5)).has_tuned
    assert chosen(await start(kernels | {"FlashInfer building": 1})) == ["FlashInfer building"] * 2


async def test_a_wrong_default_is_replaced_or_else_refuses_the_start(start):
    with pytest.raises(StartupError, match="The default kernel for int4 matmul failed its check: it is off"):
        await start({"default": "it is off"})
    assert chosen(await start({"default": "it is off", "other": 7})) == ["other", "other"]


async def test_deterministic_is_refused_if_the_chosen_kernels_give_other_bits(start):
    with pytest.raises(StartupError, match="--deterministic cannot be kept on this GPU"):
        await start({"default": 9}, fails=lambda task, spec: task == tasks.INVARIANCE, is_deterministic=True)
    assert start.tasks.index(tasks.INVARIANCE) > start.tasks.index(timed("default", {16: 0})[0])


def test_plan_shows_the_choices_of_the_last_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    settings = EngineSettings(kernels="triton", tuning_time_limit=5)
    memory = expected_memory(settings)
    deployment = resolve("m", tiny, read_model(tiny, settings)[0], settings, memory)
    assert "the first start on this GPU times" in render(describe(deployment, memory))
    cache = ResultCache(deployment.worker)
    cache.write(cache.tuning_key(deployment.worker), Tuning(tuple(timed("tall", {16: 12_300})), 0, 5))
    assert "int4 matmul, 8 x 8\n       16 rows       12.3 us  tall" in render(describe(deployment, memory))


@pytest.mark.slow
async def test_a_missing_a_wrong_a_slow_and_a_crashing_candidate_lose(tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    write_tiny(model, "llama3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    planting = "from tests.selfcheck.planting_candidates import take_root; take_root()"
    interpret_in_children(monkeypatch, tmp_path, planting)
    tuner = Tuner(
        worker_spec(model, "triton", max_step_tokens=16, device=DeviceSpec(tuning_limit_s=1200)), run_tasks
    )
    tuning = await tuner.run()
    assert tuning.untried == 0
    assert {one.operation for one in tuning.choices} == {"matmul", "prefill attention", "decode attention"}
    assert all(one.kernel.startswith(("cuBLAS", "triton")) for one in tuning.choices)
    reasons = ("missing .*ModuleNotFoundError", "wrong .*it is off by", "crashing .*crashed with signal 11")
    assert all(re.search(*pair) for pair in zip(reasons, tuner.notices, strict=True))


async def test_choices_that_fail_in_a_whole_step_give_way_to_the_defaults(start):
    def fails(task, spec):
        return task == tasks.INVARIANCE and bool(spec.device.choices)

    outcome = await start({"default": 9, "best": 3}, fails=fails, is_deterministic=True)
    assert chosen(outcome) == [] and "The default kernels replace them." in outcome.notices[0]


@pytest.mark.parametrize("cause", ["is_late", "is_shortage"])
async def test_a_default_that_lacks_time_or_memory_refuses_nothing_and_is_tried_again(start, cause):
    assert chosen(await start({"default": tasks.Answer(problem="no", **{cause: True})})) == []
    assert chosen(await start({"default": 9}, limit_s=61)) == ["default", "default"]
