"""The host's one memory budget. Whatever a client can make the host hold is charged to it first.

A `Charge` stands for one thing in memory. An `Account` has the charges of one call, connection or stored
response, and belongs to a tenant. When a charge does not fit, a cache gives way, and after it the tenant that
holds the most: first its idle accounts, least recently used first, and then its largest. If that is the
account which asked, it is refused. Any other is evicted, and its owners are told to let go.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

from ninelives.errors import NinelivesError, NoRoom, OverBudget

MIB = 1 << 20
ID_BYTES = 56  # what to charge for a token id: an integer, and its place in a few lists
MAX_SHARE = 0.75  # of the budget, for one account, and for all the charges that cannot be evicted
MUCH_MOVED = 1 / 16  # of the budget; `on_much_moved` is called each time so much is charged or freed
EVICTION_WAIT_S = 5.0

_FULL = "The host's memory budget is used up, and this call holds the most of it; try again shortly."


@dataclass(slots=True)
class _Tenant:
    size_bytes: int = 0  # less what is being evicted
    active: dict["Account", None] = field(default_factory=dict)
    idle: OrderedDict["Account", None] = field(default_factory=OrderedDict)


class MemoryBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.refusals = 0  # evictions of idle accounts do not count
        self.shortages = 0  # the refusals of calls that would have fitted alone
        self.on_much_moved: Callable[[], None] = lambda: None
        self.drop_cached: Callable[[], bool] = bool  # frees one entry of a cache, unless that is empty
        self._moved_bytes = 0  # charged or freed since `on_much_moved` was last called
        self._leaving_bytes = 0  # of evicted accounts, whose owners are about to let go
        self._pinned_bytes = 0
        self._tenants: dict[str, _Tenant] = {}
        self._freed = asyncio.Event()

    def by_tenant(self) -> dict[str, int]:
        return {name: tenant.size_bytes for name, tenant in self._tenants.items()}

    def _make_room(self, account: "Account", size_bytes: int) -> None:
        if (needed := account.size_bytes + size_bytes) > (most := self.limit_bytes * MAX_SHARE):
            self.refusals += 1
            raise OverBudget(
                f"This call needs {needed / MIB:.0f} MiB of the host's memory, and one call may have "
                f"{most / MIB:.0f} MiB; send or ask for less, or raise --host-memory-budget."
            )
        while self.used_bytes - self._leaving_bytes + size_bytes > self.limit_bytes:
            if self.drop_cached():
                continue
            victim = self._largest_holder(account, size_bytes)
            self.refusals += not victim.is_idle
            self.shortages += not victim.is_idle
            if victim is account:
                raise NoRoom(_FULL)
            victim.evict(NoRoom(_FULL))

    def _largest_holder(self, asking: "Account", size_bytes: int) -> "Account":
        sizes = self.by_tenant()
        sizes[asking.tenant] = sizes.get(asking.tenant, 0) + size_bytes
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            tenant = self._tenants.get(name) or _Tenant()
            if oldest := next((one for one in tenant.idle if one is not asking), None):
                return oldest
            largest = max(tenant.active, key=lambda one: one.evictable_bytes, default=None)
            if name == asking.tenant:
                is_larger = largest and largest.evictable_bytes > asking.size_bytes + size_bytes
                return (
                    largest if largest and is_larger and not (asking.is_idle or asking.gives_way) else asking
                )
            if largest and largest.evictable_bytes:
                return largest
        return asking

    def _add(self, account: "Account", size_bytes: int, *, is_pinned: bool) -> None:
        """A negative size gives memory back."""
        self.used_bytes += size_bytes
        account.size_bytes += size_bytes
        if is_pinned:
            self._pinned_bytes += size_bytes
        else:
            account.evictable_bytes += size_bytes
        if account.error and not is_pinned:
            self._leaving_bytes += size_bytes
        else:
            self._update_tenant(account, size_bytes)
        if size_bytes < 0:
            self._freed.set()
        self._moved_bytes += abs(size_bytes)
        if self._moved_bytes > MUCH_MOVED * self.limit_bytes:
            self._moved_bytes = 0
            self.on_much_moved()

    def _update_tenant(self, account: "Account", size_bytes: int) -> None:
        tenant = self._tenants.get(account.tenant) or self._tenants.setdefault(account.tenant, _Tenant())
        tenant.size_bytes += size_bytes
        accounts = tenant.idle if account.is_idle else tenant.active
        if account.size_bytes and not account.error:
            accounts[account] = None
        else:
            accounts.pop(account, None)
        if not tenant.size_bytes:
            del self._tenants[account.tenant]

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._freed.clear()
            await self._freed.wait()


class Account:
    """The charges of one call, connection or stored response. Nobody waits for what an idle one holds."""

    def __init__(
        self, budget: MemoryBudget, tenant: str, *, is_idle: bool = False, may_wait: bool = False
    ) -> None:
        self.budget = budget
        self.tenant = tenant
        self.is_idle = is_idle
        self.may_wait = may_wait  # its calls wait for room, where others are refused
        self.gives_way = may_wait  # to its own tenant's calls, until it has a request in the engine
        self.size_bytes = self.evictable_bytes = 0
        self.error: NinelivesError | None = None  # set once it has been evicted
        self._charges: dict[Charge, None] = {}

    def charge(self, size_bytes: int = 0, on_evict: Callable[[], None] | None = None) -> "Charge":
        """Raises as `Charge.grow` does. `on_evict` must lead to the charge's release, and must not raise."""
        charge = Charge(self, on_evict)
        charge.grow(size_bytes)
        self._charges[charge] = None
        return charge

    async def pin(self, size_bytes: int) -> "Charge":
        """A charge for work in a thread, which cannot be told to let go. A large one waits for others.

        Smaller ones may overtake it for ever, so the caller sets a deadline.
        """
        budget = self.budget
        most = budget.limit_bytes * MAX_SHARE
        if MIB < size_bytes <= most:
            await budget._wait_until(lambda: budget._pinned_bytes + size_bytes <= most)
        charge = Charge(self, None, is_pinned=True)
        try:
            await charge.reserve(size_bytes)
        except BaseException:
            charge.release()
            raise
        return charge

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """An eviction cancels the block, which then raises the account's error."""
        try:
            async with asyncio.timeout(None) as deadline:
                with self.charge(0, lambda: deadline.reschedule(0)):
                    yield
        except TimeoutError:
            self.check()
            raise

    def check(self) -> None:
        if self.error:
            raise type(self.error)(*self.error.args) from None  # its own traceback would keep the frames

    def touch(self) -> None:
        """An idle account has been used, so it is evicted last."""
        if self.size_bytes and not self.error:
            self.budget._tenants[self.tenant].idle.move_to_end(self)

    def evict(self, error: NinelivesError) -> None:
        if self.error:
            return
        self.error = type(error)(*error.args)
        self.budget._leaving_bytes += self.evictable_bytes
        self.budget._update_tenant(self, -self.evictable_bytes)
        for charge in list(self._charges):
            if charge.on_evict:
                charge.on_evict()


class Charge:
    """Release it when the memory is free, or use it in a `with` block."""

    __slots__ = ("_is_pinned", "account", "on_evict", "size_bytes")

    def __init__(
        self, account: Account, on_evict: Callable[[], None] | None, *, is_pinned: bool = False
    ) -> None:
        self.account = account
        self.on_evict = on_evict
        self.size_bytes = 0
        self._is_pinned = is_pinned

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def grow(self, size_bytes: int) -> None:
        """Raises NoRoom for the largest holder, and OverBudget for more than one account may hold."""
        if size_bytes > 0:
            self.account.check()
            self.account.budget._make_room(self.account, size_bytes)
        if size_bytes:
            self.account.budget._add(self.account, size_bytes, is_pinned=self._is_pinned)
            self.size_bytes += size_bytes

    def resize(self, size_bytes: int) -> None:
        self.grow(size_bytes - self.size_bytes)

    async def reserve(self, size_bytes: int) -> None:
        """Grow. Before a large allocation, also wait for those who were evicted for it to let go."""
        self.grow(size_bytes)
        budget = self.account.budget
        if size_bytes > MIB and budget.used_bytes > budget.limit_bytes:
            with suppress(TimeoutError):
                async with asyncio.timeout(EVICTION_WAIT_S):
                    await budget._wait_until(lambda: budget.used_bytes <= budget.limit_bytes)
            self.account.check()

    def start_over(self) -> bool:
        """Give all back. Returns whether it may grow again: an evicted account must hold nothing else."""
        self.resize(0)
        if not self.account.evictable_bytes:
            self.account.error = None
        return self.account.error is None

    def release(self) -> None:
        self.resize(0)
        self.on_evict = None
        self.account._charges.pop(self, None)
