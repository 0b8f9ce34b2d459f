"""The pools of one rank: one for each cache group. The groups that keep pages number them alike."""

from collections.abc import Mapping, Sequence
from typing import Generic

from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import CacheShape, Kernels, KvCache, StatePool, T
from ninelives.models.interface import KvLayer, StateLayer
from ninelives.specs.model import AttentionSpec, RecurrentSpec
from ninelives.specs.worker import WorkerSpec


class Caches(Generic[T]):
    """Building one reserves the memory, or raises StartupError."""

    def __init__(self, spec: WorkerSpec, kernels: Kernels[T]) -> None:
        self.page_pools: list[KvCache[T]] = []
        self.slot_pools: list[StatePool[T]] = []
        layers: dict[int, KvLayer[T] | StateLayer[T]] = {}
        for group in spec.local.cache_groups:
            if isinstance(group, AttentionSpec):
                self.page_pools.append(pages := _reserve_pages(spec, group, kernels))
                layers |= {layer: KvLayer(pages, index) for index, layer in enumerate(group.layers)}
            else:
                self.slot_pools.append(slots := _reserve_slots(spec, group, kernels))
                layers |= {layer: StateLayer(slots, index) for index, layer in enumerate(group.layers)}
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

    def zero(self, pages: Sequence[int]) -> None:
        for pool in self.page_pools:
            pool.zero(pages)

    def initialise(self, sources: Mapping[int, int]) -> None:
        for pool in self.slot_pools:
            pool.initialise(sources)


def _reserve_pages(spec: WorkerSpec, group: AttentionSpec, kernels: Kernels[T]) -> KvCache[T]:
    shape = CacheShape(
        num_layers=len(group.layers),
        num_heads=group.num_heads,
        num_kv_heads=group.num_kv_heads,
        head_dim=group.head_dim,
        page_size=spec.page_size,
        num_pages=spec.num_pages,
        dtype=group.dtype or spec.dtype,
    )
    try:
        with kernels.guard():
            return kernels.kv_cache(shape)
    except MemoryError:
        size = format_bytes(spec.num_pages * spec.page_size * spec.local.kv_bytes_per_token(spec.dtype))
        raise StartupError(
            f"There is too little memory for a KV cache of {size}; lower --kv-cache-memory-bytes."
        ) from None


def _reserve_slots(spec: WorkerSpec, group: RecurrentSpec, kernels: Kernels[T]) -> StatePool[T]:
    if spec.num_slots < 1:
        raise StartupError("A model with recurrent layers needs at least one state slot.")
    try:
        with kernels.guard():
            return kernels.state_pool(group, spec.num_slots, spec.dtype)
    except MemoryError:
        size = format_bytes(spec.num_slots * spec.local.state_bytes(spec.dtype))
        raise StartupError(
            f"There is too little memory for {size} of recurrent state; lower --kv-cache-memory-bytes."
        ) from None
