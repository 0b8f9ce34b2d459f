"""Who gives way when the host's memory budget runs out."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives import EngineBusy, NinelivesError
from ninelives.actors.memory import MIB, Account, MemoryBudget
from ninelives.errors import OverBudget


def hold(budget, tenant, size_bytes, **kind):
    """A charge whose owner lets go as soon as it is told to."""
    charge = Account(budget, tenant, **kind).charge(size_bytes, lambda: charge.release())
    return charge


def sizes(*charges):
    return [charge.size_bytes for charge in charges]


def test_the_largest_tenant_gives_way_though_a_bystander_has_the_largest_call():
    budget = MemoryBudget(100)
    bystander, many = hold(budget, "ann", 30), [hold(budget, "bob", size) for size in (20, 25, 20)]
    with pytest.raises(EngineBusy, match="memory budget"):
        hold(budget, "bob", 25)
    bystander.grow(10)
    assert sizes(bystander, *many) == [40, 20, 0, 20]
    assert (budget.by_tenant(), budget.refusals) == ({"ann": 40, "bob": 40}, 2)


def test_within_a_tenant_idle_accounts_go_first_by_last_use_and_then_the_largest_call():
    budget = MemoryBudget(100)
    used, unused = hold(budget, "", 10, is_idle=True), hold(budget, "", 10, is_idle=True)
    large, small = hold(budget, "", 50), hold(budget, "", 30)
    used.account.touch()
    small.grow(5)
    assert sizes(used, unused, large) == [10, 0, 50]
    with pytest.raises(EngineBusy):
        hold(budget, "", 40, is_idle=True)  # nothing that runs gives way to what is only kept
    hold(budget, "", 20)
    assert sizes(used, large, small) == [0, 0, 35]


def test_a_call_that_could_never_fit_is_told_so_and_evicts_nobody():
    budget = MemoryBudget(100 * MIB)
    other = hold(budget, "bob", 70 * MIB)
    with pytest.raises(OverBudget, match=r"needs 76 MiB.* may have 75 MiB.*--host-memory-budget"):
        hold(budget, "ann", 76 * MIB)
    assert sizes(other) == [70 * MIB]


async def test_a_large_charge_waits_for_the_evicted_to_let_go_and_an_eviction_interrupts_a_wait():
    budget, order = MemoryBudget(100 * MIB), []

    async def wait_in_vain():
        account = Account(budget, "bob")
        with pytest.raises(EngineBusy), account.charge(70 * MIB):
            async with account.interruptible():
                await asyncio.Event().wait()
        order.append("let go")

    waiting = asyncio.create_task(wait_in_vain())
    await asyncio.sleep(0)
    await Account(budget, "ann").charge().reserve(40 * MIB)
    assert (order, budget.used_bytes) == (["let go"], 40 * MIB)
    await waiting


async def test_work_in_threads_waits_its_turn_and_leaves_room_for_a_bystander():
    budget = MemoryBudget(100 * MIB)
    first = await Account(budget, "bob").pin(70 * MIB)
    second = asyncio.create_task(Account(budget, "bob").pin(20 * MIB))
    await asyncio.sleep(0)
    assert not second.done() and sizes(hold(budget, "ann", 25 * MIB)) == [25 * MIB]
    first.release()
    assert sizes(await second) == [20 * MIB]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 80), st.booleans(), st.integers(0, 9))))
def test_the_totals_are_those_of_the_charges_and_stay_within_the_limit(steps):
    budget, charges = MemoryBudget(100), []
    for tenant, size, is_idle, index in steps:
        try:
            if index < len(charges):
                charges[index].resize(size)
            else:
                charges.append(hold(budget, tenant, size, is_idle=is_idle))
        except NinelivesError:
            pass
        held = sum((Counter({one.account.tenant: one.size_bytes}) for one in charges), Counter())
        assert budget.by_tenant() == held
        assert budget.used_bytes == held.total() <= 100
    for charge in charges:
        charge.release()
    assert (budget.used_bytes, budget.by_tenant()) == (0, {})
