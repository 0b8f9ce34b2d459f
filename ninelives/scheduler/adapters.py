"""Which adapters hold the worker's slots, and whose turn is next.

A job whose adapter has no slot is *parked*, outside the queue, so it holds nobody up. Adapters get slots in
the order in which they began to wait. An idle slot is given at once, and a busy one *closes* when its turn is
over: it takes no more requests, and each that runs is preempted once it has made a turn's worth of tokens.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ninelives.messages.adapters import AdapterPiece
from ninelives.messages.requests import Job
from ninelives.scheduler.sequence import Sequence


class Pace(NamedTuple):
    turn_steps: int = 64  # also the tokens that a running request makes before it gives way
    piece_bytes: int = 2 << 20  # of factors in a plan, to the end of a module, so that no step waits long


@dataclass(slots=True, eq=False)
class _Slot:
    number: int
    digest: str = ""
    sent: int = 0  # of its adapter's factors
    is_whole: bool = False
    sent_for: tuple[int, int] = (0, 0)  # the step of its last piece, and a request that waited for that
    since: int = 0  # the step at which its turn began
    used_at: int = -1  # the last step of a request that has left
    is_closing: bool = False
    sequences: dict[int, Sequence] = field(default_factory=dict)  # queued or running, by request

    @property
    def has_run(self) -> bool:
        """In this turn."""
        return self.used_at > self.since or any(one.last_step for one in self.sequences.values())


class Turn(NamedTuple):
    ready: list[Job]  # to be queued
    unqueued: list[Sequence]  # to be dropped, and their jobs parked
    preempted: list[Sequence]


class AdapterSlots:
    def __init__(self, count: int, pace: Pace) -> None:
        self.parked: dict[str, dict[int, Job]] = {}  # by digest, in the order of waiting, and by request
        self._turn_steps, self._piece_bytes = pace
        self._slots = [_Slot(number) for number in range(count)]
        self._held: dict[str, _Slot] = {}  # by digest, the oldest turn first
        self._digests: dict[int, str] = {}  # of the parked requests

    @property
    def is_used(self) -> bool:
        return any(slot.sequences for slot in self._held.values())

    @property
    def is_sending(self) -> bool:
        """The next plan would have a piece, and so is worth launching with no row."""
        return bool(self.parked) and self._sending() is not None

    def park(self, job: Job) -> bool:
        """Return False if the job may be queued now."""
        slot = self._held.get(digest := job.key.adapter)
        if slot and slot.is_whole and not slot.is_closing:
            return False
        self.parked.setdefault(digest, {})[job.request] = job
        self._digests[job.request] = digest
        return True

    def unpark(self, request: int) -> None:
        """One that is not parked is legal."""
        if digest := self._digests.pop(request, None):
            del self.parked[digest][request]
            if not self.parked[digest]:
                del self.parked[digest]

    def add(self, sequence: Sequence) -> None:
        self._held[sequence.job.key.adapter].sequences[sequence.request] = sequence

    def remove(self, sequence: Sequence) -> None:
        slot = self._held[sequence.job.key.adapter]
        del slot.sequences[sequence.request]
        slot.used_at = max(slot.used_at, sequence.last_step)

    def take_turns(self, step: int, first_in_line: Sequence | None) -> Turn:
        """Give out the slots that are idle, and close one for each adapter that still waits."""
        waiting = [digest for digest in self.parked if digest not in self._held]
        while waiting and (slot := self._idle_slot()):
            self._give(slot, waiting.pop(0))
        turn, wanted = Turn([], [], []), len(waiting)
        for digest, slot in self._held.items():
            slot.is_closing = wanted > 0 and (slot.is_closing or self._is_over(slot, step, first_in_line))
            if slot.is_closing:
                wanted -= 1
                for one in slot.sequences.values():
                    if not one.last_step:
                        turn.unqueued.append(one)
                    elif len(one.output) >= self._turn_steps and not one.is_finishing:
                        turn.preempted.append(one)
            elif slot.is_whole and digest in self.parked:
                turn.ready.extend(self.parked[digest].values())
        for job in turn.ready:
            self.unpark(job.request)
        return turn

    def pieces(self, step: int) -> tuple[AdapterPiece, ...]:
        """For this step's plan."""
        if not self.parked or (slot := self._sending()) is None:
            return ()
        job = next(iter(self.parked[slot.digest].values()))
        factors, first, size_bytes = job.factors, slot.sent, 0
        while size_bytes < self._piece_bytes and slot.sent < len(factors):
            size_bytes += len(factors[slot.sent].a) + len(factors[slot.sent].b)
            slot.sent += 1
        slot.is_whole, slot.since, slot.sent_for = slot.sent == len(factors), step, (step, job.request)
        return (AdapterPiece(slot.number, slot.digest, factors[first : slot.sent], not first, slot.is_whole),)

    def sent_for(self, retired_step: int) -> list[int]:
        """A request for each adapter that the worker may be writing, which is a suspect if that crashes."""
        return [request for step, request in (slot.sent_for for slot in self._slots) if step > retired_step]

    def _sending(self) -> _Slot | None:
        return next(
            (slot for digest, slot in self._held.items() if not slot.is_whole and digest in self.parked), None
        )

    def _idle_slot(self) -> _Slot | None:
        """The least recently used."""
        idle = (
            slot
            for slot in self._slots
            if not slot.sequences and (slot.is_closing or slot.digest not in self.parked)
        )
        return min(idle, key=lambda slot: (bool(slot.digest), slot.used_at), default=None)

    def _give(self, slot: _Slot, digest: str) -> None:
        if last := slot.digest:
            del self._held[last]
            if last in self.parked:  # it has had its turn, and goes to the back
                self.parked[last] = self.parked.pop(last)
        slot.digest, slot.sent, slot.is_whole, slot.is_closing = digest, 0, False, False
        self._held[digest] = slot

    def _is_over(self, slot: _Slot, step: int, first_in_line: Sequence | None) -> bool:
        """A request that is next for a seat keeps its adapter's turn open, or it might miss every one."""
        if not slot.is_whole or step - slot.since < self._turn_steps:
            return False
        return first_in_line is None or first_in_line.request not in slot.sequences or slot.has_run
