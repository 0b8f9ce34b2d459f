"""Cuts a rank's slice out of a plain or a quantised weight, without reading the weight.

Where a cut would run through a block or a group, its scale is repeated over smaller ones. No value changes.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives import machine
from ninelives.errors import StartupError
from ninelives.specs.quantisation import CODE_BITS, PACK_FACTORS
from ninelives.specs.rounding import cdiv
from ninelives.specs.sharding import Cut
from ninelives.weights.quantised import INT4_PER_WORD, Quantised, Weight
from ninelives.weights.stored import Stored

READ_AHEAD_BYTES = 8 << 20  # by one thread at a time
_SLAB_VALUES = 1 << 17  # are rounded at a time, so that they stay in the cache

Outputs = int | Cut | list[Cut]
"""A tensor's first axis: all of it, one run of it, or one run of each of the blocks that it stacks."""


def runs_of(rows: Outputs) -> list[Cut]:
    """Give the runs their places in the whole tensor."""
    if not isinstance(rows, list):
        return [Cut.all(rows) if isinstance(rows, int) else rows]
    whole = sum(cut.whole for cut in rows)
    offset = 0
    runs = []
    if all(cut.is_whole for cut in rows):
        return [Cut.all(whole)]
    for cut in rows:
        runs.append(Cut(offset + cut.start, offset + cut.stop, whole, int(np.gcd(cut.unit, offset))))
        offset += cut.whole
    return runs


def slice_of(weight: Weight, outputs: Cut, inputs: Cut) -> Weight:
    if outputs.is_whole and inputs.is_whole:
        return weight
    if isinstance(weight, Stored):
        return slice_of_plain(weight, outputs, inputs)
    if inputs.unit % (factor := PACK_FACTORS[weight.code_type]):
        raise StartupError(
            f"A rank's {inputs.size} inputs of a quantised projection are not a multiple of {factor}; "
            "lower --tensor-parallel-size."
        )
    return _quantised_slice(weight, outputs, inputs)


def slice_of_plain(matrix: Stored, rows: Cut, columns: Cut) -> Stored:
    return matrix.part(_places(rows), _places(columns))


def deinterleave(weight: Weight) -> tuple[Weight, Weight]:
    """Return the even outputs and the odd ones, of a weight with scales for each output and no zeros."""
    even, odd = (_outputs_at(weight, range(first, weight.shape[0], 2)) for first in (0, 1))
    return even, odd


def read_ahead(weights: Sequence[Weight], readers: Executor) -> None:
    """Have many threads bring the weights into the page cache, while the backend takes them in order."""
    for weight in weights:
        stored = (weight if isinstance(weight, Stored) else weight.codes).origin()
        step = max(1, READ_AHEAD_BYTES * stored.shape[0] // stored.size_bytes)
        for first in range(0, stored.shape[0], step):
            readers.submit(_touch, stored, slice(first, first + step))


def by_slabs(matrix: Stored, compute: Callable[[NDArray[np.float32], slice], NDArray[Any]]) -> NDArray[Any]:
    """Give each run of rows, in fp32, to one of many threads."""
    values, step = matrix.view(), max(1, _SLAB_VALUES // matrix.shape[1])
    slabs = [slice(first, first + step) for first in range(0, len(values), step)]
    with ThreadPoolExecutor(machine.thread_count(), "rounding") as pool:
        return np.concatenate(list(pool.map(lambda at: compute(matrix.widen(values[at]), at), slabs)))


def _touch(stored: Stored, rows: slice) -> None:
    """An error is left for the backend's own read to raise."""
    stored.read(rows)


def _outputs_at(weight: Weight, outputs: range) -> Weight:
    if isinstance(weight, Stored):
        return weight.part(outputs)
    return replace(
        weight,
        codes=_codes_at(weight, outputs, range(weight.shape[1])),
        scales=weight.scales.part(range(weight.num_groups), outputs),
    )


def _codes_at(weight: Quantised, outputs: range, inputs: range) -> Stored:
    if CODE_BITS[weight.code_type] == 8:
        return weight.codes.part(outputs, inputs)
    return weight.codes.part(range(inputs.start // INT4_PER_WORD, cdiv(inputs.stop, INT4_PER_WORD)), outputs)


def _quantised_slice(weight: Quantised, outputs: Cut, inputs: Cut) -> Quantised:
    block_rows, blocks = _refined(outputs, weight.block_rows)
    group_size, groups = _refined(inputs, weight.group_size)
    g_idx = weight.g_idx.part(_places(inputs)) if weight.g_idx else None
    if g_idx and np.array_equal(g_idx.view(), np.arange(inputs.start, inputs.stop) // weight.group_size):
        g_idx = None
    if g_idx:  # shuffled inputs may name any group
        group_size, groups = weight.group_size, range(weight.num_groups)
    return replace(
        weight,
        codes=_codes_at(weight, _places(outputs), _places(inputs)),
        scales=weight.scales.part(groups, blocks),
        group_size=min(group_size, inputs.size),
        block_rows=block_rows,
        zeros=weight.zeros.part(groups, blocks) if weight.zeros else None,
        g_idx=g_idx,
    )


def _refined(cut: Cut, size: int) -> tuple[int, Sequence[int]]:
    """Return the size of the slice's blocks, and for each the stored block that it lies in."""
    finer = cut.block(size)
    if finer == size:
        return size, range(cut.start // size, cdiv(cut.stop, size))
    return finer, [place // size for place in range(cut.start, cut.stop, finer)]


def _places(cut: Cut) -> range:
    return range(cut.start, cut.stop)
