"""A tensor that still lies in its file."""

import errno
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import InvariantError, UnreadableWeights
from ninelives.specs.tensors import STORED_BYTES, StoredDtype

# numpy has no bfloat16 or FP8, so such values travel as their bits.
CARRIERS: dict[StoredDtype, type[np.generic]] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
    "float8_e4m3fn": np.uint8,
    "int8": np.int8,
    "uint8": np.uint8,
    "int32": np.int32,
    "int64": np.int64,
}
FLOAT_DTYPES: tuple[StoredDtype, ...] = ("bfloat16", "float16", "float32")


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: StoredDtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * STORED_BYTES[self.dtype]

    def matrices(self, out_features: int) -> list[Self]:
        """Cut the rows, over all leading axes, into matrices of `out_features` rows each."""
        shape = (out_features, self.shape[-1])
        step = math.prod(shape) * STORED_BYTES[self.dtype]
        return [replace(self, offset=self.offset + at, shape=shape) for at in range(0, self.size_bytes, step)]

    def seen_as(self, shape: tuple[int, ...], dtype: StoredDtype) -> Self:
        """The same bytes in another shape or dtype. Like `matrices`, it is for a tensor as it was taken."""
        return replace(self, shape=shape, dtype=dtype)

    def every_other(self, axis: int, first: int) -> "Stored":
        """Return a matrix's even or odd rows or columns. Nothing is read."""

        def compute(*window: range) -> NDArray[Any]:
            places = list(window)
            places[axis] = range(2 * window[axis].start, 2 * window[axis].stop)
            values = self.part(*places).view()
            return values[:, first::2] if axis else values[first::2]

        rows, columns = self.shape
        return self.computed((rows, columns // 2) if axis else (rows // 2, columns), self.dtype, compute)

    def part(self, rows: Sequence[int], columns: Sequence[int] | None = None) -> "Stored":
        """Choose places on the first two axes, in rising order and perhaps with repeats. Nothing is read."""
        chosen = [rows] if columns is None else [rows, columns]
        if all(places == range(size) for places, size in zip(chosen, self.shape, strict=False)):
            return self
        shape = (*map(len, chosen), *self.shape[len(chosen) :])
        return _Part(self.path, self.offset, shape, self.dtype, self, rows, columns)

    def computed(
        self, shape: tuple[int, ...], dtype: StoredDtype, compute: Callable[[range, range], NDArray[Any]]
    ) -> "Stored":
        """Return a matrix that is made from this tensor. `compute` gives the rows and columns asked for."""
        return _Computed(self.path, self.offset, shape, dtype, compute)

    def transposed(self) -> "Stored":
        """Nothing is read."""
        return self.computed(
            self.shape[::-1], self.dtype, lambda rows, columns: self.part(columns, rows).view().T
        )

    def view(self) -> NDArray[Any]:
        """Return the values, contiguous and perhaps read-only. A mapping ends when the array is dropped."""
        return self.read(slice(None))

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        """Whole rows are mapped and fetched at once. Columns are copied, which touches only their pages."""
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.size_bytes // self.shape[0]
        offset, size_bytes = self.offset + start * row_bytes, (stop - start) * row_bytes
        lead = offset % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | (0 if columns else getattr(mmap, "MAP_POPULATE", 0))
        try:
            with self.path.open("rb") as file:
                pages = mmap.mmap(
                    file.fileno(), lead + size_bytes, flags, mmap.PROT_READ, offset=offset - lead
                )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise MemoryError(f"the system refused to map {size_bytes:,} bytes") from None
            raise UnreadableWeights(f"The weights file {self.path} cannot be read: {error}.") from None
        values = np.frombuffer(pages, CARRIERS[self.dtype], offset=lead).reshape(-1, *self.shape[1:])
        return values[:, columns].copy() if columns else values

    def widened(self) -> NDArray[np.float32]:
        """Copy the values into fp32."""
        if self.dtype == "bfloat16":
            return (self.view().astype(np.uint32) << 16).view(np.float32)
        return self.view().astype(np.float32)


@dataclass(frozen=True, slots=True)
class _Part(Stored):
    whole: Stored
    rows: Sequence[int]
    columns: Sequence[int] | None

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        down, across = self.rows[rows], self.columns
        if across is None or across == range(self.whole.shape[1]):
            return _repeated(self.whole.read(_span(down), columns), down, 0)
        across = across[columns or slice(None)]
        return _repeated(_repeated(self.whole.read(_span(down), _span(across)), down, 0), across, 1)


@dataclass(frozen=True, slots=True)
class _Computed(Stored):
    compute: Callable[[range, range], NDArray[Any]]

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        down, across = range(self.shape[0])[rows], range(self.shape[1])[columns or slice(None)]
        values = np.ascontiguousarray(self.compute(down, across))
        if values.shape != (len(down), len(across)) or values.dtype != CARRIERS[self.dtype]:
            raise InvariantError(f"a computed {self.dtype} matrix came as {values.dtype} {values.shape}")
        return values


def _span(places: Sequence[int]) -> slice:
    return slice(places[0], places[-1] + 1)


def _repeated(values: NDArray[Any], places: Sequence[int], axis: int) -> NDArray[Any]:
    return values if isinstance(places, range) else values.take(np.subtract(places, places[0]), axis)
