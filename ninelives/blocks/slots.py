"""Slots of recurrent state: one live for each lease, and the rest as snapshots of cached prefixes.

State cannot be cut back to an earlier token as KV can, so a prefix hits only where a snapshot was taken.
A snapshot stands at the end of a page, under that page's digest, and never changes. It is best effort: a
live state always takes its slot.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ninelives.blocks.prefixes import count_out
from ninelives.blocks.snapshots import Kind, Snapshots
from ninelives.errors import InvariantError
from ninelives.messages.scheduling import OpenLease


@dataclass(frozen=True)
class Spacing:
    """Distances between snapshots, in tokens."""

    worth: int = 32  # a second snapshot, or a wait for one, must save this much
    cue: int = 16  # in a tool loop, the next call may rewrite this much of a prompt's end
    prompt: int = 4096  # between the spares of a long prompt
    trail: int = 48  # between the snapshots that follow an output, each replacing the last


@dataclass(slots=True)
class Holding:
    """A lease's share of the slots."""

    slot: int
    restored_from: int  # a slot, or -1
    prompt_length: int
    path: Sequence[bytes]  # the digests of its log when it opened
    claims: dict[int, bytes]  # the landmarks that it has yet to make, by position, the most valuable first
    kept: list[bytes]  # the landmarks that it wants, whoever makes them
    hit: bytes | None  # the snapshot that it started from
    branches: list[bytes]  # those of its landmarks that other conversations share
    horizon: int = 0  # saves are planned up to this position
    trail: bytes | None = None  # its last snapshot in the output
    spares: list[bytes] = field(default_factory=list)  # those that it made in the middle of its prompt
    saves: dict[int, int] = field(default_factory=dict)  # slots being written, by position


class Slots:
    """Every slot is free, a snapshot, or lent: as a live state, or for a snapshot being written."""

    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.spacing = Spacing()
        self._page_size = page_size
        self._free = list(range(total - 1, -1, -1))
        self._snapshots = Snapshots(total)
        self._lent = 0
        self._claimed: set[bytes] = set()  # landmarks that some lease is about to make
        self._paths: Counter[bytes] = Counter()  # of the open leases, computed or not

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._snapshots)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def deepest(self, digests: Sequence[bytes]) -> int:
        """How many of these matched pages a snapshot vouches for."""
        return next((n for n in range(len(digests), 0, -1) if digests[n - 1] in self._snapshots), 0)

    def is_coming(self, beyond_hit: Sequence[bytes]) -> bool:
        """Whether a running lease is about to make a snapshot that is worth waiting for."""
        return not self._claimed.isdisjoint(beyond_hit[(self.spacing.worth - 1) // self._page_size :])

    def open(self, application: OpenLease, path: Sequence[bytes], matched: int, hit: int) -> Holding:
        """Lend a live slot, and decide which snapshots the lease should make and which it should keep.

        Of the pages of `path`, the first `matched` are in the index and the first `hit` are taken.
        """
        branches = self._branch_points(application, path, matched, hit)
        wanted = dict.fromkeys([*self._landmarks(application), *branches])
        landmarks = {page: path[page - 1] for page in wanted if 0 < page <= len(path)}
        claims = {
            page * self._page_size: digest
            for page, digest in landmarks.items()
            if page > hit and digest not in self._claimed
        }
        # A tool loop hits far past its turn's anchor, and any chat far past its system prompt. Both are kept.
        kept = [*landmarks.values(), *(one for one in path[:hit] if one in self._snapshots.branches)]
        restored = path[hit - 1] if hit else None
        source = self._snapshots.slot_of(restored) if restored else -1  # before `_take` can evict it
        self._touch([*kept, restored] if restored else kept)
        self._claimed.update(claims.values())
        self._paths.update(path)
        return Holding(
            slot=self._take(),
            restored_from=source,
            prompt_length=application.prompt_length,
            path=path,
            claims=claims,
            kept=kept,
            hit=restored,
            branches=[path[page - 1] for page in branches],
        )

    def _branch_points(
        self, application: OpenLease, path: Sequence[bytes], matched: int, hit: int
    ) -> list[int]:
        """In pages: where the log leaves the cached and running ones, and where its system prompt ends."""
        size = self._page_size
        while matched < min(len(path), application.max_cached // size) and path[matched] in self._paths:
            matched += 1
        shared = (matched, min(application.hints.preamble // size, len(path)))
        return [page for page in shared if (page - hit) * size >= self.spacing.worth]

    def _landmarks(self, application: OpenLease) -> list[int]:
        """In pages: the anchor and the prompt's end. An anchor near that end serves for both."""
        end, anchor = application.prompt_length - 1, application.hints.anchor
        if not anchor:
            positions = [end]
        elif end - anchor < self.spacing.worth:
            positions = [min(anchor, end)]
        else:
            positions = [anchor, end - self.spacing.cue]
        return [position // self._page_size for position in positions]

    def plan_saves(self, holding: Holding, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """Lend slots for the snapshots that a row may be the first to pass, as far as there are any."""
        size, start = self._page_size, max(start, holding.horizon)
        end = holding.horizon = max(start, end)
        if end // size == start // size:
            return ()
        is_output = end > holding.prompt_length
        grain = max(1, (self.spacing.trail if is_output else self.spacing.prompt) // size) * size
        latest = end - end % grain
        positions = [position for position in holding.claims if start < position <= end]
        if latest > max(start, holding.prompt_length if is_output else 0) and latest not in positions:
            positions.append(latest)
        for position in positions:
            self._touch(holding.kept)
            if self._free or self._may_evict(holding, position):
                holding.saves[position] = self._take()
            elif position in holding.claims:
                self._claimed.remove(holding.claims.pop(position))
        return tuple((at, holding.saves[at]) for at in sorted(positions) if at in holding.saves)

    def _may_evict(self, holding: Holding, position: int) -> bool:
        victim = self._snapshots.next_victim()
        if position in holding.claims:
            return victim is not None
        if position <= holding.prompt_length:
            return self._snapshots.kind_of(victim) is Kind.SPARE  # so that one long prompt flushes nothing
        return victim is not None and victim not in holding.kept

    def commit(self, holding: Holding, position: int, digest: bytes) -> None:
        """The page that ends at `position` has been computed. So has the snapshot there, if any."""
        if (slot := holding.saves.pop(position, None)) is None:
            return
        self._lent -= 1
        snapshots, is_new = self._snapshots, digest not in self._snapshots
        if is_new:
            snapshots.add(digest, slot, Kind.SPARE)
        else:
            self._free.append(slot)
        if position in holding.claims:
            self._claimed.remove(holding.claims.pop(position))
            snapshots.touch(digest, Kind.LANDMARK)
            if digest in holding.branches:
                snapshots.branches.add(digest)
            if holding.hit and holding.hit not in holding.kept:
                snapshots.touch(holding.hit, Kind.SPARE)  # its conversation has moved on
        elif is_new and position > holding.prompt_length:
            if snapshots.kind_of(holding.trail) is Kind.TRAIL:
                self._evict([holding.trail])
            snapshots.touch(digest, Kind.TRAIL)
            holding.trail = digest
        elif is_new:
            holding.spares.append(digest)

    def release(self, holding: Holding, *, spoiled: bool) -> None:
        """The lease will make nothing more. Its slots come back once it has drained."""
        self._claimed.difference_update(holding.claims.values())
        count_out(self._paths, holding.path)
        self._touch(holding.kept)
        if spoiled:
            self._evict([*holding.kept, *holding.spares, holding.hit, holding.trail])

    def give_back(self, holding: Holding) -> None:
        self._free += [holding.slot, *holding.saves.values()]
        self._lent -= 1 + len(holding.saves)

    def check(self) -> None:
        if self.available + self._lent != self.total:
            raise InvariantError(
                f"{self.available} available and {self._lent} lent slots are not {self.total}"
            )

    def audit(self, holdings: Iterable[Holding]) -> None:
        lent = [slot for holding in holdings for slot in (holding.slot, *holding.saves.values())]
        if sorted([*self._free, *self._snapshots.slots(), *lent]) != list(range(self.total)):
            raise InvariantError("the slots in use are not those that the leases hold")
        if not lent and (self._claimed or self._paths):
            raise InvariantError("a snapshot is promised, but no lease is open")

    def _take(self) -> int:
        if not self._free:
            self._evict([self._snapshots.next_victim()])
        self._lent += 1
        return self._free.pop()

    def _touch(self, landmarks: Sequence[bytes]) -> None:
        """Put these last in line for eviction, and the first of them last of all."""
        for digest in reversed(landmarks):
            self._snapshots.touch(digest, Kind.LANDMARK)

    def _evict(self, digests: Iterable[bytes | None]) -> None:
        for digest in digests:
            if digest is not None and digest in self._snapshots:
                self._free.append(self._snapshots.remove(digest))
