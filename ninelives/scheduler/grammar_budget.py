"""The worker's budgets for grammars: time for each step's masks, and memory for their matchers.

A step waits for its masks. So a call whose masks are costly runs up a debt of time, and its rows sit out
until the steps of others have paid it off.
"""

from collections import Counter
from dataclasses import dataclass

from ninelives.messages.steps import Fault, GrammarCost
from ninelives.scheduler.holders import Call, Tenant
from ninelives.scheduler.sequence import Sequence
from ninelives.specs.grammars import MAX_GRAMMAR_BYTES, MAX_MASK_S

FREE_S = 0.001  # of a row's masks in a step, which an ordinary grammar seldom passes
BURST_S = 0.05  # what a call may spend beyond that before it has to wait
SHARE = 0.3  # the calls that wait may together add this much to the time of the others' steps


@dataclass(slots=True)
class _Account:
    credit_s: float = BURST_S
    row_s: float = 0.0  # what its costliest row took in its last step, beyond FREE_S


def excess_s(costs: tuple[GrammarCost, ...]) -> float:
    """The part of a step's time that is charged to its grammars."""
    return sum(cost.mask_s - FREE_S for cost in costs if cost.mask_s > FREE_S)


class GrammarBudget:
    def __init__(self) -> None:
        self._accounts: dict[Call, _Account] = {}  # of the calls that have spent any of their burst
        self._sizes: dict[Sequence, int] = {}
        self._total_bytes = 0

    def affordable(self, sequences: list[Sequence]) -> list[Sequence]:
        """Leave out the rows that their calls cannot pay for. Those that have waited longest go first."""
        if not self._accounts:
            return sequences
        credits = {call: account.credit_s for call, account in self._accounts.items()}
        left_out = set()
        for one in sorted((one for one in sequences if one.call in credits), key=lambda one: one.last_step):
            if credits[one.call] <= 0:
                left_out.add(one)
            credits[one.call] -= self._accounts[one.call].row_s
        return [one for one in sequences if one not in left_out]

    def forgive(self) -> None:
        """Nobody is left for a costly call to slow."""
        for account in self._accounts.values():
            account.credit_s = BURST_S

    def record(
        self, others_s: float, costs: list[tuple[Sequence, GrammarCost]]
    ) -> list[tuple[Sequence, Fault]]:
        """Take in a step, with its time beside `excess_s`. Return the requests that have passed a limit."""
        excess = [(one.call, cost.mask_s - FREE_S) for one, cost in costs if cost.mask_s > FREE_S]
        for call in self._accounts.keys() & {one.call for one, _ in costs}:
            self._accounts[call].row_s = 0.0
        for call, spent_s in excess:
            account = self._accounts.setdefault(call, _Account())
            account.credit_s, account.row_s = account.credit_s - spent_s, max(account.row_s, spent_s)
        self._repay(SHARE * others_s)
        for one, cost in costs:
            self._total_bytes += cost.size_bytes - self._sizes.get(one, 0)
            self._sizes[one] = cost.size_bytes
        failed: dict[Sequence, Fault] = {
            one: "grammar too slow" for one, cost in costs if cost.slowest_s > MAX_MASK_S
        }
        while self._total_bytes > MAX_GRAMMAR_BYTES:
            self.forget(largest := self._largest())
            failed[largest] = "grammar too large"
        return list(failed.items())

    def forget(self, sequence: Sequence) -> None:
        self._total_bytes -= self._sizes.pop(sequence, 0)

    def close(self, call: Call) -> None:
        self._accounts.pop(call, None)

    def _repay(self, seconds: float) -> None:
        calls = Counter(call.tenant for call in self._accounts)
        for call, account in list(self._accounts.items()):
            account.credit_s = min(account.credit_s + seconds / len(calls) / calls[call.tenant], BURST_S)
            if account.credit_s == BURST_S and not account.row_s:
                del self._accounts[call]

    def _largest(self) -> Sequence:
        held = Counter[Tenant | Call]()
        for one, size in self._sizes.items():
            held.update({one.call: size, one.call.tenant: size})
        return max(self._sizes, key=lambda one: (held[one.call.tenant], held[one.call], self._sizes[one]))
