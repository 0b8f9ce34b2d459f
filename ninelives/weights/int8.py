"""A plain weight that is to be held in int8."""

from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from ninelives.weights.stored import Stored


@dataclass(frozen=True, slots=True)
class Int8(Stored):
    """An output's scale is its largest magnitude over 127, and each weight becomes the nearest multiple.

    Only the `cpu` backend does that. To any other, this is the plain weight that it reads.
    """

    source: Stored

    @classmethod
    def of(cls, source: Stored) -> Self:
        return cls(source.path, source.offset, source.shape, source.dtype, source)

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        return self.source.read(rows, columns)
