"""A weight matrix in panels, and the products with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ninelives.gpu.kernels.cpu.encoding import KINDS, LOOKUP, MATMUL, PACK
from ninelives.gpu.kernels.cpu.stream import Rows, Stream
from ninelives.gpu.kernels.draw import Ids
from ninelives.gpu.weights.stored import Stored
from ninelives.specs.model import DTYPE_BYTES

_BLOCK_BYTES = 384 << 10  # of input rows, which stay in the L2 cache while every panel passes
_FEWEST_BLOCK_TILES = 4  # below this, the weights' trips from memory would cost more than the cache saves


class Matrix:
    """A panel is two vectors of outputs, stored input by input. A gated one holds a gate and an up vector."""

    def __init__(
        self, stream: Stream, weights: Sequence[Stored], biases: Sequence[Stored], *, gated: bool
    ) -> None:
        self._stream = stream
        self._gated = gated
        self._depth = weights[0].shape[1]
        self._width = weights[0].shape[0] if gated else sum(part.shape[0] for part in weights)
        is_mixed = any(part.dtype != weights[0].dtype for part in weights)
        dtype = "float32" if is_mixed else weights[0].dtype
        self._kind = KINDS[dtype]
        parts = [part.widened() if is_mixed else part.view() for part in weights]
        sources = self._arrange(
            [stream.hold(part) + part.strides[0] * np.arange(len(part)) for part in parts]
        )
        self._panels = len(sources)
        self._address = stream.keep(sources.size * self._depth * DTYPE_BYTES[dtype]).ctypes.data
        self._bias_address = 0
        if biases:
            bias = stream.keep(4 * sources.size).view(np.float32)
            bias[:] = self._arrange([part.widened() for part in biases]).ravel()
            self._bias_address = bias.ctypes.data
        tile_rows = stream.tiles.matmul_rows
        self._block_rows = tile_rows * max(_FEWEST_BLOCK_TILES, _BLOCK_BYTES // (4 * self._depth * tile_rows))
        stream.need_scratch(4 * self._block_rows * sources.shape[1])
        stream.push(PACK, self._panels, stream.hold(sources), self._address, self._kind, self._depth)
        stream.finish()

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        y = self._stream.rows(x.count, self._width)
        blocks = -(-x.count // self._block_rows)
        self._stream.push(
            MATMUL, blocks * self._panels, x.address, x.stride, x.count, blocks,
            self._address, self._kind, self._depth, self._panels, self._bias_address, self._gated,
            0 if add is None else add.address, y.address, y.stride,
        )  # fmt: skip
        return y

    def lookup(self, tokens: Ids) -> Rows:
        stream = self._stream
        y = stream.rows(len(tokens), self._depth)
        stream.push(
            LOOKUP, y.count, stream.hold(tokens), self._address, self._kind, self._depth, y.address, y.stride
        )
        return y

    def _arrange(self, parts: Sequence[NDArray[np.generic]]) -> NDArray[np.generic]:
        """Lay out one value an output as [panel, column], with zeros in the spare columns."""
        lanes = self._stream.tiles.lanes
        if self._gated:
            return np.hstack([_in_rows_of(lanes, part) for part in parts])
        return _in_rows_of(2 * lanes, np.concatenate(parts))


def _in_rows_of(width: int, values: NDArray[np.generic]) -> NDArray[np.generic]:
    return np.concatenate([values, np.zeros(-len(values) % width, values.dtype)]).reshape(-1, width)
