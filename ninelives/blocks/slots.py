"""Slots of recurrent state: one live for each lease, and the rest as checkpoints of cached prefixes.

State cannot be cut back to an earlier token as KV can, so a prefix hits only where a checkpoint was taken.
A checkpoint stands at the end of a page, under that page's digest, and never changes. It is best effort: a
live state always takes its slot. Landmarks are the places where a later request is expected to diverge.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ninelives.errors import InvariantError
from ninelives.messages import Application

BRANCH_TOKENS = 32  # matched KV that runs this far past the deepest checkpoint marks a branch point
CUE_TOKENS = 16  # in a tool loop, the next call may rewrite this much of the cue that ends a prompt
PREFILL_TOKENS = 4096  # between the checkpoints of a long prompt
TRAIL_TOKENS = 48  # one checkpoint trails the output by less than this, for tool loops and preemption


@dataclass(slots=True)
class Holding:
    """A lease's share of the slots."""

    slot: int
    restored_from: int  # a slot, or -1
    prompt_length: int
    landmarks: list[int]  # positions, the most valuable first
    kept: list[bytes]  # the landmarks that it found or made
    trail: bytes | None = None
    made: list[bytes] = field(default_factory=list)  # the checkpoints of its prompt that are no landmarks
    saves: dict[int, int] = field(default_factory=dict)  # slots being written, by position


class Slots:
    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self._page_size = page_size
        self._free = list(range(total - 1, -1, -1))
        self._checkpoints: OrderedDict[bytes, int] = OrderedDict()  # the first is evicted first
        self._lent = 0

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._checkpoints)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._checkpoints)

    def deepest(self, digests: Sequence[bytes]) -> int:
        """How many of these matched pages a checkpoint vouches for."""
        return next((n for n in range(len(digests), 0, -1) if digests[n - 1] in self._checkpoints), 0)

    def open(self, application: Application, digests: Sequence[bytes], hit_pages: int) -> Holding:
        size, length = self._page_size, len(application.tokens)
        wanted = [min(application.anchor, length - 1), application.prompt_length - 1]
        if 0 < application.anchor < application.prompt_length - CUE_TOKENS:
            wanted.append(application.prompt_length - CUE_TOKENS)
        if (len(digests) - hit_pages) * size >= BRANCH_TOKENS:
            wanted.append(len(digests) * size)
        pages = dict.fromkeys(position // size for position in wanted)
        # A tool loop hits far past its turn's anchor, which the next turn will need. So that is kept too.
        kept = [digests[page - 1] for page in (*pages, hit_pages) if 0 < page <= hit_pages]
        source = self._checkpoints[digests[hit_pages - 1]] if hit_pages else -1
        self._touch(kept)
        landmarks = [page * size for page in pages if page > hit_pages]
        return Holding(self._take(), source, application.prompt_length, landmarks, kept)

    def plan_saves(self, holding: Holding, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """Lend slots for the checkpoints that a row passes, as far as there are any."""
        if end // self._page_size == start // self._page_size:
            return ()
        landmarks = [position for position in holding.landmarks if start < position <= end]
        grain = TRAIL_TOKENS if end > holding.prompt_length else PREFILL_TOKENS
        grain = max(1, grain // self._page_size) * self._page_size
        latest = end - end % grain
        is_due = latest > start and (latest > holding.prompt_length or end <= holding.prompt_length)
        saves = []
        for position in dict.fromkeys([*landmarks, latest] if is_due else landmarks):
            self._touch(holding.kept)
            only_own = not self._free and next(iter(self._checkpoints), None) in holding.kept
            if self.available and (position in landmarks or not only_own):
                holding.saves[position] = self._take()
                saves.append((position, holding.saves[position]))
        return tuple(sorted(saves))

    def commit(self, holding: Holding, position: int, digest: bytes) -> None:
        """The page that ends at `position` has been computed. So has the checkpoint there, if any."""
        if (slot := holding.saves.pop(position, None)) is None:
            return
        self._lent -= 1
        is_new = digest not in self._checkpoints
        if is_new:
            self._checkpoints[digest] = slot
        else:
            self._free.append(slot)
        if position in holding.landmarks:
            holding.kept.append(digest)
        elif is_new and position > holding.prompt_length:
            self._evict([holding.trail])
            holding.trail = digest
        elif is_new:
            holding.made.append(digest)
            self._checkpoints.move_to_end(digest, last=False)  # so that one long prompt flushes nothing

    def spoil(self, holding: Holding) -> None:
        self._evict([*holding.kept, *holding.made, holding.trail])

    def give_back(self, holding: Holding) -> None:
        self._touch([*holding.kept, holding.trail])
        self._free += [holding.slot, *holding.saves.values()]
        self._lent -= 1 + len(holding.saves)

    def check(self) -> None:
        if self.available + self._lent != self.total:
            raise InvariantError(
                f"{self.available} available and {self._lent} lent slots are not {self.total}"
            )

    def audit(self, holdings: Iterable[Holding]) -> None:
        lent = [slot for holding in holdings for slot in (holding.slot, *holding.saves.values())]
        if sorted([*self._free, *self._checkpoints.values(), *lent]) != list(range(self.total)):
            raise InvariantError("the slots in use are not those that the leases hold")

    def _take(self) -> int:
        self._lent += 1
        return self._free.pop() if self._free else self._checkpoints.popitem(last=False)[1]

    def _touch(self, digests: Sequence[bytes | None]) -> None:
        """Put these last in line for eviction, and the first of them last of all."""
        for digest in reversed(digests):
            if digest is not None and digest in self._checkpoints:
                self._checkpoints.move_to_end(digest)

    def _evict(self, digests: Iterable[bytes | None]) -> None:
        for digest in digests:
            if digest is not None and digest in self._checkpoints:
                self._free.append(self._checkpoints.pop(digest))
