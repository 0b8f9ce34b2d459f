"""Small, ragged cases that compare a backend on torch tensors with the reference. They need no file."""

from ninelives.gpu.kernels.parity import picks, pools, rows
from ninelives.gpu.kernels.parity.trial import Case, Mismatch, Trial

CASES: dict[str, Case] = rows.CASES | pools.CASES | picks.CASES

__all__ = ["CASES", "Case", "Mismatch", "Trial"]
