"""Gives a batch what pictures add to it: the tower's outputs, and positions on three axes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np

from ninelives.gpu.worker.encodings import Encodings
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.kernels.batch import BatchShape, ForwardBatch, Ints, MediaRows
from ninelives.kernels.buffers import COUNT, SEAT, START
from ninelives.kernels.interface import T
from ninelives.messages.media import MediaSpan, spans_from
from ninelives.models.interface import Tower
from ninelives.specs.vision import VisionSpec


class SpanPart(NamedTuple):
    """What one row computes of one span."""

    span: MediaSpan
    rows: Ints  # of its encoding
    places: Ints  # in the batch


class MediaInputs(Generic[T]):
    """While no lease has a picture, a step costs nothing here. A table is a `row_table`."""

    def __init__(self, vision: VisionSpec, tower: Tower[T], loaded: LoadedModel[T]) -> None:
        self.encodings = Encodings(tower.encode)
        self._vision = vision
        self._kernels, self._buffers = loaded.kernels, loaded.buffers
        self._spans: dict[int, Sequence[MediaSpan]] = {}  # by seat, as are the next three
        self._offsets: dict[int, Ints] = {}  # see `rope_offsets`
        self._ends = np.zeros(loaded.buffers.limits.seats, np.int32)  # of the last span
        self._text_offsets = np.zeros_like(self._ends)  # of every token after it
        self._has_written_offsets = False

    def open(self, seat: int, spans: Sequence[MediaSpan]) -> None:
        self._spans[seat], self._ends[seat] = spans, spans[-1].end
        if self._vision.rope_axes:
            self._offsets[seat] = rope_offsets(spans, self._vision.token_size)
            self._text_offsets[seat] = self._offsets[seat][-1, 0]

    def close(self, seat: int) -> None:
        if self._spans.pop(seat, None):
            self._offsets.pop(seat, None)
            self._ends[seat] = self._text_offsets[seat] = 0

    def clear(self) -> None:
        self.encodings.clear()
        for seat in list(self._spans):
            self.close(seat)

    def shape_for(self, shape: BatchShape, table: Ints) -> BatchShape:
        """A replay has no place for a tower's outputs, however few they are."""
        if self._spans and shape.is_decode and self._parts(table):
            return shape._replace(is_decode=False)
        return shape

    def fill(self, batch: ForwardBatch, table: Ints) -> ForwardBatch:
        if self._offsets:
            self._write_offsets(batch, table)
        elif self._has_written_offsets:
            self._has_written_offsets = False
            for offsets in self._buffers.rope_offsets:
                self._kernels.fill(offsets, 0)
        parts = self._parts(table) if self._spans and not batch.shape.is_decode else []
        return replace(batch, media=self.media_rows(parts, batch.shape.tokens)) if parts else batch

    def media_rows(self, parts: Sequence[SpanPart], tokens: int) -> MediaRows:
        kernels, visible_ends = self._kernels, None
        taken = []
        for part in parts:
            rows = kernels.send(part.rows)
            taken.append([kernels.take(output, rows) for output in self.encodings[part.span]])
        if self._vision.is_bidirectional:
            ends = np.zeros(tokens, np.int32)
            for part in parts:
                ends[part.places] = part.span.end
            visible_ends = kernels.send(ends)
        places = kernels.send(np.concatenate([part.places for part in parts]))
        return MediaRows(places, tuple(map(kernels.stack, zip(*taken, strict=True))), visible_ends)

    def _rows_before_ends(self, table: Ints) -> list[tuple[int, int, int, int]]:
        """Return the seat, start, count and first place of each row that starts before its last span ends.

        Such a row follows no draft, so the host knows its start.
        """
        seats, starts, counts = table[SEAT], table[START], table[COUNT]
        if not len(rows := np.flatnonzero(starts < self._ends[seats])):
            return []
        columns = (seats, starts, counts, counts.cumsum() - counts)
        return list(zip(*(column[rows].tolist() for column in columns), strict=True))

    def _parts(self, table: Ints) -> list[SpanPart]:
        parts = []
        for seat, start, count, place in self._rows_before_ends(table):
            for span in spans_from(self._spans[seat], start):
                if span.start >= start + count:
                    break
                positions = np.arange(max(span.start, start), min(span.end, start + count), dtype=np.int32)
                parts.append(SpanPart(span, positions - span.start, positions + (place - start)))
        return parts

    def _write_offsets(self, batch: ForwardBatch, table: Ints) -> None:
        """No offset is positive, so a stale one on a token of padding stays within rope's table."""
        self._has_written_offsets = True
        by_row = self._text_offsets[table[SEAT], None].repeat(3, 1)
        by_token = by_row.repeat(table[COUNT], 0)
        for seat, start, count, place in self._rows_before_ends(table):
            own = self._offsets[seat][start : start + count]
            by_token[place : place + len(own)] = own
        self._kernels.write(batch.rope_offsets, by_token)
        if batch.draft:
            self._kernels.write(batch.draft.rope_offsets, by_row)


def rope_offsets(spans: Sequence[MediaSpan], token_size: int) -> Ints:
    """Each position's, up to the one after the last span, which holds for all later ones too.

    A span that rope counts from p has its tokens at (p, p + row, p + column), and text goes on from p plus
    its longer side.
    """
    offsets = np.empty((spans[-1].end + 1, 3), np.int32)
    text_start = 0
    text_offset = 0
    for span in spans:
        height, width = span.height // token_size, span.width // token_size
        index = np.arange(span.length)
        grid = np.stack([np.zeros_like(index), index // width, index % width], 1)
        offsets[text_start : span.start] = text_offset
        offsets[span.start : span.end] = text_offset + grid - index[:, None]
        text_start, text_offset = span.end, text_offset + max(height, width) - span.length
    offsets[-1] = text_offset
    return offsets
