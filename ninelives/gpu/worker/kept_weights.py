"""Weights that outlive their worker. The first one packs them into segments, and later ones read no file.

Beside the segments lies a journal of what the loader built, in its order. Each entry is a pickled operation,
with the places of its arrays for their values. So a backend needs no second way to load.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ninelives.gpu.vault import Deposit, Vault
from ninelives.kernels.batch import Array
from ninelives.kernels.interface import Kernels
from ninelives.kernels.segments import Mapper, Segment
from ninelives.specs.rounding import round_up

ALIGNMENT_BYTES = 256  # also left after the last array, since a kernel may read a whole vector there
MIN_SEGMENT_BYTES = 32 << 20
PADDING = 1.005  # packed weights are usually this much larger than forecast
# A further segment adds 1/48. It is small because a GPU pays for all of it, but a vault holds only 253.
GROWTH_STEPS = 48

X = TypeVar("X")


class _Place(NamedTuple):
    segment: int
    offset: int
    size_bytes: int


class _View(NamedTuple):
    """An array in a segment. A tensor has an offset in its place, since others may share that."""

    place: _Place
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tensor_offset: int | None = None


class KeptWeights:
    """Gives the journal's entries back, over memory that cannot be written."""

    def __init__(self, kernels: Kernels[Any], segments: list[Segment], journal: bytes = b"") -> None:
        self._kernels = kernels
        self._segments = segments
        self._journal = io.BytesIO(journal)

    @classmethod
    def attach(cls, kernels: Kernels[Any], mapper: Mapper, deposits: Sequence[Deposit]) -> "KeptWeights":
        (descriptor, size_bytes), *rest = deposits
        journal = os.pread(descriptor, size_bytes, 0)
        os.close(descriptor)
        return cls(kernels, [mapper.attach(*one, is_writable=False) for one in rest], journal)

    def once(self, build: Callable[[], X]) -> X:
        """Return what `build` gave the first worker."""
        unpickler = pickle.Unpickler(self._journal)
        unpickler.persistent_load = self._referent  # type: ignore[method-assign]
        return cast(X, unpickler.load())

    def _referent(self, view: _View | str) -> object:
        if not isinstance(view, _View):
            return self._kernels.context
        memory = self._bytes_at(view.place)
        if view.tensor_offset is None:
            return np.ndarray(view.shape, view.dtype, memory, strides=view.strides)
        values = sys.modules["torch"].as_tensor(memory).view(view.dtype)
        return values.as_strided(view.shape, view.strides, values.storage_offset() + view.tensor_offset)

    def _bytes_at(self, place: _Place) -> Array:
        return self._segments[place.segment].bytes[place.offset : place.offset + place.size_bytes]


class NewWeights(KeptWeights):
    """Fills the segments and the journal."""

    def __init__(self, kernels: Kernels[Any], mapper: Mapper, expected_bytes: int) -> None:
        super().__init__(kernels, [])
        self._mapper = mapper
        self._expected_bytes = expected_bytes
        self._used: list[int] = []  # of each segment
        self._copies: dict[int, _Place] = {}  # of the tensors of one entry, by their addresses

    def once(self, build: Callable[[], X]) -> X:
        """The operation that is returned has been through the journal, as a later worker's will."""
        self._kernels.place_weights(lambda size_bytes: self._bytes_at(self._allocate(size_bytes)))
        try:
            built = build()
        finally:
            self._kernels.place_weights(None)
        start = self._journal.tell()
        pickler = pickle.Pickler(self._journal, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = self._reference  # type: ignore[method-assign]
        pickler.dump(built)
        self._copies.clear()
        self._journal.seek(start)
        return super().once(build)

    def deposit(self, vault: Vault) -> None:
        self._mapper.synchronize()
        for segment in self._segments:
            self._mapper.protect(segment)
        with os.fdopen(os.memfd_create("ninelives"), "wb") as file:
            size_bytes = file.write(self._journal.getbuffer())
            file.flush()
            rest = (Deposit(one.descriptor, len(one.bytes)) for one in self._segments)
            vault.fill([Deposit(file.fileno(), size_bytes), *rest])

    def _allocate(self, size_bytes: int) -> _Place:
        padded = round_up(size_bytes, ALIGNMENT_BYTES)
        rooms = [len(one.bytes) - used for one, used in zip(self._segments, self._used, strict=True)]
        index = next((at for at, room in enumerate(rooms) if room >= padded + ALIGNMENT_BYTES), len(rooms))
        if index == len(rooms):
            wanted = (
                max(MIN_SEGMENT_BYTES, sum(self._used) // GROWTH_STEPS)
                if rooms
                else int(PADDING * self._expected_bytes)
            )
            self._segments.append(self._mapper.create(max(wanted, padded) + ALIGNMENT_BYTES))
            self._used.append(0)
        place = _Place(index, self._used[index], size_bytes)
        self._used[index] += padded
        if size_bytes:
            self._mapper.populate(self._bytes_at(place))
        return place

    def _reference(self, value: Any) -> object:
        """What stands for the value in the journal, or None for the value itself."""
        if isinstance(value, np.ndarray):
            return self._view_of_array(value)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return self._view_of_tensor(value)
        return "context" if value is not None and value is self._kernels.context else None

    def _view_of_array(self, array: Any) -> _View | None:
        """Return None for an array outside the segments. Such an array is small, and is pickled whole."""
        for index, segment in enumerate(self._segments):
            if 0 <= (offset := array.ctypes.data - segment.address) < len(segment.bytes):
                place = _Place(index, offset, len(segment.bytes) - offset)
                return _View(place, array.dtype, array.shape, array.strides)
        return None

    def _view_of_tensor(self, tensor: Any) -> _View | None:
        torch, storage = sys.modules["torch"], tensor.untyped_storage()
        if not tensor.numel():
            return None
        if (place := self._copies.get(storage.data_ptr())) is None:
            place = self._copies[storage.data_ptr()] = self._allocate(storage.nbytes())
            torch.as_tensor(self._bytes_at(place)).copy_(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
        return _View(place, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
