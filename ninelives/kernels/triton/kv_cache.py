"""The page pool, and the choice of the kernel that attends over it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.checksums import Labels
from ninelives.kernels.interface import Allocate, AttentionOptions, CacheShape
from ninelives.kernels.triton import heads
from ninelives.kernels.triton.activations import Rows
from ninelives.kernels.triton.attention import gather_pages
from ninelives.kernels.triton.attention_plans import Attention, Planner
from ninelives.kernels.triton.checksums import read_cell_labels, write_cell_checksums
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import next_power_of_2
from ninelives.specs.tuning import DECODE_ATTENTION, PREFILL_ATTENTION, Candidate, tuned_rows

_WRITTEN_BLOCK = 1024
_HASHED_HALVES = 8192  # at a time, by one program
_DECODE_ROWS, _PREFILL_ROWS = (1, 16, 64, 256), 4096  # at which attention is timed

Attend = Callable[[Tensor, Tensor, float], Tensor]
"""Takes queries [tokens, heads, head width], a layer of the pool and the scale of the scores."""


class LibraryAttention(Protocol):
    def plan(self, batch: ForwardBatch) -> Attend:
        """It may rely on the rows starting as the host has planned."""


Libraries = Mapping[str, Callable[[Device, "KvCache"], LibraryAttention]]


class KvCache:
    """`pool[layer]` is [pages, 2, page size, KV heads, head width], which FlashInfer calls NHD.

    Libraries plan on the host, from the rows' lengths. So Triton takes the steps in which drafts may have
    moved a row, and those that skip a key.
    """

    def __init__(
        self, device: Device, shape: CacheShape, allocate: Allocate | None, libraries: Libraries, default: str
    ) -> None:
        """`default` names the library that serves where no kernel has been chosen, if one does."""
        self.shape = shape
        sizes = (shape.num_layers, shape.num_pages, 2, shape.page_size, shape.num_kv_heads, shape.head_dim)
        self.pool = device.pool(allocate, *sizes, dtype=getattr(torch, shape.dtype))
        self._checksums = device.pool(allocate, shape.num_pages, shape.page_size, dtype=torch.int32)
        self._device = device
        self._planner = Planner(device, shape)
        self._name = f"{shape.num_heads} heads of {shape.head_dim} on {shape.num_kv_heads}"
        self._libraries, self._default = libraries, default
        self._opened: dict[str, LibraryAttention] = {}  # each may take a workspace

    def candidates(self, has_drafts: bool) -> Iterator[Candidate]:
        if self._default:
            return
        for name in (*(one.name for one in self._planner.long), *self._libraries):
            yield Candidate(PREFILL_ATTENTION, self._name, _PREFILL_ROWS, name)
        for rows in _DECODE_ROWS:
            for name in (
                *(one.name for one in self._planner.short),
                *(() if has_drafts else self._libraries),
            ):
                yield Candidate(DECODE_ATTENTION, self._name, rows, name)

    def plan(self, batch: ForwardBatch) -> None:
        name, host = self._chosen(batch), batch.host
        may_have_moved = batch.max_drafts and (
            batch.shape.is_decode or (host.reaches > host.planned_starts + host.planned_counts).any()
        )
        if name not in self._libraries or may_have_moved:
            self._plan_tiles(batch)
            return
        if name not in self._opened:
            self._opened[name] = self._libraries[name](self._device, self)
        batch.plans[self] = self._opened[name].plan(batch)

    def attend(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> Rows:
        pool = self.pool[layer]
        scale, skip_first = options.scale, options.skip_first
        queries = heads.store(self._device, qkv, pool, batch)
        if self in batch.plans and not skip_first:
            attend: Attend = batch.plans[self]
            return attend(queries.view(len(queries), -1, self.shape.head_dim), pool, scale).flatten(1)
        self._plan_tiles(batch)  # only a step that is not captured may still lack them
        launches = batch.plans[self._planner]
        return Attention(self._device, batch, launches, queries, pool, scale, first_key=int(skip_first))

    def store(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> None:
        heads.store(self._device, qkv, self.pool[layer], batch)

    def list_pages(self, batch: ForwardBatch, bounds: Ints) -> Tensor:
        """Lay the rows' first pages end to end, each row's between its bounds, as FlashInfer takes them."""
        table = batch.leases.page_table
        pages = self._device.empty(int(bounds[-1]), dtype=table.dtype)
        gather_pages[batch.shape.rows,](
            page_table=table,
            seats=batch.inputs.seats,
            bounds=self._device.stager.send(bounds),
            pages=pages,
            table_width=table.shape[1],
            BLOCK=_WRITTEN_BLOCK,
        )
        return pages

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        self.pool[:, :, :, first_cell:].index_fill_(1, self._device.stager.send(np.array(pages, np.int64)), 0)

    def write_checksums(self, batch: ForwardBatch) -> None:
        write_cell_checksums[batch.shape.tokens,](
            page_table=batch.leases.page_table,
            seats=batch.inputs.seats,
            token_rows=batch.inputs.token_rows,
            tokens=batch.tokens,
            positions=batch.positions,
            table_width=batch.leases.page_table.shape[1],
            **self._hashing(),
        )

    def read_labels(self, pages: Sequence[int]) -> Labels:
        stager, labels = (
            self._device.stager,
            self._device.empty(len(pages), self.shape.page_size, dtype=torch.int32),
        )
        numbers = stager.send(np.array(pages, np.int32))
        read_cell_labels[labels.numel(),](pages=numbers, labels=labels, **self._hashing())
        return stager.fetch(labels).wait()[0].view(np.uint32)

    def _hashing(self) -> dict[str, object]:
        shape, halves = self.shape, self.pool.view(torch.int16)
        width = shape.num_kv_heads * halves.shape[-1]
        block = min(next_power_of_2(width), _WRITTEN_BLOCK)
        return {
            "pool": halves,
            "sums": self._checksums,
            "num_pages": shape.num_pages,
            "LAYERS": shape.num_layers,
            "WIDTH": width,
            "PAGE": shape.page_size,
            "HEIGHT": min(next_power_of_2(2 * shape.num_layers), _HASHED_HALVES // block),
            "BLOCK": block,
            "num_warps": 8,
        }

    def _chosen(self, batch: ForwardBatch) -> str:
        operation, rows = PREFILL_ATTENTION, _PREFILL_ROWS
        if batch.shape.is_decode:
            operation, rows = DECODE_ATTENTION, min(tuned_rows(batch.shape.rows), _DECODE_ROWS[-1])
        return self._device.choices.kernel(operation, self._name, rows) or self._default

    def _plan_tiles(self, batch: ForwardBatch) -> None:
        """A decode step's tiles follow from its shape, and so are sent once."""
        if self._planner not in batch.plans:
            batch.plans[self._planner] = self._planner.plan(batch, self._chosen(batch))
