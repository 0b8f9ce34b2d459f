"""A group of scripted ranks, on a virtual clock."""

import asyncio
import signal

import msgspec
import pytest

from ninelives.chaos.sim.clock import VirtualLoop
from ninelives.gpu.group import WorkerGroup, group_ranks
from ninelives.messages.steps import OutOfMemory, Plan, RowResult, StepResult
from ninelives.messages.workers import Dying, Exited, Join, Load, Loaded, Rendezvous, Starting, Stranded
from ninelives.specs.worker import WorkerSpec
from tests.gpu.worker.driving import worker_spec

PLACE = Rendezvous("127.0.0.1", 5)
KILLED, CRASHED = Exited(-signal.SIGKILL), Exited(-signal.SIGSEGV)


class Rank:
    def __init__(self, pid):
        self.pid = pid
        self.heard = []
        self.is_killed = self.has_exited = False

    def listen(self, listener):
        self._listener = listener

    def send(self, message):
        self.heard.append(message)

    def kill(self):
        self.is_killed = True

    def say(self, message):
        if not self.has_exited:
            self.has_exited = isinstance(message, Exited)
            self._listener(message)


class Scene:
    def __init__(self, runner):
        self._runner = runner
        self.ranks = [Rank(pid) for pid in (10, 11, 12)]
        self.heard = []
        self.group = runner.run(self._make())
        self.group.listen(self.heard.append)

    async def _make(self):
        return WorkerGroup(self.ranks)

    def wait(self, seconds):
        self._runner.run(asyncio.sleep(seconds))

    def end(self):
        """Let the killed ranks go, and return the loss. It is told once, when the last has gone."""
        for rank in self.ranks:
            if not rank.has_exited:
                assert rank.is_killed
                assert not any(isinstance(message, Exited) for message in self.heard)
                rank.say(KILLED)
        (exited,) = (message for message in self.heard if isinstance(message, Exited))
        return exited.loss


@pytest.fixture
def scene():
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        yield Scene(runner)


def result(step, token=1):
    return StepResult(1, step, [RowResult((token,))])


def test_one_rank_is_left_as_it_is(scene):
    assert group_ranks(scene.ranks[:1]) is scene.ranks[0]


def test_the_load_waits_for_the_rendezvous_and_tells_each_rank_its_place(scene, tiny):
    scene.group.send(Load(msgspec.msgpack.encode(worker_spec(tiny, device_index=3))))
    assert [rank.heard for rank in scene.ranks] == [[Join(rank, 3)] for rank in range(3)]
    scene.ranks[0].say(PLACE)
    loads = [rank.heard[-1] for rank in scene.ranks]
    specs = [msgspec.msgpack.decode(load.spec, type=WorkerSpec) for load in loads]
    assert [(spec.rank, spec.ranks, spec.device_index) for spec in specs] == [(0, 3, 3), (1, 3, 4), (2, 3, 5)]
    assert {load.rendezvous for load in loads} == {PLACE}


def test_a_silent_rank_silences_the_heartbeat_and_a_loaded_one_does_not(scene, tiny):
    first, second, third = scene.ranks
    first.say(PLACE)
    scene.group.send(Load(msgspec.msgpack.encode(worker_spec(tiny))))
    for rank in (first, second) * 3:
        rank.say(Starting(1, 10))
    assert scene.heard == []
    third.say(Starting(2, 10))
    first.say(Loaded([0.5]))
    second.say(Loaded([0.5]))
    third.say(Starting(7, 10))
    third.say(Loaded([0.5]))
    assert scene.heard == [Starting(4, 30), Starting(9, 30), Loaded([0.5])]


def test_a_step_is_answered_once_and_only_when_every_rank_has(scene):
    plan = Plan(1, 1, [], [], [])
    scene.group.send(plan)
    assert [rank.heard[-1] for rank in scene.ranks] == [plan] * 3
    for rank in scene.ranks:
        assert scene.heard == []
        rank.say(result(1))
        rank.say(result(2))
    assert scene.heard == [result(1), result(2)]


def test_a_token_that_the_ranks_dispute_is_never_passed_on(scene):
    for rank, token in zip(scene.ranks, (1, 1, 2), strict=True):
        rank.say(result(1, token))
        rank.say(result(2))
    assert scene.heard == []
    loss = scene.end()
    assert (loss.cause, loss.detail) == ("worker crashed", "rank 2: its answer differs from that of rank 0")


def test_ranks_that_all_run_out_of_memory_live_on(scene):
    for rank in scene.ranks:
        rank.say(OutOfMemory(1))
        scene.wait(0.5)
    scene.wait(60)
    assert scene.heard == [OutOfMemory(1)]
    assert not any(rank.is_killed for rank in scene.ranks)


@pytest.mark.parametrize("others_answer", [False, True])
def test_a_rank_that_runs_out_alone_shrinks_the_step_and_makes_no_suspect(scene, others_answer):
    scene.ranks[1].say(OutOfMemory(1))
    for rank in scene.ranks[::2] if others_answer else ():
        rank.say(result(1))
    scene.wait(3)
    assert scene.heard == [OutOfMemory(1)]
    loss = scene.end()
    assert (loss.cause, loss.detail) == ("worker killed", "rank 1: it alone ran out of memory")


@pytest.mark.parametrize(
    ("events", "cause", "detail"),
    [
        (
            [(0, Stranded("reset")), (0, Exited(1)), 1.0, (2, KILLED)],
            "worker killed",
            "rank 2: it got signal 9",
        ),
        ([(0, Dying("a late error")), 0.05, (1, KILLED)], "worker killed", "rank 1: it got signal 9"),
        ([(1, KILLED), (0, CRASHED)], "worker killed", "rank 1: it got signal 9"),
        ([(0, Stranded("reset")), 1.0, (1, CRASHED)], "worker crashed", "rank 1: it got signal 11"),
        ([(2, Dying("a bug")), (1, Dying("another"))], "worker crashed", "rank 2: a bug"),
        ([(1, Dying("a damaged message")), (1, KILLED)], "worker crashed", "rank 1: a damaged message"),
        ([(1, Dying("A file is missing.", True))], "worker crashed", "Rank 1: A file is missing."),
        ([(1, Stranded("reset"))], "worker killed", "rank 1: it lost touch with its peers: reset"),
    ],
)
def test_the_loss_that_explains_the_others_is_blamed(scene, events, cause, detail):
    for event in events:
        if isinstance(event, float):
            scene.wait(event)
        else:
            scene.ranks[event[0]].say(event[1])
    scene.wait(3)
    loss = scene.end()
    assert loss.cause == cause
    assert loss.detail.startswith(detail)


def test_the_worker_supervisors_own_kill_blames_no_rank(scene):
    scene.group.kill()
    scene.ranks[0].say(Stranded("reset"))
    assert scene.end() is None
