"""The slot pool, and the tables and launches of one step's Gated DeltaNet."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, Ints, split_rows, tile_counts
from ninelives.kernels.checksums import Labels
from ninelives.kernels.interface import Allocate, DeltaWeights
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.checksums import hash_parts
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import next_power_of_2
from ninelives.kernels.triton.prefill import Piece, Round, find_fla
from ninelives.kernels.triton.recurrence import convolve, keep_inputs, recur
from ninelives.specs.model import Dtype, RecurrentSpec
from ninelives.specs.rounding import cdiv

# So many last tokens of a row go one by one, if they start at a save or at the row's start. A prompt's
# snapshots lie near its end, and each would otherwise cost a round.
_TAIL_TOKENS = 64
_CONVOLVED_VALUES = 2048  # of one program
_KEPT_BLOCK = 1024
_HASHED_HALVES = 8192  # by one program


class _Plan(NamedTuple):
    rounds: list[Round]  # all that comes before the rows' tails
    tiles: Tensor | None  # of the convolution, if there are rounds
    tails: Tensor  # of the rule, token by token


class StatePool:
    def __init__(
        self,
        device: Device,
        shape: RecurrentSpec,
        num_slots: int,
        dtype: Dtype,
        use_fla: bool,
        allocate: Allocate | None,
    ) -> None:
        layers, heads = len(shape.layers), shape.value_heads
        self.shape = shape
        self.use_fla = use_fla
        self.matrices = device.pool(
            allocate, num_slots, layers, heads, shape.key_dim, shape.value_dim, dtype=torch.float32
        )
        self.windows = device.pool(
            allocate, num_slots, layers, shape.taps - 1, shape.channels, dtype=getattr(torch, dtype)
        )
        self._checksums = device.pool(allocate, num_slots, dtype=torch.int32)
        self._counters = device.zeros(num_slots, layers, shape.key_heads, dtype=torch.int32)
        self._device = device
        self._height = next_power_of_2(shape.taps - 1, 16)  # of a tile of the convolution
        # A commit takes all layers in one launch, so their weights are held together.
        self._taps = device.zeros(layers, shape.taps, shape.channels, dtype=torch.float32)
        self._decay = device.zeros(layers, 2, heads, dtype=torch.float32)
        self._weights: dict[int, DeltaWeights[Tensor]] = {}
        self._kept: Tensor | None = None  # [pick, layer]: the inputs of the last step with drafts

    def initialise(self, sources: Mapping[int, int]) -> None:
        moves = {slot: source for slot, source in sources.items() if slot != source}
        for pool in (self.matrices, self.windows):
            rescued = {source: pool[source].clone() for source in set(moves.values()) if source in moves}
            for slot, source in moves.items():
                if source < 0:
                    pool[slot].zero_()
                else:
                    pool[slot].copy_(rescued.get(source, pool[source]))

    def write_checksums(self, labels: Mapping[int, int]) -> None:
        for slot, label in labels.items():
            self._checksums[slot] = (self._hash(slot) + label).int()

    def read_labels(self, slots: Sequence[int]) -> Labels:
        labels = torch.stack([self._checksums[slot] - self._hash(slot) for slot in slots])
        return self._device.stager.fetch(labels).wait()[0].astype(np.uint32)

    def _hash(self, slot: int) -> Tensor:
        pools = [pool.view(torch.int16) for pool in (self.matrices, self.windows) if pool.numel()]
        programs = [cdiv(pool[0].numel(), _HASHED_HALVES) for pool in pools]
        hashes = self._device.empty(len(pools), 2 * cdiv(max(programs), 2), dtype=torch.int64).zero_()
        for pool, count, own in zip(pools, programs, hashes, strict=True):
            hash_parts[count,](
                pool=pool, hashes=own, slot=slot, count=pool[0].numel(), BLOCK=_HASHED_HALVES, num_warps=8
            )
        return hashes.sum()

    def plan(self, batch: ForwardBatch) -> None:
        """A decode step's tables follow from its shape, and so are sent once."""
        device, shape = self._device, self.shape
        if batch.max_drafts and self._kept is None:  # room for any step, since graphs hold its address
            self._kept = device.empty(
                len(batch.masks), len(shape.layers), shape.channels + 2 * shape.value_heads
            )
        if self in batch.plans:
            return
        counts = tile_counts(batch)
        # Chunks would round otherwise than single tokens, and otherwise at each cut.
        long_rows = [] if device.is_deterministic else np.flatnonzero(counts > _TAIL_TOKENS).tolist()
        pieces = {row: _pieces(batch, row) for row in long_rows}
        fla = find_fla(device, shape) if self.use_fla and pieces else None
        rounds = [Round(device, shape, [*filter(None, some)], fla) for some in zip_longest(*pieces.values())]
        tails: Ints = split_rows(np.ones_like(counts), 1)
        tails[list(pieces), 1] = [sum(piece.tokens for piece in own) for own in pieces.values()]
        tiles = device.stager.send(split_rows(counts, self._height)) if rounds else None
        batch.plans[self] = _Plan(rounds, tiles, device.stager.send(tails))

    def recur(self, batch: ForwardBatch, layer: int, weights: DeltaWeights[Tensor], x: Rows) -> Tensor:
        plan: _Plan = batch.plans[self]
        inputs, out = tensor_of(self._device, x), self._device.empty(len(x), self.shape.value_width)
        if self._weights.get(layer) is not weights:
            self._taps[layer], self._decay[layer], self._weights[layer] = weights.taps, weights.decay, weights
        if batch.shape.drafts and self._kept is not None:
            self._keep(batch, inputs, self._kept, layer)
        mixed = None
        if plan.tiles is not None:
            mixed = self._convolve(batch, inputs, layer, plan.tiles)
            for one in plan.rounds:
                one.run(inputs, mixed, weights, self.matrices[:, layer], out)
        self._recur(batch, inputs[:, None], mixed, layer, weights, out)
        return out

    def commit(self, batch: ForwardBatch) -> None:
        if self._kept is not None:
            self._recur(batch, self._kept[: batch.shape.picks], None, 0)

    def _keep(self, batch: ForwardBatch, x: Tensor, kept: Tensor, layer: int) -> None:
        _, layers, width = kept.shape
        keep_inputs[batch.shape.picks, cdiv(width, _KEPT_BLOCK)](
            x=x,
            kept=kept,
            picks=batch.inputs.picks,
            layer=layer,
            LAYERS=layers,
            CHANNELS=self.shape.channels,
            SKIPPED=self.shape.value_width,
            WIDTH=width,
            BLOCK=_KEPT_BLOCK,
        )

    def _convolve(self, batch: ForwardBatch, x: Tensor, layer: int, tiles: Tensor) -> Tensor:
        shape, block = self.shape, max(_CONVOLVED_VALUES // self._height, 1)
        mixed = self._device.empty(len(x), shape.channels)
        convolve[len(tiles), cdiv(shape.channels, block)](
            x=x,
            mixed=mixed,
            tiles=tiles,
            counts=batch.counts,
            layer=layer,
            width=x.shape[1],
            CHANNELS=shape.channels,
            HEIGHT=self._height,
            BLOCK=block,
            num_warps=8,
            **self._shared(batch),
        )
        return mixed

    def _recur(
        self,
        batch: ForwardBatch,
        x: Tensor,
        mixed: Tensor | None,
        layer: int,
        weights: DeltaWeights[Tensor] | None = None,
        out: Tensor | None = None,
    ) -> None:
        """x is [tokens, layers from `layer` on, width]. Without `out`, it is a commit."""
        shape, tails = self.shape, batch.plans[self].tails
        tile_key, tile_dim = next_power_of_2(shape.key_dim), next_power_of_2(shape.value_dim)
        recur[len(tails), shape.value_heads, x.shape[1]](
            x=x,
            mixed=mixed,
            out=out,
            matrices=self.matrices,
            decay=self._decay,
            gain=weights.gain if weights else None,
            counters=self._counters,
            tiles=tails,
            firsts=batch.inputs.first_picks if out is None else batch.inputs.query_starts,
            counts=batch.outputs.num_sampled if out is None else batch.counts,
            positions=batch.positions,
            padded_tokens=len(x) * batch.shape.is_padded,
            first_layer=layer,
            width=x.shape[2],
            eps=weights.eps if weights else 0.0,
            TILE_TAPS=next_power_of_2(shape.taps),
            KEY_HEADS=shape.key_heads,
            HEADS=shape.value_heads,
            KEY_DIM=shape.key_dim,
            DIM=shape.value_dim,
            TILE_KEY=tile_key,
            TILE_DIM=tile_dim,
            num_warps=8 if tile_key * tile_dim > 4096 else 4,
            **self._shared(batch),
        )

    def _shared(self, batch: ForwardBatch) -> dict[str, object]:
        return {
            "windows": self.windows,
            "taps": self._taps,
            "query_starts": batch.inputs.query_starts,
            "drafts": batch.inputs.drafts,
            "slots": batch.inputs.slots,
            "save_slots": batch.save_slots,
            "LAYERS": len(self.shape.layers),
            "TAPS": self.shape.taps,
        }


def _pieces(batch: ForwardBatch, row: int) -> list[Piece]:
    """Cut all but a row's tail at its saves. So long a row is a prompt's, and starts as planned."""
    host = batch.host
    first, count, slot = int(host.query_starts[row]), int(host.planned_counts[row]), int(host.slots[row])
    saves = host.saves[first + row * batch.max_drafts :][:count]
    pieces, start = list[Piece](), 0
    for end in (*(np.flatnonzero(saves >= 0) + 1).tolist(), count):
        if count - start <= _TAIL_TOKENS:
            break
        pieces.append(Piece(first + start, end - start, slot, int(saves[end - 1])))
        start = end
    return pieces
