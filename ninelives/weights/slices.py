"""Cuts a rank's slice out of a weight of any format, without reading the weight.

Where a cut would run through a block or a group, its scale is repeated over smaller ones. No value changes.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.specs.quantisation import INPUTS_PER_WORD
from ninelives.specs.sharding import Cut, grain_of
from ninelives.weights.quantised import Fp8, Int4, Weight
from ninelives.weights.stored import Stored

READ_AHEAD_BYTES = 8 << 20  # by one thread at a time

Outputs = int | Cut | list[Cut]
"""A tensor's first axis: all of it, one run of it, or one run of each of the blocks that it stacks."""


def runs_of(rows: Outputs) -> list[Cut]:
    """Give the runs their places in the whole tensor."""
    if not isinstance(rows, list):
        return [Cut.all(rows) if isinstance(rows, int) else rows]
    whole, offset, runs = sum(cut.whole for cut in rows), 0, []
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
        return weight.part(_places(outputs), _places(inputs))
    if inputs.unit % (grain := grain_of(weight.quant)):
        raise StartupError(
            f"A rank's {inputs.size} inputs of a quantised projection are not a multiple of {grain}; "
            "lower --tensor-parallel-size."
        )
    return _fp8(weight, outputs, inputs) if isinstance(weight, Fp8) else _int4(weight, outputs, inputs)


def read_ahead(weights: Sequence[Weight], readers: Executor) -> None:
    """Have many threads bring the weights into the page cache, while the backend takes them in order."""
    for weight in weights:
        stored = weight if isinstance(weight, Stored) else weight.codes
        step = max(1, READ_AHEAD_BYTES * stored.shape[0] // stored.size_bytes)
        for first in range(0, stored.shape[0], step):
            readers.submit(_touch, stored, slice(first, first + step))


def _touch(stored: Stored, rows: slice) -> None:
    """An error is left for the backend's own read to raise."""
    stored.read(rows)


def _fp8(weight: Fp8, outputs: Cut, inputs: Cut) -> Fp8:
    block_rows, blocks = _refined(outputs, weight.quant.block_rows)
    group, groups = _refined(inputs, weight.quant.group_for(inputs.whole))
    return Fp8(
        replace(weight.quant, block_rows=block_rows, group_size=group),
        weight.codes.part(_places(outputs), _places(inputs)),
        weight.block_scales.part(blocks, groups),
    )


def _int4(weight: Int4, outputs: Cut, inputs: Cut) -> Int4:
    quant, group = weight.quant, weight.quant.group_for(inputs.whole)
    order = weight.groups.part(_places(inputs)) if weight.groups else None
    groups: Sequence[int] = range(weight.group_scales.shape[0])  # shuffled inputs may name any of them
    if order is None or np.array_equal(order.view(), np.arange(inputs.start, inputs.stop) // group):
        group, groups = _refined(inputs, group)
        quant, order = replace(quant, group_size=group, act_order=False), None
    return Int4(
        weight.name,
        quant,
        weight.codes.part(_words(inputs), _places(outputs)),
        weight.group_scales.part(groups, _places(outputs)),
        weight.zeros.part(groups, _words(outputs)),
        order,
        outputs.start % INPUTS_PER_WORD,
    )


def _refined(cut: Cut, size: int) -> tuple[int, Sequence[int]]:
    """Return the size of the slice's blocks, and for each the stored block that it lies in."""
    finer = cut.block(size)
    if finer == size:
        return size, range(cut.start // size, -(-cut.stop // size))
    return finer, [place // size for place in range(cut.start, cut.stop, finer)]


def _places(cut: Cut) -> range:
    return range(cut.start, cut.stop)


def _words(cut: Cut) -> range:
    return range(cut.start // INPUTS_PER_WORD, -(-cut.stop // INPUTS_PER_WORD))
