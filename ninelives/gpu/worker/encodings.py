"""The encodings on the device, finished or under way. The host decides which are made and which are kept."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import InvariantError
from ninelives.messages.media import MediaSpan
from ninelives.messages.steps import Encode, Plan

E = TypeVar("E")


@dataclass(slots=True)
class _Unfinished(Generic[E]):
    pieces: Generator[float, None, E]
    share: float = 0.0


class Encodings(Generic[E]):
    """`encode` is as `Tower.encode`."""

    def __init__(self, encode: Callable[[NDArray[np.uint8], float], Generator[float, None, E]]) -> None:
        self.finished: dict[bytes, E] = {}
        self.unfinished: dict[bytes, _Unfinished[E]] = {}
        self._encode = encode

    def __getitem__(self, span: MediaSpan) -> E:
        if span.digest not in self.finished:
            raise InvariantError(f"A row reads the span at {span.start}, which has not been encoded.")
        return self.finished[span.digest]

    def clear(self) -> None:
        self.finished.clear()
        self.unfinished.clear()

    def apply(self, plan: Plan) -> None:
        """Encodes run even for a lease that has failed, since the host counts on them for others."""
        for digest in plan.evictions:
            self.finished.pop(digest, None)
            self.unfinished.pop(digest, None)
        for encode in plan.encodes:
            self.advance(encode)

    def advance(self, encode: Encode) -> None:
        span = encode.span
        if encode.pixels:
            pixels = np.frombuffer(encode.pixels, np.uint8).reshape(span.frames, span.height, span.width, 3)
            self.unfinished[span.digest] = _Unfinished(self._encode(pixels, encode.piece_flops))
        if (unfinished := self.unfinished.get(span.digest)) is None:
            if span.digest in self.finished:  # its last piece ran past the share that was asked for
                return
            raise InvariantError(f"The encoding of the span at {span.start} goes on, but has not begun.")
        try:
            while unfinished.share < encode.until or encode.until == 1:
                unfinished.share = next(unfinished.pieces)
        except StopIteration as stop:
            self.finished[span.digest] = stop.value
            del self.unfinished[span.digest]
