"""Opens a backend, reserves the pools on it, and loads the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.gpu.kernels import machine, open_kernels
from ninelives.gpu.kernels.interface import CacheShape, Kernels, KvCache, StatePool, T
from ninelives.gpu.models.interface import Model, Pools
from ninelives.gpu.worker.loading import load_model
from ninelives.specs.worker import WorkerSpec


@dataclass(frozen=True, slots=True)
class Rig(Generic[T]):
    """All that is on the device."""

    kernels: Kernels[T]
    model: Model[T]
    pools: Pools[T]


def set_up(spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> Rig[Any]:
    """Raises StartupError. The pools come first, because they fail sooner."""
    kernels = open_kernels(spec.kernels, spec.dtype, spec.device_index)
    pools = Pools(_reserve_cache(spec, kernels), _reserve_states(spec, kernels))
    return Rig(kernels, load_model(spec, kernels, on_progress, machine.available_bytes()), pools)


def _reserve_cache(spec: WorkerSpec, kernels: Kernels[Any]) -> KvCache[Any]:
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


def _reserve_states(spec: WorkerSpec, kernels: Kernels[Any]) -> StatePool[Any]:
    if spec.local.recurrent.layers and spec.num_slots < 1:
        raise StartupError("A model with recurrent layers needs at least one state slot.")
    try:
        with kernels.guard():
            return kernels.state_pool(spec.local.recurrent, spec.num_slots, spec.dtype)
    except MemoryError:
        size = format_bytes(spec.num_slots * spec.local.state_bytes(spec.dtype))
        raise StartupError(
            f"There is too little memory for {size} of recurrent state; lower --kv-cache-memory-bytes."
        ) from None
