"""Small, ragged cases that compare a backend on torch tensors with the reference. They need no file."""

from tests.support.parity import picks, pools, projections, rows
from tests.support.parity.trial import Case, Trial

CASES: dict[str, Case] = rows.CASES | projections.CASES | pools.CASES | picks.CASES

__all__ = ["CASES", "Case", "Trial"]
