"""A queue of instructions, the threads that run it, and the memory that it works in.

Python only writes instructions down. A whole forward pass then runs in one native call a thread.
"""

import queue
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import InvariantError
from ninelives.kernels.cpu.encoding import COLUMNS, INSTRUCTION_WORDS, SLACK, TAKE, padded, row_tasks
from ninelives.kernels.cpu.library import Library
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Allocate
from ninelives.kernels.memory import reserve
from ninelives.specs.model import Dtype

_PACKERS = [
    struct.Struct(f"{count}q{8 * (INSTRUCTION_WORDS - count)}x").pack
    for count in range(INSTRUCTION_WORDS + 1)
]
_ARENA_BYTES = 256 << 20
_LINE_BYTES = 64
_Job = tuple[tuple[int, ...], object]  # the entry's arguments, and what must outlive the call


class Rows:
    """Activations. Instructions run in order, so the memory may be lent again as soon as this is dropped."""

    __slots__ = ("_home", "address", "count", "stride", "width")

    def __init__(self, home: list[int], count: int, width: int, stride: int) -> None:
        self._home = home
        self.address = home.pop()
        self.count = count
        self.width = width
        self.stride = stride

    def __del__(self) -> None:
        self._home.append(self.address)


class OwnRows(Rows):
    """Their memory goes back to the system once they are dropped and the queue has run."""

    __slots__ = ("_block", "_stream")

    def __init__(self, stream: "Stream", count: int, width: int) -> None:
        self._stream, self._block = stream, reserve(4 * (count * padded(width) + SLACK))
        super().__init__([self._block.ctypes.data], count, width, padded(width))

    def __del__(self) -> None:
        if hasattr(self, "_block"):  # unless the system refused it
            self._stream.retain(self._block)


class Recording(NamedTuple):
    program: bytes
    held: list[object]  # what its instructions refer to
    result: Rows  # lies in memory that only recordings use, and so lasts until another one runs


class Stream:
    def __init__(self, library: Library, threads: int, dtype: Dtype) -> None:
        may_narrow = dtype == "bfloat16"
        self.tiles = library.tiles
        self.uses_pairs = may_narrow and library.tiles.has_pairs
        self.uses_int16 = may_narrow and library.tiles.has_int16
        self.int8_input_bits = 0 if dtype == "float32" else library.int8_input_bits
        self.allocate_kept: Allocate | None = None  # in place of the arena
        self._run = library.run
        self._instructions: list[bytes] = []
        self._held: list[object] = []
        self._started: _Job | None = None  # this thread's share of what the others are at work on
        self._blocks: list[NDArray[np.uint8]] = []
        self._free: list[list[int]] = [[] for _ in range(64)]  # addresses, by the log of their size
        self._free_for_recordings: list[list[int]] = [[] for _ in self._free]
        self._arena: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._scratch = [reserve(1)]
        self._inboxes: list[queue.SimpleQueue[_Job | None]] = []
        self._finished: list[_Job] = []  # by the other threads, for this one to free
        self.use_threads(threads)

    def use_threads(self, count: int) -> None:
        """Threads past the count stay, and get no work."""
        self._join()
        self.threads = count
        self._scratch = [reserve(len(self._scratch[0])) for _ in range(count)]
        self._scratch_addresses = [block.ctypes.data for block in self._scratch]
        while len(self._inboxes) < count - 1:
            self._inboxes.append(inbox := queue.SimpleQueue[_Job | None]())
            arguments = (self._run, inbox, self._finished)
            threading.Thread(target=_assist, args=arguments, name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def push(self, *words: int) -> None:
        self._instructions.append(_PACKERS[len(words)](*words))

    def replay(self, recording: Recording) -> None:
        self._instructions.append(recording.program)
        self._held.append(recording)

    def record(self, work: Callable[[], Rows]) -> Recording:
        """Return the work's instructions, and queue none of them."""
        queued = self._instructions, self._held, self._free
        self._instructions, self._held, self._free = [], [], self._free_for_recordings
        try:
            y = work()
            return Recording(
                b"".join(self._instructions), self._held, Rows([y.address], y.count, y.width, y.stride)
            )
        finally:
            self._instructions, self._held, self._free = queued

    def retain(self, referent: object) -> None:
        """Keep it alive until the queue has run."""
        self._held.append(referent)

    def hold(self, array: NDArray[Any]) -> int:
        """Return the address of the array's values, which stays valid until the queue has run."""
        if not array.size:
            return 0
        array = np.ascontiguousarray(array)
        self._held.append(array)
        return array.ctypes.data

    def hold_for_good(self, array: NDArray[Any]) -> int:
        """Return the address of a contiguous array, which stays valid for as long as the stream."""
        self._blocks.append(array)
        return array.ctypes.data

    def rows(self, count: int, width: int) -> Rows:
        stride = padded(width)
        order = (4 * (count * stride + SLACK)).bit_length()
        if not self._free[order]:
            self._blocks.append(reserve(1 << order))
            self._free[order].append(self._blocks[-1].ctypes.data)
        return Rows(self._free[order], count, width, stride)

    def take(self, x: Rows, rows: Ids) -> Rows:
        y = self.rows(len(rows), x.width)
        self.copy(x.address, x.stride, rows, y.width, y.address, y.stride)
        return y

    def columns(self, x: Rows, chosen: Ids) -> Rows:
        y = self.rows(x.count, len(chosen))
        self.push(
            COLUMNS, row_tasks(x.count), x.address, x.stride, x.count, y.width, self.hold(chosen), y.address,
            y.stride,
        )  # fmt: skip
        return y

    def copy(self, source: int, stride: int, rows: Ids, width: int, target: int, target_stride: int) -> None:
        tasks = row_tasks(len(rows))
        self.push(TAKE, tasks, source, stride, len(rows), width, self.hold(rows), target, target_stride)

    def keep(self, size_bytes: int) -> NDArray[np.uint8]:
        """Return zeros that live as long as the stream. Neighbours share huge pages."""
        if self.allocate_kept:
            return np.asarray(self.allocate_kept(size_bytes))
        if size_bytes > len(self._arena):
            self._arena = reserve(max(size_bytes, _ARENA_BYTES))
            self._blocks.append(self._arena)
        kept, self._arena = self._arena[:size_bytes], self._arena[size_bytes + -size_bytes % _LINE_BYTES :]
        return kept

    def need_scratch(self, size_bytes: int) -> None:
        """Give every thread at least this much."""
        if size_bytes > len(self._scratch[0]):
            self._scratch = [reserve(2 * size_bytes) for _ in self._scratch]
            self._scratch_addresses = [block.ctypes.data for block in self._scratch]

    def start(self) -> None:
        """Have the other threads begin on what is queued, once all that was started before is done."""
        if self._free is self._free_for_recordings:  # it would run ahead of the queue, and go unrecorded
            raise InvariantError("a pass that is being recorded waited for the queue")
        self._join()
        self._finished.clear()
        if not self._instructions:
            return
        program = np.frombuffer(b"".join(self._instructions), np.int64)
        count, threads = len(program) // INSTRUCTION_WORDS, len(self._scratch)
        counters = np.zeros((threads + 1, count + _LINE_BYTES // 8), np.int64)
        shared = (program.ctypes.data, count, counters.ctypes.data, counters.shape[1], threads)
        for thread, inbox in enumerate(self._inboxes[: threads - 1], 1):
            inbox.put(((*shared, thread, self._scratch_addresses[thread]), (program, counters)))
        self._started = (
            (*shared, 0, self._scratch_addresses[0]),
            (program, counters, self._held, self._scratch),
        )
        self._instructions, self._held = [], []

    def finish(self) -> None:
        """Run what is queued. A thread that wakes late finds no task left, and nobody waits for it."""
        self.start()
        self._join()

    def discard(self) -> None:
        """Drop what has not been started."""
        self._join()
        self._instructions, self._held = [], []

    def _join(self) -> None:
        if job := self._started:
            self._started = None
            self._run(*job[0])


def _assist(run: Callable[..., None], inbox: "queue.SimpleQueue[_Job | None]", finished: list[_Job]) -> None:
    """It frees no job. Grammars are weighed by the heap's growth meanwhile, and would be credited with it."""
    while job := inbox.get():
        run(*job[0])
        finished.append(job)
        del job
