"""What the kernels share.

Three rules hold in all of them, and the interpreter would hide a breach of the first two:
- Threads may hold copies of one value, so a barrier stands between a load and a store to the same place.
- Products of fp32 say `ieee`, or the chip would round their inputs to tf32.
- An index becomes 64-bit before it is multiplied by the size of a row, a page, a slot or an expert.

The interpreter cannot combine a scalar condition with a mask, so such a condition moves the mask's bound.
"""

import os
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ninelives.kernels.projections import GELU_CUBIC, GELU_LINEAR, OAI_ALPHA, OAI_LIMIT

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns unless it is told

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
LEAST_TILE = 16  # of any side of a `tl.dot`
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)
_OAI_ALPHA, _OAI_LIMIT = tl.constexpr(OAI_ALPHA), tl.constexpr(OAI_LIMIT)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Declare a kernel. No value of a `varying` integer makes Triton compile it again."""
    declare: Callable[[Callable[..., None]], Any] = triton.jit(do_not_specialize=varying)
    return declare


def inline(function: Callable[..., Any]) -> Any:
    """Declare a function that kernels call."""
    return triton.jit(function)


def next_power_of_2(size: int, least: int = 1) -> int:
    """Return the smallest power of two that holds `size`, since a tile has no other sides."""
    return max(1 << (size - 1).bit_length(), least)


@inline
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether the other programs that share a counter are all past this point. The last one resets it.

    That one sees what they have stored, if it loads with `.cg` and so past its own cache. Nobody waits.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    tl.debug_barrier()
    return is_last


@inline
def tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice. Near 0 the quotient would cancel, so the series stands in."""
    square, decayed = x * x, tl.exp(-2 * tl.abs(x))
    far = (1 - decayed) / (1 + decayed)
    return tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), tl.where(x < 0, -far, far))


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@inline
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        y = gate * sigmoid(gate * (gate * gate * _GELU_CUBIC + _GELU_LINEAR)) * up
    elif ACTIVATION == "swiglu_oai":
        # On a GPU, `tl.minimum` would turn a NaN into the limit, and so hide a fault.
        gate = tl.where(gate > _OAI_LIMIT, _OAI_LIMIT, gate)
        up = tl.where(up > _OAI_LIMIT, _OAI_LIMIT, tl.where(up < -_OAI_LIMIT, -_OAI_LIMIT, up))
        y = (up + 1) * gate * sigmoid(gate * _OAI_ALPHA)
    else:
        tl.static_assert(ACTIVATION == "silu")
        y = silu(gate) * up
    return y
