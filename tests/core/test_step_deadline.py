"""The default deadline of a step, alone and in an engine on the simulator's clock."""

import asyncio
import signal
from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest

from ninelives import Engine, RequestQuarantined
from ninelives.chaos.sim import model
from ninelives.chaos.sim.clock import VirtualLoop
from ninelives.chaos.sim.device import FakeDevice, WorkerDeath
from ninelives.chaos.sim.intake import SimulatedIntake
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.scenario import deploy
from ninelives.chaos.sim.workers import FakeGroup, Machine
from ninelives.config.settings import EngineSettings
from ninelives.core.step_deadline import WIDENED_S, StepDeadline
from ninelives.lifecycle.sampling import sample_seed
from ninelives.messages.media import MediaSpan
from ninelives.messages.steps import Encode, Plan, Row
from ninelives.text.tokenizer import byte_tokenizer
from ninelives.tree import Tree

PROMPT = [5, 6, 7]
RIGHT = model.continuation(PROMPT, sample_seed(1, 0), 40, 0, ())
OPTIONS = {"max_tokens": 40, "seed": 1, "ignore_eos": True}


def plan(tokens):
    return Plan(1, 1, [], [], [Row(1, 0, tokens, ())])


def test_it_follows_the_steps_with_a_margin_a_floor_and_a_limit():
    deadline = StepDeadline(300, lambda: 0.0, is_fixed=False, compiles=False)
    deadline.note_new_worker(0.01)
    assert deadline.for_plans([plan(1)]) == 15
    deadline.note_step(plan(256), 4.0)
    assert [deadline.for_plans(map(plan, sizes)) for sizes in ([1], [256], [256, 256])] == [15, 40, 80]
    deadline.note_step(plan(256), 100.0)
    assert deadline.for_plans([plan(256)]) == 300


def test_a_step_that_only_encodes_gets_the_time_of_its_work():
    deadline = StepDeadline(300, lambda: 0.0, is_fixed=False, compiles=False)
    deadline.note_step(plan(1), 0.01)
    deadline.note_step(plan(256), 4.0)
    encode = Encode(1, MediaSpan(0, 1, b"", 1, 1, 1), work=256, until=0.1)
    assert deadline.for_plans([Plan(1, 1, [], [], [Row(1, 0, 0, ())], encodes=(encode,))]) == 40


def test_a_gpu_may_compile_for_a_size_that_its_worker_has_not_run():
    deadline = StepDeadline(300, lambda: 0.0, is_fixed=False, compiles=True)
    deadline.note_step(plan(64), 0.01)
    assert [deadline.for_plans([plan(size)]) for size in (64, 512)] == [15, 135]
    deadline.note_new_worker(0.01)
    assert deadline.for_plans([plan(64)]) == 135


def test_an_alarm_widens_it_for_a_while():
    now, seen = 0.0, []
    deadline = StepDeadline(300, lambda: now, is_fixed=False, compiles=False)
    for note in (deadline.note_alarm, deadline.note_useful_step):
        note()
        seen.append(deadline.for_plans([plan(1)]))
    now += WIDENED_S
    assert [*seen, deadline.for_plans([plan(1)])] == [75, 30, 15]


@asynccontextmanager
async def simulated():
    deployment = deploy(EngineSettings(num_gpu_blocks_override=32))
    machine = Machine(Random(0), Ledger(0), deployment)
    tree = Tree(deployment, byte_tokenizer(), machine)
    await tree.start()
    yield Engine(SimulatedIntake(deployment, byte_tokenizer(), {}, tree)), machine
    tree.close()


def on_virtual_time(test):
    anyio.run(test, backend_options={"loop_factory": VirtualLoop})


def test_a_hang_costs_the_floor():
    async def test():
        async with simulated() as (engine, machine):
            running = asyncio.create_task(engine.generate(PROMPT, **OPTIONS))
            await asyncio.sleep(0.1)
            machine.workers[engine.status().workers[0].pid].receive_signal(signal.SIGSTOP)
            began = asyncio.get_running_loop().time()
            assert (await running).token_ids == RIGHT
            assert 15 < asyncio.get_running_loop().time() - began < 17

    on_virtual_time(test)


@pytest.mark.parametrize(("step_s", "alarms"), [(20, 1), (140, 2)])
def test_steps_that_are_only_slow_change_no_token_and_convict_nobody(monkeypatch, step_s, alarms):
    def slow_work(group, work=FakeGroup._work):
        is_step = group._inbox and isinstance(group._inbox[0], Plan)
        asyncio.get_running_loop().call_later(step_s * bool(is_step), work, group)

    async def test():
        async with simulated() as (engine, _):
            assert (await engine.generate(PROMPT, **OPTIONS)).token_ids == RIGHT
            assert [one.cause for one in engine.status().incidents] == ["worker hung"] * alarms

    monkeypatch.setattr(FakeGroup, "_work", slow_work)
    monkeypatch.setattr("ninelives.chaos.sim.device.STEP_S", step_s)
    on_virtual_time(test)


def test_a_false_alarm_and_a_stray_kill_together_convict_nobody(monkeypatch):
    signals = [signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL]

    def launch(device, plan, launch=FakeDevice.launch):
        if signals:
            raise WorkerDeath(signals.pop(0))
        launch(device, plan)

    async def test():
        async with simulated() as (engine, _):
            assert (await engine.generate(PROMPT, **OPTIONS)).token_ids == RIGHT

    monkeypatch.setattr(FakeDevice, "launch", launch)
    on_virtual_time(test)
    assert not signals


def test_a_request_that_always_hangs_is_convicted_at_the_limit():
    async def test():
        async with simulated() as (engine, _):
            with pytest.raises(RequestQuarantined):
                await engine.generate([1, int(model.Mark.HANG)], **OPTIONS)
            waits = [one.detail for one in engine.status().incidents if one.cause == "worker hung"]
            assert waits == [f"no step retired for {wait_s} s" for wait_s in (15, 75, 300)]

    on_virtual_time(test)
