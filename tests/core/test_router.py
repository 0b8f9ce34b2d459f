"""Routes that the simulator's random runs cannot hold to account, on its machine and its clock."""

import asyncio
import signal
from contextlib import asynccontextmanager
from functools import wraps
from random import Random

import anyio
import pytest
from msgspec.structs import replace

from ninelives import Engine, EngineBusy, RequestQuarantined, StartupError
from ninelives.chaos.sim import model
from ninelives.chaos.sim.clock import VirtualLoop
from ninelives.chaos.sim.device import FakeDevice, WorkerDeath
from ninelives.chaos.sim.intake import SimulatedIntake
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark
from ninelives.chaos.sim.scenario import deploy
from ninelives.chaos.sim.workers import Machine
from ninelives.config.settings import EngineSettings
from ninelives.core.quarantine import PIN_S
from ninelives.gpu import oom
from ninelives.text.tokenizer import byte_tokenizer
from ninelives.tree import Tree

LONG = {"max_tokens": 60, "ignore_eos": True}


def simulated(test):
    @wraps(test)
    def run(**fixtures):
        anyio.run(lambda: test(**fixtures), backend_options={"loop_factory": VirtualLoop})

    return run


@asynccontextmanager
async def replicas(count=2, *, bad_starts=0, **flags):
    deployment = deploy(EngineSettings(data_parallel_size=count, step_timeout=5.0, **flags))
    ledger, generation = Ledger(0), {"eos_token_id": [model.END_OF_TEXT]}
    machine = Machine(Random(0), ledger, deployment)
    machine.conditions[count - 1].bad_starts = bad_starts
    tree = Tree(deployment, byte_tokenizer(), machine, checker=machine.checkpoints)
    try:
        await tree.start()
        yield (
            Engine(SimulatedIntake(deployment, byte_tokenizer(), generation, tree)),
            machine,
        )
    finally:
        tree.close()
    assert ledger.violations == []


def loads(engine):
    return [replica.running + replica.waiting for replica in engine.status().replicas]


def restarts(engine):
    return [replica.worker_restarts for replica in engine.status().replicas]


@simulated
async def test_a_restarted_replica_takes_its_share_of_the_queue():
    async with replicas(max_num_seqs=2, warm_spare=False) as (engine, machine):
        prompts = [[token] for token in range(1, 41)]
        async with engine.stream(prompts, **LONG) as stream:
            assert loads(engine) == [20, 20]
            machine.workers[engine.status().workers[0].pid].receive_signal(signal.SIGKILL)
            await asyncio.sleep(0.051)
            assert loads(engine) == [0, 40]
            await asyncio.sleep(3)
            assert [replica.running > 0 for replica in engine.status().replicas] == [True, True]
            assert all(len(choice.token_ids) == 60 for choice in (await stream.result()).choices)


@simulated
async def test_streams_stay_with_a_standby_that_has_their_pages():
    async with replicas() as (engine, machine):
        await asyncio.sleep(1)
        async with engine.stream([[1], [2], [3], [4]], **LONG) as stream:
            await anext(stream)
            machine.workers[engine.status().workers[0].pid].receive_signal(signal.SIGSEGV)
            await asyncio.sleep(0.3)
            assert (loads(engine), restarts(engine)) == ([2, 2], [1, 0])


@simulated
async def test_a_cached_prefix_or_a_session_yields_to_load():
    async with replicas() as (engine, _):
        prompts = [[7] * 32 + [token] for token in range(1, 31)]
        async with engine.stream(prompts, max_tokens=9, session_id="one"):
            assert min(loads(engine)) >= 12


@simulated
async def test_poison_that_looks_like_an_outside_kill_reaches_one_more_replica_with_all_its_duplicates():
    async with replicas(4) as (engine, _):
        calls = [engine.generate([1, int(Mark.KILL)], n=3, data_parallel_rank=0) for _ in range(3)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {RequestQuarantined}
        assert sorted(restarts(engine)) == [0, 0, 1, 3]


@simulated
async def test_a_hang_that_its_client_gave_up_on_keeps_the_retry_on_that_replica_for_a_while():
    async with replicas() as (engine, _):
        poison = [1, int(Mark.HANG)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.generate(poison, data_parallel_rank=0), 1)
        await asyncio.sleep(10)
        async with engine.stream(poison, data_parallel_rank=1):
            assert loads(engine) == [1, 0]
        await asyncio.sleep(PIN_S + 10)
        async with engine.stream(poison, data_parallel_rank=1):
            assert loads(engine) == [0, 1]


@simulated
async def test_the_retry_of_a_hang_whose_replica_was_removed_is_quarantined_on_another():
    async with replicas() as (engine, _):
        poison = [1, int(Mark.HANG)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.generate(poison, data_parallel_rank=1), 1)
        await asyncio.sleep(10)
        await engine.scale(1)
        with pytest.raises(RequestQuarantined):
            await engine.generate(poison)


@simulated
async def test_a_quarantine_names_the_replica_that_crashed_though_no_step_of_the_request_ended():
    async with replicas() as (engine, _):
        with pytest.raises(RequestQuarantined):
            await engine.generate([1, int(Mark.CRASH)], data_parallel_rank=1)
        incidents = engine.status().incidents
        assert [one.replica for one in incidents if one.cause == "request quarantined"] == [1]


@simulated
async def test_a_rank_that_runs_out_of_memory_alone_halves_the_step_as_often_as_it_takes():
    async with replicas(tensor_parallel_size=2) as (engine, machine):
        machine.conditions[0].max_step_tokens, machine.conditions[0].one_rank_runs_out = 1, True
        result = await engine.generate([3] * 70, max_tokens=1, data_parallel_rank=0)
        assert result.finish_reason == "length"
        assert restarts(engine) == [6, 0]


@simulated
async def test_the_suspects_of_a_replica_that_gives_up_are_told_so_and_its_queue_moves():
    async with replicas(max_num_seqs=1) as (engine, machine):
        suspect, queued = (
            asyncio.create_task(engine.generate([token], data_parallel_rank=0, **LONG)) for token in (1, 2)
        )
        await asyncio.sleep(0.1)
        machine.conditions[0].bad_starts = 99
        machine.workers[engine.status().workers[0].pid].receive_signal(signal.SIGSEGV)
        assert len((await queued).token_ids) == 60
        with pytest.raises(EngineBusy, match="could not be restarted"):
            await suspect
        assert [replica.state for replica in engine.status().replicas] == ["failed", "serving"]


@simulated
async def test_the_engine_does_not_start_unless_every_replica_does():
    with pytest.raises(StartupError, match="did not start"):
        async with replicas(bad_starts=1):
            pass


def test_the_kernels_kills_are_read_from_the_first_file_that_counts_them(tmp_path, monkeypatch):
    (tmp_path / "other").write_text("low 0\noom 9\n")
    (tmp_path / "events").write_text("oom_kill_disable 0\noom_kill 3\n")
    monkeypatch.setattr(oom, "COUNTERS", [tmp_path / name for name in ("absent", "other", "events")])
    assert oom.count_kills() == 3


DRAFTING = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 7}}


@simulated
async def test_a_crash_among_drafts_is_not_passed_before_its_position(monkeypatch):
    compute = FakeDevice._compute

    def crash_at_nine(device, row):
        """The drafts that got there are not tried again."""
        if device._leases[row.lease].tokens[0] != 1:
            return compute(device, row)
        if (row.reach if device._epoch == 1 else row.end) >= 9:
            raise WorkerDeath(signal.SIGSEGV)
        return compute(device, replace(row, drafts=0))

    monkeypatch.setattr(FakeDevice, "_compute", crash_at_nine)
    async with replicas(**DRAFTING) as (engine, _):
        calls = [engine.generate([token], seed=7, data_parallel_rank=0, **LONG) for token in range(1, 9)]
        poison, *others = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(poison, RequestQuarantined)
        assert [len(result.token_ids) for result in others] == [60] * 7
        assert restarts(engine)[1] == 0


@simulated
async def test_drafts_that_do_not_fit_in_memory_are_given_up_and_their_request_is_not():
    async with replicas(1, **DRAFTING) as (engine, machine):
        machine.conditions[0].max_step_tokens = 1
        assert len((await engine.generate([1], **LONG)).token_ids) == 60
        assert restarts(engine) == [0]


@simulated
async def test_calls_with_one_prompt_are_not_tied_together_when_a_second_replica_comes():
    async with replicas(1, max_num_seqs=1) as (engine, _):
        calls = asyncio.gather(*(engine.generate([7], **LONG) for _ in range(20)))
        await asyncio.sleep(0.1)
        await engine.scale(2)
        await calls
        assert all(replica.tokens.output for replica in engine.status().replicas)
