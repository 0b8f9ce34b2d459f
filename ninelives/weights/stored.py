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
from ninelives.specs.model import Dtype
from ninelives.specs.tensors import STORED_BYTES, StoredDtype

# The numpy type that carries each dtype. numpy has no bfloat16 or FP8, so those travel as their bits.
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
_TRANSPOSED_ROWS = 64  # at a time, so that the lines being read stay in the cache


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

    def part(self, rows: Sequence[int], columns: Sequence[int] | None = None) -> "Stored":
        """Choose places on the first two axes, rising, perhaps with gaps or repeats. Nothing is read."""
        chosen = [rows] if columns is None else [rows, columns]
        if all(places == range(size) for places, size in zip(chosen, self.shape, strict=False)):
            return self
        shape = (*map(len, chosen), *self.shape[len(chosen) :])
        return _Part(self.path, self.offset, shape, self.dtype, self, rows, columns)

    def computed(
        self, shape: tuple[int, ...], dtype: StoredDtype, compute: Callable[[range, range], NDArray[Any]]
    ) -> "Stored":
        """Return a matrix that is made from this tensor. `compute` gives the rows and columns asked for."""
        return _Computed(self.path, self.offset, shape, dtype, compute, None)

    def derived(
        self, shape: tuple[int, ...], dtype: StoredDtype, compute: Callable[[range, range], NDArray[Any]]
    ) -> "Stored":
        """Like `computed`, where this tensor alone decides the result, and is cheaper to read."""
        return _Computed(self.path, self.offset, shape, dtype, compute, self)

    def transposed(self) -> "Stored":
        """Nothing is read. A matrix that is transposed twice is read as it is stored."""
        return _Transposed(self.path, self.offset, self.shape[::-1], self.dtype, self)

    def origin(self) -> "Stored":
        """Return what to read to tell whether the values have changed, or to fetch them ahead."""
        return self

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
        return self.widen(self.view())

    def widen(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Copy values that were read from this tensor into fp32."""
        if self.dtype == "bfloat16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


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
class _Transposed(Stored):
    source: Stored

    def part(self, rows: Sequence[int], columns: Sequence[int] | None = None) -> Stored:
        return self.source.part(range(self.shape[1]) if columns is None else columns, rows).transposed()

    def transposed(self) -> Stored:
        return self.source

    def origin(self) -> Stored:
        return self.source.origin()

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        down, across = range(self.shape[0])[rows], range(self.shape[1])[columns or slice(None)]
        stored = self.source.part(across, down).view()
        values = np.empty((len(down), len(across)), CARRIERS[self.dtype])
        for first in range(0, len(stored), _TRANSPOSED_ROWS):
            values[:, first : first + _TRANSPOSED_ROWS] = stored[first : first + _TRANSPOSED_ROWS].T
        return values


@dataclass(frozen=True, slots=True)
class _Computed(Stored):
    compute: Callable[[range, range], NDArray[Any]]
    source: Stored | None

    def origin(self) -> Stored:
        return self.source.origin() if self.source else self

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        down, across = range(self.shape[0])[rows], range(self.shape[1])[columns or slice(None)]
        values = np.ascontiguousarray(self.compute(down, across))
        if values.shape != (len(down), len(across)) or values.dtype != CARRIERS[self.dtype]:
            raise InvariantError(f"a computed {self.dtype} matrix came as {values.dtype} {values.shape}")
        return values


def narrow(values: NDArray[np.float32], dtype: Dtype) -> NDArray[np.generic]:
    """Round values that the dtype can hold to the nearest even. bfloat16 comes as its bits."""
    if dtype != "bfloat16":
        return values.astype(CARRIERS[dtype])
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _span(places: Sequence[int]) -> slice:
    return slice(places[0], places[-1] + 1)


def _repeated(values: NDArray[Any], places: Sequence[int], axis: int) -> NDArray[Any]:
    is_a_run = isinstance(places, range) and places.step == 1
    return values if is_a_run else values.take(np.subtract(places, places[0]), axis)
