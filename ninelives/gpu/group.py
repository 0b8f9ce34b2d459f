"""Makes the ranks of one replica look like one worker. They live and die together.

Rank 0 opens a rendezvous on a port of the kernel's choosing, and the load waits here until that is known. A
step is answered once every rank has answered it alike.

When a rank is lost, its peers fail or hang in their next collective, and the host may hear of them first. So
the group listens a moment longer, and blames the loss that best explains the others.
"""

import signal
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import cast, get_args

import msgspec

from ninelives.actors.deadline import Deadline
from ninelives.gpu.supervisor import Worker, explain_exit
from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, StepResult
from ninelives.messages.workers import (
    Dying,
    Exited,
    Join,
    Load,
    Loaded,
    PoolsOrigin,
    Rendezvous,
    Starting,
    Stranded,
    ToWorker,
    WorkerLost,
    reported_loss,
)
from ninelives.specs.worker import WorkerSpec

OUT_OF_MEMORY_WAIT_S = 2.0  # for the other ranks to run out as well


class _Certainty(IntEnum):
    """How well a loss explains the others."""

    COLLECTIVE_FAILED = 1
    CRASH = 2
    CERTAIN = 3  # a kill from outside, or what the group itself found


_WAIT_S = {_Certainty.COLLECTIVE_FAILED: 2.0, _Certainty.CRASH: 0.1}  # for a better explanation


def group_ranks(workers: Sequence[Worker]) -> Worker:
    return workers[0] if len(workers) == 1 else WorkerGroup(workers)


class WorkerGroup:
    """Its listener gets what one worker would send, and one `Exited` when every rank has gone."""

    def __init__(self, ranks: Sequence[Worker]) -> None:
        self.ranks = ranks
        self._listener: Callable[[Message], None] = lambda message: None
        self._rendezvous: Rendezvous | None = None
        self._load: Load | None = None  # while it waits for the rendezvous
        self._progress = [Starting(0, 0)] * len(ranks)
        self._silent: set[int] = set()  # since the last heartbeat that was passed on
        self._answers: list[deque[Message]] = [deque() for _ in ranks]  # at most the plans in flight
        self._oom_deadline = Deadline(self._give_up_on_memory)
        self._alive = set(range(len(ranks)))
        self._failed: set[int] = set()
        self._blamed: tuple[_Certainty, WorkerLost] | None = None  # the best explanation so far
        self._blame_deadline = Deadline(self.kill)  # ends the wait for a better one
        self._is_killed = False
        self._drops_memory = False

    @property
    def pid(self) -> int:
        return self.ranks[0].pid

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener
        for rank, worker in enumerate(self.ranks):
            worker.listen(partial(self._on_message, rank))
            worker.send(Join(rank, len(self.ranks)))

    def send(self, message: ToWorker) -> None:
        if not self._is_healthy:
            return
        if isinstance(message, Load):
            self._load = message
            self._send_load()
        else:
            for worker in self.ranks:
                worker.send(message)

    def kill(self) -> None:
        self._is_killed = True
        self._oom_deadline.clear()
        self._blame_deadline.clear()
        for worker in self.ranks:
            worker.kill()

    @property
    def _is_healthy(self) -> bool:
        return not (self._is_killed or self._blamed)

    def _send_load(self) -> None:
        if self._load is None or self._rendezvous is None:
            return
        spec, self._load = msgspec.msgpack.decode(self._load.spec, type=WorkerSpec), None
        self._silent = set(self._alive)
        for rank, worker in enumerate(self.ranks):
            device = spec.device_index + rank
            own = msgspec.structs.replace(spec, rank=rank, ranks=len(self.ranks), device_index=device)
            worker.send(Load(msgspec.msgpack.encode(own), self._rendezvous))

    def _on_message(self, rank: int, message: Message) -> None:
        match message:
            case Exited():
                self._on_exit(rank, message)
            case Dying():
                self._fail(rank, _Certainty.CRASH, reported_loss(message))
            case Stranded():
                detail = f"it lost touch with its peers: {message.reason}"
                self._fail(rank, _Certainty.COLLECTIVE_FAILED, WorkerLost("worker killed", detail))
            case _ if not self._is_healthy:
                pass
            case Rendezvous():
                self._rendezvous = message
                self._send_load()
            case Starting():
                self._on_heartbeat(rank, message)
            case _:
                self._collect(rank, message)

    def _on_heartbeat(self, rank: int, progress: Starting) -> None:
        """The group has a heartbeat only while each rank that it waits for has one."""
        self._progress[rank] = progress
        self._silent.discard(rank)
        if self._rendezvous is None:
            if rank == 0:
                self._listener(progress)
        elif all(self._answers[other] for other in self._silent):
            self._silent = set(self._alive)
            is_known = all(each.total_bytes for each in self._progress)
            done_bytes = sum(each.done_bytes for each in self._progress)
            total_bytes = sum(each.total_bytes for each in self._progress)
            self._listener(Starting(done_bytes, total_bytes) if is_known else Starting(0, 0))

    def _collect(self, rank: int, answer: Message) -> None:
        self._answers[rank].append(answer)
        if all(self._answers):
            self._forward_answer()
        if self._is_healthy and self._rank_out_of_memory() and not self._oom_deadline.is_set:
            self._oom_deadline.set(OUT_OF_MEMORY_WAIT_S)

    def _forward_answer(self) -> None:
        first = _comparable(self._answers[0][0])
        differing = [rank for rank, answers in enumerate(self._answers) if _comparable(answers[0]) != first]
        if not differing:
            self._oom_deadline.clear()
            answers = [answers.popleft() for answers in self._answers]
            self._listener(_merged(cast(list[Loaded], answers)) if first is Loaded else answers[0])
        elif self._rank_out_of_memory():
            self._give_up_on_memory()
        else:
            loss = WorkerLost("worker crashed", "its answer differs from that of rank 0")
            self._fail(differing[0], _Certainty.CERTAIN, loss)

    def _rank_out_of_memory(self) -> tuple[int, OutOfMemory] | None:
        for rank, answers in enumerate(self._answers):
            if answers and isinstance(answer := answers[0], OutOfMemory):
                return rank, answer
        return None

    def _give_up_on_memory(self) -> None:
        """A rank that ran out alone has left its peers in a collective. The step shrinks all the same."""
        if self._is_healthy and (failure := self._rank_out_of_memory()):
            rank, answer = failure
            self._fail(rank, _Certainty.CERTAIN, WorkerLost("worker killed", "it alone ran out of memory"))
            self._listener(answer)

    def _fail(self, rank: int, certainty: _Certainty, loss: WorkerLost) -> None:
        """Only a rank's first failure counts, and nothing that follows the group's own kill."""
        if self._is_killed or rank in self._failed:
            return
        self._failed.add(rank)
        if self._blamed is None or certainty > self._blamed[0]:
            detail = f"{'Rank' if loss.is_startup_error else 'rank'} {rank}: {loss.detail}"
            self._blamed = certainty, WorkerLost(loss.cause, detail, is_startup_error=loss.is_startup_error)
            self._blame_deadline.set(_WAIT_S.get(certainty, 0.0))
        if certainty == _Certainty.CERTAIN or len(self._failed) == len(self.ranks):
            self.kill()

    def _on_exit(self, rank: int, exited: Exited) -> None:
        loss = explain_exit(exited)
        self._fail(rank, _Certainty.CERTAIN if loss.cause == "worker killed" else _Certainty.CRASH, loss)
        self._alive.discard(rank)
        self._drops_memory |= exited.drops_memory
        if not self._alive:
            self._listener(
                Exited(-signal.SIGKILL, self._blamed[1] if self._blamed else None, self._drops_memory)
            )


def _merged(loads: list[Loaded]) -> Loaded:
    """A rank that has lost its node has new pools, and then the prefix cache is gone for all."""
    memory = min((one.memory for one in loads), key=get_args(PoolsOrigin).index)
    fingerprints = {
        f"{name} (rank {rank})": value
        for rank, one in enumerate(loads)
        for name, value in one.fingerprints.items()
    }
    return msgspec.structs.replace(loads[0], fingerprints=fingerprints, memory=memory)


def _comparable(answer: Message) -> object:
    """What the ranks must agree on: all that changes a log. The worker supervisor checks the canary."""
    if isinstance(answer, StepResult):
        return answer.epoch, answer.step, [(row.tokens, row.fault, row.drafted) for row in answer.rows]
    return Loaded if isinstance(answer, Loaded) else answer
