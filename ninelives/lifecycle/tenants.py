"""Limits on a tenant's new calls: its share of the open requests, and how many crashes it may cause."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import ceil

from ninelives.errors import NoRoom, TenantThrottled
from ninelives.lifecycle.calls import Call

MAX_STRIKES = 3
SHARED_SUSPICION = 0.25  # of a strike, for leaving unproven a crash that other tenants were in
THROTTLE_S = 600.0  # a tenant's strikes are forgotten so long after its latest


class Places:
    """So many requests may be open. When they are, the tenant that has the most gives way."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.on_change: Callable[[], None] = lambda: None  # wakes whoever waits for a place
        self._by_tenant = Counter[str]()
        self._calls: dict[str, dict[Call, None]] = {}  # by tenant, oldest first

    def take(self, tenant: str, count: int) -> None:
        """A negative count gives places back."""
        self.taken += count
        self._by_tenant[tenant] += count
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
        self.on_change()

    def held_by(self, tenant: str) -> int:
        return self._by_tenant[tenant]

    def add_call(self, call: Call) -> None:
        self._calls.setdefault(call.tenant, {})[call] = None

    def remove_call(self, call: Call) -> None:
        del self._calls[call.tenant][call]
        if not self._calls[call.tenant]:
            del self._calls[call.tenant]

    def calls_of(self, tenant: str) -> list[Call]:
        return list(self._calls.get(tenant, ()))

    def full(self) -> NoRoom:
        return NoRoom(f"The engine is at its limit of {self.limit} open requests; try again shortly.")

    def victims(self, tenant: str, wanted: int) -> list[Call]:
        """The calls that must end to make room. Raises EngineBusy if the new one is the largest holder."""
        if (missing := self.taken + wanted - self.limit) <= 0:
            return []
        held, victims = self._by_tenant + Counter({tenant: wanted}), []
        candidates: dict[str, Iterator[Call]] = {}
        while missing > 0:
            largest = max(held, key=lambda name: (held[name], name == tenant))
            if largest not in candidates:
                candidates[largest] = self._candidates(largest, wanted if largest == tenant else None)
            call = next(candidates[largest], None)
            if call is None and largest == tenant:
                raise self.full()
            if call is None:
                break  # that tenant's other calls are still being prepared, and will be refused then
            victims.append(call)
            held[largest] -= len(call.live)
            missing -= len(call.live)
        return victims

    def _candidates(self, tenant: str, own_size: int | None) -> Iterator[Call]:
        """The newest first. A tenant's own new call displaces only larger ones that have not begun."""
        calls = self._calls.get(tenant, {})
        yield from (
            call for call in reversed(calls) if not call.has_begun and len(call.live) > (own_size or 0)
        )
        if own_size is None:
            yield from (call for call in reversed(calls) if call.has_begun)


class CrashLimiter:
    """Each poison request costs every tenant a few restarts, so each is a strike against its sender.

    The tenant without a name is everyone, and to refuse it would be the outage that the limit prevents.
    """

    def __init__(self) -> None:
        self._strikes: dict[str, tuple[float, float]] = {}  # how many, and when they are forgotten

    def record(self, tenant: str, now: float, share: float) -> None:
        self._strikes = {name: one for name, one in self._strikes.items() if one[1] > now}
        if tenant:
            self._strikes[tenant] = self._strikes.get(tenant, (0, now))[0] + share, now + THROTTLE_S

    def revoke(self, tenant: str) -> None:
        if tenant in self._strikes:
            count, until = self._strikes[tenant]
            self._strikes[tenant] = max(count - 1, 0), until

    def refusal(self, tenant: str, now: float) -> TenantThrottled | None:
        count, until = self._strikes.get(tenant, (0, now))
        if count < MAX_STRIKES or until <= now:
            return None
        wait_s = ceil(until - now)
        return TenantThrottled(
            f"Requests of this tenant keep crashing the engine; try again in {wait_s} s.", wait_s
        )
