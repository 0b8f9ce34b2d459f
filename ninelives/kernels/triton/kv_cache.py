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
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.attention import gather_pages
from ninelives.kernels.triton.attention_plans import Attention, Launch, Planner
from ninelives.kernels.triton.checksums import read_cell_labels, write_cell_checksums
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import next_power_of_2
from ninelives.specs.tuning import DECODE_ATTENTION, PREFILL_ATTENTION, Candidate, tuned_rows

_WRITTEN_BLOCK = 1024
_HASHED_HALVES = 8192  # at a time, by one program
_DECODE_ROWS, _PREFILL_ROWS = (1, 16, 64, 256), 4096  # at which attention is timed

Attend = Callable[[Tensor, Tensor, AttentionOptions], Tensor]
"""Takes queries [tokens, heads, head width], a layer of the pool and the layer's options."""


class LibraryAttention(Protocol):
    def __init__(self, device: Device, cache: "KvCache") -> None: ...

    @staticmethod
    def honours(options: AttentionOptions) -> bool: ...

    def plan(self, batch: ForwardBatch, soft_cap: float) -> Attend:
        """It may rely on the rows starting as the host has planned."""


Libraries = Mapping[str, type[LibraryAttention]]


class KvCache:
    """`pool[layer]` is [pages, 2, page size, KV heads, head width], which FlashInfer calls NHD.

    Libraries plan on the host, from the rows' lengths. So Triton takes the steps in which drafts may have
    moved a row, the layers whose options a library does not honour, and those in which a span's tokens see
    one another. A layer's options are first seen as it attends, and what they need is then planned late. That
    is never in a capture, which follows a plain pass over the same batch.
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
        traits = ", windowed" * bool(shape.window) + ", FP8" * (shape.dtype == "float8_e4m3fn")
        self._name = f"{shape.num_heads} heads of {shape.head_dim} on {shape.num_kv_heads}{traits}"
        self._libraries, self._default = libraries, default
        self._opened: dict[str, LibraryAttention] = {}  # each may take a workspace
        self._soft_caps: set[float] = set()  # of the layers that a library has served

    def candidates(self, options: AttentionOptions, has_drafts: bool) -> Iterator[Candidate]:
        libraries = [name for name, library in self._libraries.items() if library.honours(options)]
        if self._default in libraries:
            return
        for name in (*(one.name for one in self._planner.long), *libraries):
            yield Candidate(PREFILL_ATTENTION, self._name, _PREFILL_ROWS, name)
        for rows in _DECODE_ROWS:
            for name in (*(one.name for one in self._planner.short), *(() if has_drafts else libraries)):
                yield Candidate(DECODE_ATTENTION, self._name, rows, name)

    def plan(self, batch: ForwardBatch) -> None:
        name, host = self._chosen(batch), batch.host
        may_have_moved = batch.max_drafts and (
            batch.shape.is_decode or (host.reaches > host.planned_starts + host.planned_counts).any()
        )
        if name not in self._libraries or may_have_moved:
            self._plan_tiles(batch)
        else:
            batch.plans[self] = name, {cap: self._open(name).plan(batch, cap) for cap in self._soft_caps}

    def attend(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> Rows:
        device, pool = self._device, self.pool[layer]
        queries = tensor_of(device, qkv) if options.is_shared else self._store(batch, pool, qkv, options)
        if attend := self._library_plan(batch, options):
            return attend(queries.view(len(queries), -1, self.shape.head_dim), pool, options).flatten(1)
        launches = self._plan_tiles(batch)
        return Attention(device, batch, launches, queries, pool, options, window=self.shape.window)

    def store(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> None:
        self._store(batch, self.pool[layer], qkv, options)

    def table(self, batch: ForwardBatch) -> Tensor:
        table: Tensor = batch.leases.table_for(self.shape.window)
        return table

    def list_pages(self, batch: ForwardBatch, bounds: Ints, skipped: Ints) -> Tensor:
        """Lay the rows' pages end to end, each row's between its bounds, as FlashInfer takes them.

        In a window, the first `skipped` of each row are left out.
        """
        table, send = self.table(batch), self._device.stager.send
        pages = self._device.empty(int(bounds[-1]), dtype=table.dtype)
        gather_pages[batch.shape.rows,](
            page_table=table,
            seats=batch.inputs.seats,
            bounds=send(bounds),
            skipped=send(skipped) if self.shape.window else None,
            pages=pages,
            table_width=table.shape[1],
            BLOCK=_WRITTEN_BLOCK,
        )
        return pages

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        numbers = self._device.stager.send(np.array(pages, np.int64))
        self._words()[:, :, :, first_cell:].index_fill_(1, numbers, 0)

    def write_checksums(self, batch: ForwardBatch) -> None:
        table = self.table(batch)
        write_cell_checksums[batch.shape.tokens,](
            page_table=table,
            seats=batch.inputs.seats,
            token_rows=batch.inputs.token_rows,
            tokens=batch.tokens,
            positions=batch.positions,
            table_width=table.shape[1],
            **self._hashing(),
        )

    def read_labels(self, pages: Sequence[int]) -> Labels:
        stager = self._device.stager
        labels = self._device.empty(len(pages), self.shape.page_size, dtype=torch.int32)
        numbers = stager.send(np.array(pages, np.int32))
        read_cell_labels[labels.numel(),](pages=numbers, labels=labels, **self._hashing())
        return stager.fetch(labels).wait()[0].view(np.uint32)

    def _store(self, batch: ForwardBatch, pool: Tensor, qkv: Rows, options: AttentionOptions) -> Tensor:
        return heads.store(self._device, qkv, pool, batch, self.table(batch), options)

    def _words(self) -> Tensor:
        """Return the pool with each key and each value as 16-bit integers, or as bytes if those are odd."""
        cells = self.pool.flatten(4)
        return cells.view(torch.uint8 if cells.shape[4] * cells.itemsize % 2 else torch.int16)

    def _hashing(self) -> dict[str, object]:
        shape, halves = self.shape, self._words()
        width = halves.shape[4]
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

    def _open(self, name: str) -> LibraryAttention:
        if name not in self._opened:
            self._opened[name] = self._libraries[name](self._device, self)
        return self._opened[name]

    def _library_plan(self, batch: ForwardBatch, options: AttentionOptions) -> Attend | None:
        if self not in batch.plans or options.visible_ends(batch) is not None:
            return None
        name, by_cap = batch.plans[self]
        if not self._libraries[name].honours(options):
            return None
        if options.soft_cap not in by_cap:
            by_cap[options.soft_cap] = self._open(name).plan(batch, options.soft_cap)
            self._soft_caps.add(options.soft_cap)
        attend: Attend = by_cap[options.soft_cap]
        return attend

    def _plan_tiles(self, batch: ForwardBatch) -> list[Launch]:
        """A decode step's tiles follow from its shape, and so are sent once."""
        if self._planner not in batch.plans:
            batch.plans[self._planner] = self._planner.plan(batch, self._chosen(batch))
        launches: list[Launch] = batch.plans[self._planner]
        return launches
