"""The pools of one rank, and each layer's part of them."""

from collections.abc import Mapping, Sequence
from typing import Generic

from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import CacheShape, Kernels, KvCache, StatePool, T
from ninelives.models.interface import KvLayer, StateLayer
from ninelives.specs.worker import WorkerSpec


class Caches(Generic[T]):
    """Building one reserves the memory, or raises StartupError."""

    def __init__(self, spec: WorkerSpec, kernels: Kernels[T]) -> None:
        model = spec.local
        self.page_pools = [_reserve_pages(spec, kernels)]
        self.slot_pools = [_reserve_slots(spec, kernels)] if model.recurrent.layers else []
        self.layers: list[KvLayer[T] | StateLayer[T]] = []
        for layer in range(model.num_layers + model.loads_mtp):
            before = sum(other < layer for other in model.recurrent.layers)
            if layer in model.recurrent.layers:
                self.layers.append(StateLayer(self.slot_pools[0], before))
            else:
                self.layers.append(KvLayer(self.page_pools[0], layer - before))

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


def _reserve_pages(spec: WorkerSpec, kernels: Kernels[T]) -> KvCache[T]:
    model = spec.local
    shape = CacheShape(
        num_layers=model.kv_layers,
        num_heads=model.num_heads,
        num_kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        page_size=spec.page_size,
        num_pages=spec.num_pages,
        dtype=spec.dtype,
    )
    try:
        with kernels.guard():
            return kernels.kv_cache(shape)
    except MemoryError:
        size = format_bytes(spec.num_pages * spec.page_size * model.kv_bytes_per_token(spec.dtype))
        raise StartupError(
            f"There is too little memory for a KV cache of {size}; lower --kv-cache-memory-bytes."
        ) from None


def _reserve_slots(spec: WorkerSpec, kernels: Kernels[T]) -> StatePool[T]:
    if spec.num_slots < 1:
        raise StartupError("A model with recurrent layers needs at least one state slot.")
    try:
        with kernels.guard():
            return kernels.state_pool(spec.local.recurrent, spec.num_slots, spec.dtype)
    except MemoryError:
        size = format_bytes(spec.num_slots * spec.local.state_bytes(spec.dtype))
        raise StartupError(
            f"There is too little memory for {size} of recurrent state; lower --kv-cache-memory-bytes."
        ) from None
