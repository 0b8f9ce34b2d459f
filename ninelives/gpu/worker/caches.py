"""The pools of one rank: one for each cache group.

A page has the same number in every attention group, unless the groups with a window have their own pages.
"""

from collections.abc import Mapping, Sequence
from typing import Generic

from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.buffers import Save
from ninelives.kernels.checksums import Labels, snapshot_label
from ninelives.kernels.interface import Allocate, CacheShape, Kernels, KvCache, StatePool, T
from ninelives.models.interface import KvLayer, StateLayer
from ninelives.specs.model import AttentionSpec, RecurrentSpec
from ninelives.specs.worker import WorkerSpec


class Caches(Generic[T]):
    """Building one reserves the memory, or raises StartupError."""

    def __init__(self, spec: WorkerSpec, kernels: Kernels[T], allocate: Allocate | None = None) -> None:
        self.page_pools: list[KvCache[T]] = []
        self.slot_pools: list[StatePool[T]] = []
        self._numbered: dict[bool, list[KvCache[T]]] = {False: [], True: []}  # by `in_window`
        layers: dict[int, KvLayer[T] | StateLayer[T]] = {}
        for group in spec.local.cache_groups:
            if isinstance(group, AttentionSpec):
                self.page_pools.append(pages := _reserve_pages(spec, group, kernels, allocate))
                self._numbered[spec.uses_window_pool(group)].append(pages)
                layers |= {layer: KvLayer(pages, index) for index, layer in enumerate(group.layers)}
            else:
                self.slot_pools.append(slots := _reserve_slots(spec, group, kernels, allocate))
                layers |= {layer: StateLayer(slots, index) for index, layer in enumerate(group.layers)}
        layers |= {layer: layers[source] for layer, source in spec.model.shared_kv}
        self.layers = [layers[layer] for layer in range(len(layers))]

    def plan(self, batch: ForwardBatch) -> None:
        for pages in self.page_pools:
            pages.plan(batch)
        for slots in self.slot_pools:
            slots.plan(batch)

    def plan_drafts(self, draft: ForwardBatch) -> None:
        self.layers[-1].pool.plan(draft)

    def commit(self, batch: ForwardBatch) -> None:
        for pool in self.slot_pools:
            pool.commit(batch)

    def zero(self, pages: Sequence[int], first_cell: int = 0, *, in_window: bool = False) -> None:
        for pool in self._numbered[in_window]:
            pool.zero(pages, first_cell)

    def checksum_cells(self, batch: ForwardBatch) -> None:
        for pool in self.page_pools:
            pool.write_checksums(batch)

    def checksum_snapshots(self, saves: Sequence[Save]) -> None:
        for pool in self.slot_pools:
            pool.write_checksums({slot: snapshot_label(position) for _, position, slot in saves})

    def page_labels(self, pages: Sequence[int], *, in_window: bool = False) -> list[Labels]:
        return [pool.read_labels(pages) for pool in self._numbered[in_window]]

    def slot_labels(self, slots: Sequence[int]) -> list[Labels]:
        return [pool.read_labels(slots) for pool in self.slot_pools]

    def initialise(self, sources: Mapping[int, int]) -> None:
        for pool in self.slot_pools:
            pool.initialise(sources)


def cache_shape_of(spec: WorkerSpec, group: AttentionSpec) -> CacheShape:
    return CacheShape(
        num_layers=len(group.layers),
        num_heads=group.num_heads,
        num_kv_heads=group.num_kv_heads,
        head_dim=group.head_dim,
        page_size=spec.page_size,
        num_pages=spec.pool_window_pages if spec.uses_window_pool(group) else spec.pool_pages,
        dtype=group.dtype or spec.dtype,
        window=group.window,
    )


def _reserve_pages(
    spec: WorkerSpec, group: AttentionSpec, kernels: Kernels[T], allocate: Allocate | None
) -> KvCache[T]:
    try:
        with kernels.guard():
            return kernels.kv_cache(cache_shape_of(spec, group), allocate)
    except MemoryError:
        size = format_bytes(spec.kv_bytes)
        raise StartupError(
            f"There is too little memory for a KV cache of {size}; lower --kv-cache-memory-bytes."
        ) from None


def _reserve_slots(
    spec: WorkerSpec, group: RecurrentSpec, kernels: Kernels[T], allocate: Allocate | None
) -> StatePool[T]:
    if spec.num_slots < 1:
        raise StartupError("A model with recurrent layers needs at least one state slot.")
    try:
        with kernels.guard():
            return kernels.state_pool(group, spec.pool_slots, spec.dtype, allocate)
    except MemoryError:
        size = format_bytes(spec.num_slots * spec.local.state_bytes(spec.dtype))
        raise StartupError(
            f"There is too little memory for {size} of recurrent state; lower --kv-cache-memory-bytes."
        ) from None
