"""The slot pool, and the tables and launches of one step's Gated DeltaNet."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ninelives.errors import InvariantError
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import DeltaWeights, Span
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import cdiv, next_power_of_2
from ninelives.kernels.triton.prefill import Piece, Round, find_fla
from ninelives.kernels.triton.recurrence import convolve, keep_inputs, recur
from ninelives.kernels.triton.spans import Table, cut, extents, offsets, table
from ninelives.kernels.triton.staging import Padding, pad
from ninelives.specs.model import Dtype, RecurrentSpec

# So many last tokens of a span go one by one, if they start at a save or at the span's start. A prompt's
# snapshots lie near its end, and each would otherwise cost a round.
_TAIL_TOKENS = 64
_CONVOLVED_VALUES = 2048  # of one program
_KEPT_BLOCK = 1024


class _Tables(NamedTuple):
    tiles: Table  # of the convolution
    tails: Table  # of the rule, token by token
    saves: Table


class StatePool:
    def __init__(
        self, device: Device, shape: RecurrentSpec, num_slots: int, dtype: Dtype, use_fla: bool
    ) -> None:
        layers, heads = len(shape.layers), shape.value_heads
        self.shape = shape
        self.use_fla = use_fla
        self.matrices = device.zeros(
            num_slots, layers, heads, shape.key_dim, shape.value_dim, dtype=torch.float32
        )
        self.windows = device.zeros(
            num_slots, layers, shape.taps - 1, shape.channels, dtype=getattr(torch, dtype)
        )
        self._device = device
        # A commit takes all layers in one launch, so their weights are held together.
        self._taps = device.zeros(layers, shape.taps, shape.channels, dtype=torch.float32)
        self._decay = device.zeros(layers, 2, heads, dtype=torch.float32)
        self._weights: dict[int, DeltaWeights[Tensor]] = {}
        self._kept = device.empty(0)  # the inputs of the last step's tentative spans, end to end
        self._kept_counts: Ids = np.empty(0, np.int64)

    def initialise(self, sources: Mapping[int, int]) -> None:
        moves = {slot: source for slot, source in sources.items() if slot != source}
        for pool in (self.matrices, self.windows):
            rescued = {source: pool[source].clone() for source in set(moves.values()) if source in moves}
            for slot, source in moves.items():
                if source < 0:
                    pool[slot].zero_()
                else:
                    pool[slot].copy_(rescued.get(source, pool[source]))

    def recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[Tensor], Tensor], Tensor]:
        if not self.shape.layers:
            return _no_layer
        device, shape, padding = self._device, self.shape, self._device.stager.padding_for(spans)
        rows, _, counts = extents(spans)
        tokens = padding.tokens if padding else int(counts.sum())
        rounds, heads = ([], np.zeros_like(counts)) if padding else self._rounds(spans, rows)
        height = self._height(bool(rounds))
        places, kept = self._make_room(spans, counts, tokens)
        tables = _tables(spans, rows, heads, tokens, height, padding)
        tiles, tails, saves, kept_places = device.stager.send_step("recurrence", *tables, places)
        allocate = device.zeros if padding and padding.tokens > 1 else device.empty  # no span holds padding

        def run(layer: int, weights: DeltaWeights[Tensor], x: Tensor) -> Tensor:
            x, out = device.rows(x), allocate(len(x), shape.value_width)
            self._hold(layer, weights)
            if len(kept):
                self._keep(x, kept, kept_places, layer)
            mixed = self._convolve(x[:, None], tiles, saves, layer, height)
            for one in rounds:
                one.run(x, mixed, weights, self.matrices[:, layer], out)
            if len(tails):
                self._recur(x[:, None], mixed, tails, saves, layer, weights, out)
            return out

        return run

    def commit(self, spans: Sequence[Span]) -> None:
        counts = extents(spans).counts
        if len(counts) != len(self._kept_counts) or (counts > self._kept_counts).any():
            raise InvariantError(f"{counts} tokens were committed of tentative spans of {self._kept_counts}")
        if counts.any():
            kept, height = self._kept[: self._kept_counts.sum()], self._height(False)
            tables = _tables(spans, offsets(self._kept_counts), np.zeros_like(counts), len(kept), height)
            tiles, tails, saves = self._device.stager.send(*tables)
            self._recur(kept, self._convolve(kept, tiles, saves, 0, height), tails, saves, 0)

    def _rounds(self, spans: Sequence[Span], rows: Ids) -> tuple[list[Round], Ids]:
        """Stage all that comes before the spans' tails, and count those tokens of each span."""
        pieces = [_pieces(span, row) for span, row in zip(spans, rows.tolist(), strict=True)]
        fla = find_fla(self._device, self.shape) if self.use_fla and any(pieces) else None
        rounds = [
            Round(self._device, self.shape, [*filter(None, some)], fla) for some in zip_longest(*pieces)
        ]
        return rounds, np.array([sum(piece.tokens for piece in own) for own in pieces], np.int64)

    def _make_room(self, spans: Sequence[Span], counts: Ids, tokens: int) -> tuple[Table, Tensor]:
        """Return each row's place among the kept inputs, or -1, and the memory for them."""
        stager, shape = self._device.stager, self.shape
        is_tentative = np.array([span.is_tentative for span in spans], np.bool_)
        rows, places = np.flatnonzero(np.repeat(is_tentative, counts)), np.full(tokens, -1, np.int32)
        places[rows] = np.arange(len(rows))
        room = len(rows)
        if stager.padding:
            room = tokens if stager.padding.span_tokens > 1 else 0
            if len(rows) > room:
                raise InvariantError("a tentative span was staged in a shape for plain decoding")
        sizes = (room, len(shape.layers), shape.channels + 2 * shape.value_heads)
        self._kept, self._kept_counts = stager.static("kept", sizes, self._device.dtype), counts[is_tentative]
        return places, self._kept

    def _height(self, has_long_spans: bool) -> int:
        return next_power_of_2(self.shape.taps - 1, 16 if has_long_spans else 4)

    def _hold(self, layer: int, weights: DeltaWeights[Tensor]) -> None:
        if self._weights.get(layer) is not weights:
            self._taps[layer], self._decay[layer], self._weights[layer] = weights.taps, weights.decay, weights

    def _keep(self, x: Tensor, kept: Tensor, places: Tensor, layer: int) -> None:
        _, layers, width = kept.shape
        keep_inputs[len(x), cdiv(width, _KEPT_BLOCK)](
            x, kept, places, layer, layers, self.shape.channels, self.shape.value_width, width, _KEPT_BLOCK
        )

    def _convolve(self, x: Tensor, tiles: Tensor, saves: Tensor, layer: int, height: int) -> Tensor:
        """x is [rows, layers from `layer` on, width], and so is the result."""
        shape, (rows, layers, width), block = self.shape, x.shape, max(_CONVOLVED_VALUES // height, 1)
        mixed = self._device.empty(rows, layers, shape.channels)
        convolve[len(tiles), cdiv(shape.channels, block), layers](
            *(x, mixed, self.windows, self._taps, tiles, saves, layer, width),
            *(len(shape.layers), shape.channels, shape.taps, height, block),
            num_warps=8,
        )
        return mixed

    def _recur(
        self,
        x: Tensor,
        mixed: Tensor,
        tails: Tensor,
        saves: Tensor,
        layer: int,
        weights: DeltaWeights[Tensor] | None = None,
        out: Tensor | None = None,
    ) -> None:
        shape, (gain, eps) = self.shape, (weights.gain, weights.eps) if weights else (None, 0.0)
        tile = (next_power_of_2(shape.key_dim), next_power_of_2(shape.value_dim))
        recur[len(tails), shape.value_heads, x.shape[1]](
            *(x, mixed, out, self.matrices, self._decay, gain, tails, saves, layer, x.shape[2], eps),
            *(len(shape.layers), shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, *tile),
            num_warps=8 if tile[0] * tile[1] > 4096 else 4,
        )


def _pieces(span: Span, row: int) -> list[Piece]:
    """Cut all but a span's tail at its saves."""
    pieces, start = list[Piece](), span.start
    for end, save in (*span.saves, (span.end, -1)):
        if span.is_tentative or span.end - start <= _TAIL_TOKENS:
            break
        pieces.append(Piece(row + start - span.start, end - start, span.slot, save))
        start = end
    return pieces


def _tables(
    spans: Sequence[Span], rows: Ids, heads: Ids, tokens: int, height: int, padding: Padding | None = None
) -> _Tables:
    """`heads` counts the tokens of each span that come before its tail."""
    counts, saves = extents(spans).counts, np.full(tokens, -1, np.int32)
    slots = np.array([span.slot for span in spans], np.int64)
    is_tentative = np.array([span.is_tentative for span in spans], np.int64)
    for span, row in zip(spans, rows.tolist(), strict=True):
        for position, slot in span.saves:
            saves[row + position - span.start - 1] = slot
    owners, ahead = cut(counts, height)
    tiles = table(rows[owners], counts[owners], slots[owners], is_tentative[owners], ahead)
    tails = table(rows + heads, counts - heads, slots, is_tentative)[counts > heads]
    if padding:
        tiles = pad(tiles, padding.spans * cdiv(padding.span_tokens, height))
        tails = pad(tails, padding.spans)
    return _Tables(tiles, tails, saves)


def _no_layer(layer: int, weights: DeltaWeights[Tensor], x: Tensor) -> Tensor:
    raise InvariantError("the model has no recurrent layer")
