"""Stands in for the host, so that a worker can run made-up requests that touch no real one's page."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ninelives.gpu.worker.runner import Runner
from ninelives.messages.steps import Opening, Plan, Row, RowResult, Sampling
from ninelives.specs.rounding import cdiv

_epochs = itertools.count(-2, -1)  # the host uses none of these, so its first plan clears our leases


@dataclass(slots=True)
class _Request:
    opening: Opening | None  # until it has been sent, as are the pages
    pages: tuple[int, ...]
    computed: int


class DummyRun:
    """It hands out the pages in turn, and again from the first when they run out."""

    def __init__(self, runner: Runner, *, has_adapter: bool = False) -> None:
        """With `has_adapter` all its requests have one, which takes the first slot."""
        spec, adapters = runner.spec, runner.loaded.adapters
        self._pieces = (adapters.made_up(),) if adapters and has_adapter else ()
        # Pools that outlive a worker are in another's use. Otherwise, no real request has begun yet.
        count = spec.scratch_pages or min(spec.num_pages, spec.num_window_pages or spec.num_pages)
        self.pages = range(spec.pool_pages)[-count:]
        self.window_pages = range(spec.pool_window_pages)[-count:]
        self.slots = range(spec.pool_slots)[-spec.scratch_slots :]
        self.room = min(spec.max_length, len(self.pages) * spec.page_size)  # the positions of one lease
        self._runner = runner
        self._epoch = next(_epochs)
        self._pages = itertools.cycle(self.pages)
        self._requests: list[_Request] = []

    def open(self, tokens: Sequence[int], sampling: Sampling, reach: int) -> int:
        """Return a lease with pages for `reach` positions."""
        spec, lease = self._runner.spec, len(self._requests)
        opening = Opening(
            lease=lease,
            tokens=tuple(tokens),
            prompt_length=len(tokens),
            sampling=sampling,
            score_from=1,
            slot=self.slots[lease] if self.slots else -1,
            adapter=self._pieces[0].digest if self._pieces else "",
        )
        self._requests.append(
            _Request(opening, tuple(itertools.islice(self._pages, cdiv(reach, spec.page_size))), 0)
        )
        return lease

    def step(self, counts: Mapping[int, int], drafts: Mapping[int, int] | None = None) -> list[RowResult]:
        """Compute so many tokens of each lease, and verify exactly so many drafts."""
        requests, drafts = [self._requests[lease] for lease in counts], drafts or {}
        rows = [
            Row(
                lease,
                one.computed,
                one.computed + count,
                one.pages,
                drafts=drafts.get(lease, 0),
                window_pages=self._beside(one.pages),
            )
            for (lease, count), one in zip(counts.items(), requests, strict=True)
        ]
        plan = Plan(
            self._epoch,
            0,
            [],
            [one.opening for one in requests if one.opening],
            rows,
            adapter_pieces=self._pieces,
        )
        before, self._runner.takes_every_draft = self._runner.takes_every_draft, True
        try:
            results = self._runner.execute(plan).rows
        finally:
            self._runner.takes_every_draft = before
        for request, row, result in zip(requests, rows, results, strict=True):
            request.opening = None
            request.pages = ()
            request.computed = row.end + len(result.tokens[1:])
        return results

    def _beside(self, pages: Sequence[int]) -> tuple[int, ...]:
        """A window page for each, if there is a pool of them."""
        return tuple(self.window_pages[page - self.pages.start] for page in pages if self.window_pages)
