"""Opens a backend, reserves the pools on it, loads the model, and captures its graphs."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, cast

import numpy as np

from ninelives import machine
from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_chosen
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.interface import CacheShape, Kernels, KvCache, Span, StatePool, T
from ninelives.models.interface import Batch, Model, Pools
from ninelives.specs.device import DeviceSpec, is_on_cuda
from ninelives.specs.worker import WorkerSpec

if TYPE_CHECKING:
    from ninelives.gpu.worker.graphs import Graphs

WARMING_TOKENS = 256
MEMORY_WAIT_S = 60.0
MEMORY_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class LoadedModel(Generic[T]):
    """All that is on the device."""

    kernels: Kernels[T]
    model: Model[T]
    pools: Pools[T]
    logits_bytes: int = DeviceSpec().logits_bytes


def set_up(spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> LoadedModel[Any]:
    """Raises StartupError."""
    free_bytes = _await_gpu(spec) if is_on_cuda(spec.kernels) else machine.available_bytes()
    loaded = assemble(spec, open_chosen(spec), on_progress, free_bytes)
    if is_on_cuda(spec.kernels):
        _prefill_once(spec, loaded)
    if spec.kernels == "cpu" and spec.ranks == 1 and not spec.device.replaced:
        from ninelives.gpu.worker.replayed import Replayed

        return replace(loaded, model=Replayed(loaded.model, cast(Any, loaded.kernels)))
    return replace(loaded, model=_captured(spec, loaded)) if spec.device.graph_sizes else loaded


def assemble(
    spec: WorkerSpec,
    kernels: Kernels[Any],
    on_progress: Callable[[int, int], None],
    free_bytes: int,
    *,
    alone: bool = False,
) -> LoadedModel[Any]:
    """The pools come first, because they fail sooner."""
    pools = Pools(_reserve_cache(spec, kernels), _reserve_states(spec, kernels))
    model = load_model(spec, kernels, on_progress, free_bytes, alone=alone)
    return LoadedModel(kernels, model, pools, spec.device.logits_bytes)


def open_graphs(spec: WorkerSpec, loaded: LoadedModel[Any]) -> "Graphs":
    """Return the model with no graph yet. Triton's interpreter has nothing to capture, and only pads."""
    from ninelives.gpu.worker.graphs import Graphs
    from ninelives.kernels import cuda

    capture = cuda.Capturer() if is_on_cuda(spec.kernels) else lambda forward: forward
    return Graphs(spec, loaded.kernels, loaded.model, loaded.pools, capture)


def _prefill_once(spec: WorkerSpec, loaded: LoadedModel[Any]) -> None:
    """Libraries import and tune at their first long span, which the first request should not wait for."""
    count = min(WARMING_TOKENS, spec.max_step_tokens, spec.max_length, spec.num_pages * spec.page_size)
    span = Span(0, count, np.arange(-(-count // spec.page_size)), 0 if spec.num_slots else -1)
    with loaded.kernels.guard():
        batch = Batch(loaded.kernels.ids(np.zeros(count, np.int64)), np.arange(count), [span])
        loaded.kernels.finite(loaded.model.stage(batch, loaded.pools)())()


def _captured(spec: WorkerSpec, loaded: LoadedModel[Any]) -> Model[Any]:
    """The self-check has tried these shapes, so what fails here is due to the real weights or the peers."""
    graphs = open_graphs(spec, loaded)
    for size in reversed(spec.device.graph_sizes):
        for padding in graphs.paddings(size):
            try:
                with loaded.kernels.guard():
                    graphs.add(padding)
            except (RuntimeError, MemoryError, Disagreement) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                failure = f"The graph of {size} tokens failed its check: {reason}"
                if spec.device.is_named:
                    raise StartupError(f"{failure}; use --enforce-eager.") from None
                logging.getLogger("ninelives").warning("%s; such steps run without one.", failure)
    return graphs


def _await_gpu(spec: WorkerSpec) -> int:
    """Return the GPU's free bytes once they are enough. The driver frees a dead worker's in its own time."""
    from ninelives.kernels import cuda

    due, needed = time.monotonic() + MEMORY_WAIT_S, spec.device.planned_bytes
    while (free := cuda.free_and_total(spec.device_index)[0]) <= needed:
        if time.monotonic() > due:
            raise StartupError(
                f"GPU {spec.device_index} has {format_bytes(free)} free, and the weights and the cache take "
                f"{format_bytes(needed)}; end the other processes on it, or lower --gpu-memory-utilization."
            )
        time.sleep(MEMORY_POLL_S)
    return free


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
