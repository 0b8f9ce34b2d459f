"""Forward passes, written down once for each shape of step.

Python takes about a millisecond to queue a pass, during which memory stands idle. Two steps of one shape
differ only in the addresses of their staged inputs, so a recording is patched with those and queued whole.
The order of the spans is in those inputs, and so is no part of the shape.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ninelives.kernels.cpu.kv_cache import score_room
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Span

MAX_TOKENS = 64  # in a larger step, Python's share is too small to matter
MAX_RECORDINGS = 64


class _Recording(NamedTuple):
    program: Ids
    held: list[object]
    result: Rows
    places: Ids  # the words that hold an input's address
    sources: Ids  # and which input's


class Recordings:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._by_shape: dict[tuple[int, ...], _Recording] = {}  # the least recently used comes first

    def replayed(
        self, stage: Callable[[], Callable[[], Rows]], tokens: Rows, spans: Sequence[Span]
    ) -> Callable[[], Rows]:
        """`stage` stages a step and returns its pass, which must not wait for the queue."""
        stream, before = self._stream, len(self._stream.inputs)
        forward = stage()
        # A pass that keeps rows for `commit` does more than queue instructions.
        if tokens.count > MAX_TOKENS or any(span.is_tentative and span.slot >= 0 for span in spans):
            return forward
        inputs = np.array([tokens.address, *stream.inputs[before:]], np.int64)
        shape = (score_room(spans), *sorted(span.end - span.start for span in spans))

        def replay() -> Rows:
            recording = (
                self._by_shape.pop(shape) if shape in self._by_shape else self._record(forward, inputs)
            )
            self._by_shape[shape] = recording
            if len(self._by_shape) > MAX_RECORDINGS:
                del self._by_shape[next(iter(self._by_shape))]
            recording.program[recording.places] = inputs[recording.sources]
            stream.push_program(recording.program)
            return stream.take(recording.result, np.arange(recording.result.count))

        return replay

    def _record(self, forward: Callable[[], Rows], inputs: Ids) -> _Recording:
        program, held, result = self._stream.record(forward)
        places, sources = np.argwhere(program[:, None] == inputs).T
        return _Recording(program, held, result, places, sources)
