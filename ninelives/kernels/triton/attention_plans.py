"""Cuts a step's rows into the tiles of the attention kernel, and launches it on them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, Ints, split_rows, tile_counts
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.triton.activations import Quantisable, Rows, optional_source_of
from ninelives.kernels.triton.attention import LOG2_E, STRIPE_BLOCKS, attend_tiles
from ninelives.kernels.triton.device import COUNTERS, Device
from ninelives.kernels.triton.language import LEAST_TILE, next_power_of_2
from ninelives.specs.device import FP8_CAPABILITY
from ninelives.specs.limits import WIDE_HEAD
from ninelives.specs.rounding import cdiv

_SHORT_TOKENS = 16  # a row of no more has too few tiles to fill the chip, so its splits get a program each
_LEAST_SPLITS, _MOST_SPLITS = 4, 32  # even in a full batch, one long context must not run alone
_FIXED_SPLITS = 16  # under --deterministic
_PARTS_BYTES = 128 << 20  # of one launch beside a prompt; a decode step's are in the memory profile


class Tiling(NamedTuple):
    keys: int
    warps: int
    stages: int
    height: int = 0  # 0 for the least that holds a short row
    programs: int = 0  # that the splits of short rows should give each processor

    @property
    def name(self) -> str:
        tile = f"{self.height} x {self.keys}" if self.height else f"{self.keys} keys"
        load = f", {self.programs} programs a processor" if self.programs else ""
        return f"triton {tile}, {self.warps} warps, {self.stages} stages{load}"


class Launch(NamedTuple):
    tiling: Tiling
    tiles: Tensor
    tokens: int  # of a tile
    splits: int
    is_short: bool


class Planner:
    """Its lists of tilings begin with the default."""

    def __init__(self, device: Device, shape: CacheShape) -> None:
        self._device = device
        self._kv_heads, self._group = shape.num_kv_heads, shape.num_heads // shape.num_kv_heads
        self._dim, self._window = next_power_of_2(shape.head_dim, LEAST_TILE), shape.window
        self._is_roomy = device.chip.has_large_shared_memory
        self.long, self.short = (self._wide_tilings if self._dim > WIDE_HEAD else self._tilings)()

    def _tilings(self) -> tuple[list[Tiling], list[Tiling]]:
        device, dim, is_narrow = self._device, self._dim, self._device.dtype.itemsize == 2
        keys = min(max((16 << 10) // (dim * device.dtype.itemsize), LEAST_TILE), 64)  # as many as make 16 KiB
        stages = 3 if self._is_roomy else 2
        # A tile's fp32 sums must fit the registers.
        height = max((128 if dim <= 128 else 64) if is_narrow else 32, next_power_of_2(self._group))
        low = min(max(64, next_power_of_2(self._group)), height)  # the least that Hopper's `wgmma` takes
        if device.is_deterministic:  # another tile would sum a row's weights in another order
            both = [Tiling(keys, 4 if dim <= 128 else 8, each, low) for each in (stages, stages - 1)]
            return both, both
        long = [Tiling(keys, 8, stages, height), Tiling(keys, 4, stages, low)]
        short = [
            Tiling(keys, 4, stages, programs=4),
            Tiling(keys, 4, 2, programs=8),
            Tiling(keys, 4, stages, programs=2),
        ]
        if self._is_roomy:
            long.append(Tiling(2 * keys, 8, 2, height))
            short.append(Tiling(2 * keys, 4, 2, programs=2))
        return long, list(dict.fromkeys(short))

    def _wide_tilings(self) -> tuple[list[Tiling], list[Tiling]]:
        """The sums of 64 such queries would fill half the registers, or all of Blackwell's tensor memory."""
        device, is_narrow = self._device, self._device.dtype.itemsize == 2
        height = 2 * LEAST_TILE if is_narrow else LEAST_TILE
        keys, stages = (height, 2) if self._is_roomy else (LEAST_TILE, 1 + is_narrow)
        long = [Tiling(keys, 8, stages, height)]
        if device.is_deterministic:
            return long, long
        return long, [Tiling(keys, 8, stages, programs=programs) for programs in (2, 4)]

    def plan(self, batch: ForwardBatch, chosen: str) -> list[Launch]:
        """The short rows beside a prompt take the default tiling, so that they need no other kernel."""
        counts = tile_counts(batch)
        if batch.shape.is_decode:
            return self._cut_short(counts, _named(self.short, chosen), batch.shape.longest, math.inf)
        is_short, long = counts <= _SHORT_TOKENS, _named(self.long, chosen)
        tokens, splits = long.height // self._group, self._splits(long, 1)
        tiles = split_rows(counts * ~is_short, tokens)[::-1]  # those with most keys start first
        launches = (
            [Launch(long, self._device.stager.send(tiles), tokens, splits, False)] if len(tiles) else []
        )
        # Every tile of a launch has room for its longest row, so rows of one token are launched apart.
        for is_own in (counts == 1, is_short & (counts > 1)):
            launches += self._cut_short(counts * is_own, self.short[0], _SHORT_TOKENS, _PARTS_BYTES)
        return launches

    def _cut_short(self, counts: Ints, tiling: Tiling, longest: int, room_bytes: float) -> list[Launch]:
        if not counts.any():
            return []
        device, group = self._device, self._group
        tallest = min(2 * LEAST_TILE, self.long[0].height)
        height = tiling.height or max(
            min(next_power_of_2(longest * group, LEAST_TILE), tallest), next_power_of_2(group)
        )
        tokens = min(height // group, int(counts.max()))
        tiles = split_rows(counts, tokens)
        wanted = cdiv(tiling.programs * device.chip.processors, len(tiles) * self._kv_heads)
        splits = self._splits(tiling, min(max(wanted, _LEAST_SPLITS), _MOST_SPLITS))
        tile_bytes = 4 * self._kv_heads * tokens * group * splits * (self._dim + 4)
        most = int(max(min(COUNTERS // self._kv_heads, room_bytes / tile_bytes), 1))
        return [
            Launch(
                tiling._replace(height=height),
                device.stager.send(tiles[at : at + most]),
                tokens,
                splits,
                True,
            )
            for at in range(0, len(tiles), most)
        ]

    def _splits(self, tiling: Tiling, wanted: int) -> int:
        """There are no more than the stripes that one token's window can touch."""
        splits = _FIXED_SPLITS if self._device.is_deterministic else wanted
        stripes = 1 + cdiv(self._window - 1, tiling.keys * STRIPE_BLOCKS)
        return min(splits, stripes) if self._window else splits


def _named(tilings: list[Tiling], name: str) -> Tiling:
    return next((one for one in tilings if one.name == name), tilings[0])


class Attention(Quantisable):
    """Attention over keys and values that have been stored, to which a gate may still be added."""

    def __init__(
        self,
        device: Device,
        batch: ForwardBatch,
        launches: list[Launch],
        queries: Tensor,
        pool: Tensor,
        options: AttentionOptions,
        *,
        window: int,
        gates: Rows | None = None,
    ) -> None:
        super().__init__(device, len(queries), queries.shape[1], run=pool.shape[-1])
        self._batch, self._launches, self._queries, self._pool = batch, launches, queries, pool
        self._options, self._window = options, window
        self._gates, self._gate_columns = optional_source_of(device, gates)

    def gated(self, gates: Rows) -> "Attention | None":
        """Return this times the sigmoid of the gates, if the same launch can still do that."""
        if not self.is_pending or self._gates is not None or gates.shape[1] != self.shape[1]:
            return None
        return Attention(
            device=self._device,
            batch=self._batch,
            launches=self._launches,
            queries=self._queries,
            pool=self._pool,
            options=self._options,
            window=self._window,
            gates=gates,
        )

    def _launch(self, outputs: dict[str, Any]) -> None:
        device, batch, (_, _, page_size, kv_heads, dim) = self._device, self._batch, self._pool.shape
        table, maths = batch.leases.table_for(self._window), self._maths()
        group, tile_dim = self.shape[1] // (kv_heads * dim), next_power_of_2(dim, LEAST_TILE)
        for tiling, tiles, tokens, splits, is_short in self._launches:
            sizes = (len(tiles) * kv_heads * tokens * group, splits, tile_dim + 4)
            attend_tiles[len(tiles), kv_heads, splits if is_short else 1](
                queries=self._queries,
                tiles=tiles,
                query_starts=batch.inputs.query_starts,
                starts=batch.outputs.starts,
                counts=batch.counts,
                positions=batch.positions,
                seats=batch.inputs.seats,
                page_table=table,
                gates=self._gates,
                gate_columns=self._gate_columns,
                parts=device.empty(*sizes, dtype=torch.float32) if is_short else None,
                counters=device.counters,
                table_width=table.shape[1],
                gate_stride=0 if self._gates is None else self._gates.shape[1],
                tile_tokens=tokens,
                padded_tokens=len(self) * batch.shape.is_padded,
                splits=splits,
                KV_HEADS=kv_heads,
                GROUP=group,
                DIM=dim,
                PAGE=page_size,
                HEIGHT=tiling.height,
                KEYS=tiling.keys,
                TILE_DIM=tile_dim,
                FOLDS=splits > 1 and not is_short,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                **maths,
                **outputs,
            )

    def _maths(self) -> dict[str, Any]:
        """The kernel is compiled without the part for an argument that is None."""
        options, pool, is_fp8 = self._options, self._pool, self._pool.dtype == torch.float8_e4m3fn
        scale, cap = options.scale * (options.k_scale if is_fp8 else 1), options.soft_cap
        is_bytes = is_fp8 and self._device.chip.capability < FP8_CAPABILITY
        ends = options.visible_ends(self._batch)
        if ends is None and options.is_bidirectional:
            ends = self._batch.positions  # these show no later token, and need no other kernel
        return {
            "visible_ends": ends,
            "pool": pool.view(torch.uint8) if is_bytes else pool,
            "first_key": int(options.skip_first),
            "window": self._window or None,
            "sinks": options.sinks,
            "scale": scale / cap if cap else scale * LOG2_E,
            "cap": cap * LOG2_E if cap else None,
            "v_scale": float(options.v_scale) if is_fp8 else None,
        }
