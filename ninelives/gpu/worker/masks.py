"""Computes a step's grammar masks, while its forward pass runs.

The scheduler rations grammars that are known to be costly. One may also turn costly at once, in all the rows
that share it. When it has used up a step's time, its further rows get no mask, and are computed again later.
"""

from collections import defaultdict
from collections.abc import Callable

from ninelives.gpu.worker.constraint import Constraint
from ninelives.gpu.worker.results import Launched
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.draw import Mask

MAX_GRAMMAR_S = 0.25  # for all the rows of one grammar
MAX_STEP_S = 1.0  # for all grammars together; past it, no further row gets a mask
COSTLY_S = 0.01  # rows that take less are never a reason to skip

Agree = Callable[[int, list[int]], list[int]]
"""Takes a launch's number and one rank's proposal, and returns the proposal that all ranks follow."""


def compute_masks(
    step: Launched,
    batch: ForwardBatch,
    rows: list[int],
    tokens: list[int],
    nothing: Mask,
    agree: Agree | None,
) -> dict[int, Mask]:
    """Return the masks by pick. One that follows a draft which the grammar forbids allows `nothing`."""
    host, leases = batch.host, step.leases
    constraints = {
        row: future.result() for row in rows if (future := leases[row].constraint) and not leases[row].is_over
    }

    def masks_of(row: int, constraint: Constraint) -> list[Mask | None]:
        first = int(host.query_starts[row]) + 1
        return [*constraint.masks(tokens[first : first + int(host.drafts[row])])]

    found = {}
    spent_s = defaultdict[str, float](float)
    total_s = 0.0
    for row, constraint in constraints.items():
        if spent_s[constraint.spec] < MAX_GRAMMAR_S and total_s < MAX_STEP_S:
            found[row] = masks_of(row, constraint)
            if constraint.meter.spent_s > COSTLY_S:
                spent_s[constraint.spec] += constraint.meter.spent_s
                total_s += constraint.meter.spent_s
    skipped = [row for row in constraints if row not in found]
    if agree:
        skipped = agree(step.number, skipped)
    step.skipped.update(leases[row] for row in skipped)
    masks: dict[int, Mask] = {}
    for row, constraint in constraints.items():
        if leases[row] in step.skipped:
            found[row] = []
        elif row not in found:  # another rank had time for a row that this one left out
            found[row] = masks_of(row, constraint)
        own = found[row]
        if not own:
            step.unmasked.add(leases[row])
        padded = [*own, *[nothing] * (1 + int(host.drafts[row]) - len(own))]
        masks |= {pick: mask for pick, mask in enumerate(padded, host.first_picks[row]) if mask is not None}
        step.grammar_costs.append(constraint.meter.report(step.rows[row].lease))
    return masks
