"""Small, ragged cases that compare a backend with the reference. They need no file."""

from tests.support.parity import encoders, fusions, lora, picks, pools, projections, rows, steps
from tests.support.parity.trial import Case, Trial

CASES: dict[str, Case] = (
    rows.CASES | steps.CASES | projections.CASES | pools.CASES | picks.CASES | fusions.CASES | encoders.CASES
) | lora.CASES

__all__ = ["CASES", "Case", "Trial"]
