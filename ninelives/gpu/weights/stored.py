"""A tensor that still lies in its file."""

import errno
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.tensors import STORED_BYTES, StoredDtype

# numpy has no bfloat16 or FP8, so such values travel as their bits.
CARRIERS: dict[StoredDtype, type[np.generic]] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
    "float8_e4m3fn": np.uint8,
    "int32": np.int32,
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

    def matrices(self, width: int) -> list[Self]:
        """Cut the rows, over all leading axes, into matrices of `width` rows each."""
        shape = (width, self.shape[-1])
        step = math.prod(shape) * STORED_BYTES[self.dtype]
        return [replace(self, offset=self.offset + at, shape=shape) for at in range(0, self.size_bytes, step)]

    def view(self) -> NDArray[Any]:
        """Map the values, read-only. Their pages leave the process when the array is dropped."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        try:
            with self.path.open("rb") as file:
                pages = mmap.mmap(
                    file.fileno(), lead + self.size_bytes, flags, mmap.PROT_READ, offset=self.offset - lead
                )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise MemoryError(f"the system refused to map {self.size_bytes:,} bytes") from None
            raise StartupError(f"The weights file {self.path} cannot be read: {error}.") from None
        return np.frombuffer(pages, CARRIERS[self.dtype], offset=lead).reshape(self.shape)

    def widened(self) -> NDArray[np.float32]:
        """Copy the values into fp32."""
        if self.dtype == "bfloat16":
            return (self.view().astype(np.uint32) << 16).view(np.float32)
        return self.view().astype(np.float32)
