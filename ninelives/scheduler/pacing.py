"""Shares out the device's time, so that a heavy holder cannot slow a light one to a crawl.

A stream gets one token a step, however long the step takes. Beside a call of 128 choices or a long prompt,
that can be a fiftieth of its speed. So among k holders, a light one is owed a k-th of the speed that it has
without the heavy ones, and when it falls behind, they sit out until it has caught up. Where a large step
costs little more than a small one, as on a GPU, that seldom happens. A heavy holder is owed half a k-th of
the device's time, so it sits out no longer than that takes, even if newcomers keep the light ones behind.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter

from ninelives.scheduler.sequence import Sequence
from ninelives.scheduler.tenants import Tenants

MARGIN = 0.75  # a light holder's tokens take at most this part of what an even share would allow
DECAY = 0.995  # of a light step's time, at each heavy one, so that it is measured again now and then
RISE = 1.001  # of the fastest light step, at each further one
MAX_SLOWING = 1.5  # a light step that is slower than the fastest by more has other causes too
MAX_LAG_S = 4.0
SHORT_STEP_S = 0.1  # a step of that length is efficient on any device
SHORT_FOR_S = 10.0
MIN_STEP_TOKENS = 32

Rows = Counter[Hashable]  # of one step, by holder

_call_number, _tenant_name = attrgetter("call_number"), attrgetter("call.tenant.name")


class TimeShares:
    """The time is shared out twice by that rule: among the tenants, and among the calls."""

    def __init__(self, tenants: Tenants) -> None:
        self._tenants, self._calls = tenants.tenants, tenants.calls
        self._tenant_pacer, self._call_pacer = Pacer(), Pacer()
        self._in_flight: deque[tuple[Rows, Rows, dict[Sequence, int]]] = deque()  # by call and by tenant

    @property
    def holds_a_tenant(self) -> bool:
        return bool(self._tenant_pacer.held)

    def launch(self, rows: list[Sequence], prefills: dict[Sequence, int]) -> None:
        """Take in a plan: the owner of each row, and the tokens of those rows that are a prompt's."""
        is_shared = len(self._tenants) > 1
        by_tenant = Rows(map(_tenant_name, rows) if is_shared else dict.fromkeys(self._tenants, len(rows)))
        self._in_flight.append((Rows(map(_call_number, rows)), by_tenant, prefills))

    def retire(self, elapsed_s: float) -> None:
        by_call, by_tenant, prefills = self._in_flight.popleft()
        if not by_call:
            return
        if len(self._tenants) > 1:  # one that is left out with a seat or none falls behind as a stream does
            by_tenant.update(
                name
                for name, tenant in self._tenants.items()
                if not (tenant.seats > 1 or name in by_tenant or name in self._tenant_pacer.held)
            )
        self._call_pacer.record(elapsed_s, *_tokens(by_call, prefills, _call_number), len(self._calls))
        self._tenant_pacer.record(elapsed_s, *_tokens(by_tenant, prefills, _tenant_name), len(self._tenants))

    def unheld(self, sequences: list[Sequence]) -> list[Sequence]:
        """A holder's only stream slows nobody, whatever its prompt did, so it never sits out."""
        tenants, calls = self._tenant_pacer.held, self._call_pacer.held
        if not (tenants or calls):
            return sequences
        return [
            one
            for one in sequences
            if (one.call.tenant.name not in tenants or (one.is_decoding and one.call.tenant.seats == 1))
            and (one.call.number not in calls or (one.is_decoding and one.call.seats == 1))
        ]

    def step_tokens(self, most: int) -> int:
        return self._tenant_pacer.step_tokens(most)

    def release(self) -> None:
        self._tenant_pacer.release()
        self._call_pacer.release()


def _tokens(
    rows: Rows, prefills: dict[Sequence, int], holder_of: Callable[[Sequence], Hashable]
) -> tuple[Counter[Hashable], int]:
    """Each holder's tokens in a step, and the fewest among those with a stream, or 0 if none has one."""
    if not prefills:
        return rows, min(rows.values())
    tokens, prompt_rows = rows.copy(), Counter(map(holder_of, prefills))
    for sequence, length in prefills.items():
        tokens[holder_of(sequence)] += length - 1
    streams = (holder for holder, count in rows.items() if count > prompt_rows.get(holder, 0))
    return tokens, min(map(tokens.__getitem__, streams), default=0)


class Pacer:
    def __init__(self) -> None:
        self.held: dict[Hashable, float] = {}  # until when each sits out, also if it leaves and comes back
        self._now_s = 0.0  # the sum of the steps' times
        self._step_s: dict[int, float] = {}  # of the last step with no heavy holder, by log2 of its size
        self._fastest_s: dict[int, float] = {}  # likewise, of the recent ones
        self._lag_s = 0.0
        self._short_step = 0, 0.0  # its tokens, and until when steps are kept to that

    def record(self, elapsed_s: float, tokens: Mapping[Hashable, int], least: int, holders: int) -> None:
        """Take in a step: each holder's tokens, the fewest of one with a stream, and how many there are."""
        self._now_s += elapsed_s
        self.held = {holder: until for holder, until in self.held.items() if until > self._now_s}
        if not least:
            return
        most, total = max(tokens.values()), sum(tokens.values())
        limit = max(2 * least, math.sqrt(least * most))
        size = (sum(one for one in tokens.values() if one <= limit) if most > limit else total).bit_length()
        if most > limit:
            pause_s = 2 * max(holders, 2) * elapsed_s / total  # for each token
            for holder, count in tokens.items():
                if count > limit:
                    self.held[holder] = self.held.get(holder, self._now_s) + pause_s * count
            if elapsed_s > SHORT_STEP_S / 2:
                fitting = int(total * SHORT_STEP_S / elapsed_s)
                self._short_step = max(fitting, MIN_STEP_TOKENS), self._now_s + SHORT_FOR_S
            self._step_s[size] = DECAY * self._step_s.get(size, 0.0)
        else:
            # A heavy holder's calls also slow the light steps, where the host works on the same cores.
            self._fastest_s[size] = min(elapsed_s, RISE * self._fastest_s.get(size, elapsed_s))
            self._step_s[size] = max(self._fastest_s[size], elapsed_s / MAX_SLOWING)
        allowed_s = MARGIN * max(holders, 2) * self._step_s[size]
        # Two steps are in flight, so a hold ends a step late. What that step repays is kept.
        self._lag_s = min(max(self._lag_s + elapsed_s - allowed_s, -2 * allowed_s), MAX_LAG_S)
        if self._lag_s <= 0:
            self.held.clear()

    def step_tokens(self, most: int) -> int:
        """Steps stay short for a while after a light holder was held up, since its next call may come."""
        tokens, until = self._short_step
        return min(tokens, most) if self._now_s < until else most

    def release(self) -> None:
        """No light holder is left to run."""
        self.held.clear()
        self._lag_s = 0.0
