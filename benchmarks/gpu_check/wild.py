"""A kernel with a real bug. Its error is sticky, and surfaces at some later call."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store(target, offset):
    tl.store(target + offset, 1.0)


def write_wildly() -> None:
    _store[(1,)](torch.zeros(1, device="cuda"), 1 << 44)
