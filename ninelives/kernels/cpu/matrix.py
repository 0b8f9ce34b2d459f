"""Products with weights in panels: projections, gated pairs and routed experts."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from ninelives.kernels.cpu import panels
from ninelives.kernels.cpu.encoding import (
    BLOCK_WORDS,
    COMBINE,
    GROUP,
    LOOKUP,
    MATMUL,
    NARROW,
    ROUTE,
    TAKE,
    WIDENED_INPUTS,
    padded,
    row_tasks,
)
from ninelives.kernels.cpu.panels import Panels
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.projections import Expert
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_BLOCK_BYTES = 384 << 10  # of input rows, which stay in the L2 cache while every panel passes
_FEWEST_BLOCK_TILES = 4  # below this, the weights' trips from memory would cost more than the cache saves
_FEWEST_TWIN_PANELS = 8  # for each thread; with fewer, tasks of two panels would be shared unevenly


class _Product:
    """Matrices of one shape, one for each expert if there are experts. A set of two is a gate and an up."""

    def __init__(self, stream: Stream, sets: Sequence[Sequence[Panels]], block_rows: int = 0) -> None:
        first, tile_rows = sets[0][0], stream.tiles.matmul_rows
        self._stream = stream
        self._members = len(sets[0])
        self._panels = first.count
        self.width, self.depth = first.width, first.depth
        matrices = [matrix for members in sets for matrix in members]
        self._is_paired = stream.uses_pairs and all(matrix.can_pair for matrix in matrices)
        for matrix in matrices:
            matrix.is_paired = self._is_paired
        self.address = panels.load(stream, sets)
        tile_bytes = tile_rows * first.depth * (2 if self._is_paired else 4)
        fitting = tile_rows * max(_FEWEST_BLOCK_TILES, _BLOCK_BYTES // tile_bytes)
        self.block_rows = block_rows or fitting
        stream.need_scratch(8 * stream.tiles.lanes * (WIDENED_INPUTS + self._members * self.block_rows))

    def push(self, x: Rows, y: Rows, column: int = 0, add: Rows | None = None) -> None:
        self.push_blocks(x, y, -(-x.count // self.block_rows), 0, column, add)

    def push_blocks(
        self, x: Rows, y: Rows, blocks: int, schedule: int, column: int = 0, add: Rows | None = None
    ) -> None:
        if self._is_paired:
            wide, x = x, self._stream.rows(x.count, x.width // 2)
            self._stream.push(
                NARROW,
                row_tasks(x.count),
                wide.address,
                wide.stride,
                x.count,
                wide.width,
                x.address,
                x.stride,
            )
        is_wide = self._panels >= _FEWEST_TWIN_PANELS * self._stream.threads
        run = 2 if x.count == self._members == 1 and is_wide and not schedule else 1
        runs = -(-self._panels // run)
        self._stream.push(
            MATMUL, blocks * runs, x.address, x.stride, x.count, blocks, schedule,
            self.address, self._members, runs, run, self.width,
            0 if add is None else add.address + 4 * column, y.address + 4 * column, y.stride,
        )  # fmt: skip


class Linear:
    """Neighbouring plain weights of one dtype make one product. Any other weight makes its own."""

    def __init__(self, stream: Stream, weights: Sequence[Weight], biases: Sequence[Stored]) -> None:
        self._stream = stream
        self._products: list[tuple[int, _Product]] = []
        self._width = 0
        formats = [panels.stack_key(part) or index for index, part in enumerate(weights)]
        for _, members in groupby(range(len(weights)), formats.__getitem__):
            run = list(members)
            stacked = Panels(stream, weights[run[0] : run[-1] + 1], biases[run[0] : run[-1] + 1])
            self._products.append((self._width, _Product(stream, [[stacked]])))
            self._width += stacked.width

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        y = self._stream.rows(x.count, self._width)
        for column, product in self._products:
            product.push(x, y, column, add)
        return y

    def lookup(self, tokens: Rows) -> Rows:
        stream, ((_, product),) = self._stream, self._products
        y = stream.rows(tokens.count, product.depth)
        stream.push(LOOKUP, y.count, tokens.address, product.address, y.address, y.stride)
        return y


class Swiglu:
    def __init__(self, stream: Stream, weights: Sequence[Weight], biases: Sequence[Stored]) -> None:
        self._stream = stream
        pair = [Panels(stream, [weight], biases[index : index + 1]) for index, weight in enumerate(weights)]
        self._product = _Product(stream, [pair])

    def __call__(self, x: Rows) -> Rows:
        y = self._stream.rows(x.count, self._product.width)
        self._product.push(x, y)
        return y


class Experts:
    """A step's (token, expert) pairs are sorted by expert, so that each expert's weights are read once."""

    def __init__(
        self, stream: Stream, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int
    ) -> None:
        self._stream = stream
        self._held = (first, first + len(experts))
        self._per_token = per_token
        self._renormalise = renormalise
        self._inner = _Product(stream, [[Panels(stream, [e.gate]), Panels(stream, [e.up])] for e in experts])
        self._down = _Product(stream, [[Panels(stream, [e.down])] for e in experts], self._inner.block_rows)

    def __call__(self, x: Rows, logits: Rows, add: Rows) -> Rows:
        stream, count, per_token, block_rows = (
            self._stream,
            logits.width,
            self._per_token,
            self._inner.block_rows,
        )
        stream.need_scratch(8 * padded(count))
        pairs = x.count * per_token
        blocks = min(self._held[1] - self._held[0], pairs) + pairs // block_rows  # at most
        chosen = stream.hold(np.empty(4 * pairs + BLOCK_WORDS * blocks, np.int64))
        weights, places, sources, schedule = (chosen + 8 * pairs * part for part in range(1, 5))
        stream.push(
            ROUTE, row_tasks(x.count), logits.address, logits.stride, x.count, count, per_token,
            self._renormalise, chosen, weights,
        )  # fmt: skip
        stream.push(
            GROUP, 1, chosen, pairs, per_token, count, block_rows, places, sources, schedule, blocks,
            *self._held,
        )  # fmt: skip
        # The inputs are spent once `inner` is computed, so the outputs take their place.
        grouped, inner = stream.rows(pairs, x.width), stream.rows(pairs, self._inner.width)
        stream.push(
            TAKE,
            row_tasks(pairs),
            x.address,
            x.stride,
            pairs,
            x.width,
            sources,
            grouped.address,
            grouped.stride,
        )
        self._inner.push_blocks(grouped, inner, blocks, schedule)
        self._down.push_blocks(inner, grouped, blocks, schedule)
        y = stream.rows(x.count, x.width)
        stream.push(
            COMBINE, row_tasks(x.count), grouped.address, y.stride, x.count, x.width, per_token, places,
            weights, add.address, y.address,
        )  # fmt: skip
        return y


class CpuProjections:
    _stream: Stream

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self._stream, weights, biases)

    def swiglu(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Swiglu:
        return Swiglu(self._stream, weights, biases)

    def experts(
        self, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int = 0
    ) -> Experts:
        return Experts(self._stream, experts, per_token, renormalise, first)
