"""Knows what each slot holds. A wrong recurrent state raises nothing by itself, so it is checked."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from ninelives.gpu.worker.lease import Lease
from ninelives.messages.steps import Row


class SlotTags:
    def __init__(self, unverified: Container[int] = ()) -> None:
        self._unverified = unverified  # an earlier worker may have left snapshots there
        self._snapshots: dict[int, int] = {}  # the position of each that a collected step has saved
        self._owners: dict[int, Lease] = {}  # whose live state a slot holds

    def problem(self, rows: Sequence[Row], leases: Sequence[Lease]) -> str | None:
        """Say why these rows cannot run as one step, if they cannot."""
        written: list[int] = []
        for row, lease in zip(rows, leases, strict=True):
            if lease.slot < 0 or lease.is_over:
                continue
            if self._owners.get(lease.slot) is not lease and (problem := self._start_problem(row, lease)):
                return f"lease {row.lease} starts at {row.start}, but {problem}"
            written.append(lease.slot)
            if lease.saves or row.saves:
                written += (slot for _, slot in (*lease.saves, *row.saves))
        if len(set(written)) < len(written):
            return f"slot {Counter(written).most_common(1)[0][0]} is written twice"
        return None

    def claim(self, lease: Lease) -> None:
        """Its first row is being launched."""
        self._snapshots.pop(lease.slot, None)
        self._owners[lease.slot] = lease

    def record(self, saves: Iterable[tuple[int, int]]) -> None:
        self._snapshots.update((slot, position) for position, slot in saves)

    def forget(self, slots: Iterable[int]) -> None:
        """Forget slots that are about to be overwritten, or that a failed row was to write."""
        for slot in slots:
            self._snapshots.pop(slot, None)
            self._owners.pop(slot, None)

    def _start_problem(self, row: Row, lease: Lease) -> str | None:
        if lease.seat >= 0:
            return f"slot {lease.slot} was overwritten"
        slot = lease.opening.snapshot
        if slot < 0:
            return "has no snapshot" if row.start else None
        if (position := self._snapshots.get(slot)) is None:
            return None if slot in self._unverified else f"slot {slot} holds no snapshot"
        return None if position == row.start else f"slot {slot} holds the state at {position}"
