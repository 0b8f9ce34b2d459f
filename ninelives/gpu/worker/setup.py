"""Opens a backend, reserves the caches and the batch's arrays on it, and loads the model."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic

from msgspec.structs import replace

from ninelives import machine
from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.gpu.vault import Vaults
from ninelives.gpu.worker.adapters import Adapters
from ninelives.gpu.worker.caches import Caches
from ninelives.gpu.worker.kept_pools import KeptPools
from ninelives.gpu.worker.kept_weights import KeptWeights, NewWeights
from ninelives.gpu.worker.loading import inherit_model, load_model, warm_up_collectives
from ninelives.gpu.worker.offloading import offload, restore
from ninelives.kernels import open_chosen, open_mapper
from ninelives.kernels.buffers import BatchBuffers, BatchLimits
from ninelives.kernels.interface import Kernels, T
from ninelives.messages.workers import PoolsOrigin
from ninelives.models.interface import Model
from ninelives.models.manifest import weight_bytes
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

MEMORY_WAIT_S = 60.0
MEMORY_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class LoadedModel(Generic[T]):
    """All that is on the device."""

    kernels: Kernels[T]
    model: Model[T]
    caches: Caches[T]
    buffers: BatchBuffers
    logits_rows: int  # held at a time
    fingerprints: dict[str, int]
    memory: PoolsOrigin
    adapters: Adapters[T] | None = None

    def slices(self, count: int) -> Iterator[slice]:
        """Cut picks into runs whose logits fit the memory that is set aside for them."""
        size = self.logits_rows
        return (slice(first, min(first + size, count)) for first in range(0, count, size))


def set_up(spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> LoadedModel[Any]:
    """Raises StartupError."""
    vaults = Vaults.inherit() if spec.device.outlives else None
    if vaults is None:
        free_bytes = _free_bytes(spec)
        return assemble(spec, _open_kernels(spec), on_progress, free_bytes)
    with closing(vaults):
        return _assemble_in(vaults, spec, on_progress)


def _open_kernels(spec: WorkerSpec) -> Kernels[Any]:
    kernels = open_chosen(spec)
    warm_up_collectives(spec, kernels)
    return kernels


def _assemble_in(
    vaults: Vaults, spec: WorkerSpec, on_progress: Callable[[int, int], None]
) -> LoadedModel[Any]:
    """Load into memory that outlives the worker, or take over what an earlier worker left there."""
    free_bytes = _free_bytes(spec) if vaults.weights.is_empty else 0
    kernels = _open_kernels(spec)
    mapper, buffers = open_mapper(spec), _reserve_buffers(spec, kernels)
    adapters = Adapters(spec, spec.lora, kernels) if spec.lora else None
    lora = adapters.layers if adapters else None
    if vaults.offloaded:
        restore(vaults.weights, vaults.offloaded, mapper)
    # The weights come first, because packing them takes room on the device that the pools will fill.
    with vaults.weights.locked() as deposits:
        fingerprints: dict[str, int] = {}
        if deposits:
            kept = KeptWeights.attach(kernels, mapper, deposits)
            model = inherit_model(_for_loading(spec), kernels, kept, lora)
            fingerprints = kept.once(dict)  # the journal's last entry
        else:
            new = NewWeights(kernels, mapper, weight_bytes(spec.model, spec.share))
            model = load_model(
                _for_loading(spec),
                kernels,
                on_progress,
                free_bytes,
                journal=new,
                fingerprints=fingerprints,
                lora=lora,
            )
            new.once(lambda: fingerprints)
            new.deposit(vaults.weights)
    if vaults.offloaded and spec.offloads:
        offload(vaults.weights, vaults.offloaded, mapper)
    with vaults.pools.locked() as deposits:
        pools = KeptPools(mapper, deposits)
        caches = Caches(spec, kernels, pools.allocate)
        pools.deposit(vaults.pools)
    memory: PoolsOrigin = "inherited" if pools.is_inherited else "kept"
    return LoadedModel(kernels, model, caches, buffers, _logits_rows(spec), fingerprints, memory, adapters)


def assemble(
    spec: WorkerSpec,
    kernels: Kernels[Any],
    on_progress: Callable[[int, int], None],
    free_bytes: int,
    *,
    alone: bool = False,
) -> LoadedModel[Any]:
    """Load into the worker's own memory. The pools come first, because they fail sooner."""
    caches, buffers = Caches(spec, kernels), _reserve_buffers(spec, kernels)
    fingerprints: dict[str, int] = {}
    adapters = Adapters(spec, spec.lora, kernels) if spec.lora else None
    lora = adapters.layers if adapters else None
    model = load_model(
        _for_loading(spec),
        kernels,
        on_progress,
        free_bytes,
        alone=alone,
        fingerprints=fingerprints,
        lora=lora,
    )
    return LoadedModel(kernels, model, caches, buffers, _logits_rows(spec), fingerprints, "own", adapters)


def assemble_alone(spec: WorkerSpec, kernels: Kernels[Any]) -> LoadedModel[Any]:
    """Load one rank without its peers, and with no limit on memory, so that it can be checked or measured."""
    return assemble(spec, kernels, lambda done, total: None, sys.maxsize, alone=True)


def _for_loading(spec: WorkerSpec) -> WorkerSpec:
    """The rope table is sized by the model's length, so that is cut down to the worker's."""
    return replace(spec, model=replace(spec.model, max_length=spec.max_length))


def _logits_rows(spec: WorkerSpec) -> int:
    rows = max(1, spec.device.logits_bytes // (4 * spec.model.vocab_size))
    return rows - rows % 4 or rows  # slices stay aligned


def _free_bytes(spec: WorkerSpec) -> int:
    return _await_gpu(spec) if is_on_cuda(spec.kernels) else machine.available_bytes()


def _reserve_buffers(spec: WorkerSpec, kernels: Kernels[Any]) -> BatchBuffers:
    limits = BatchLimits(
        seats=spec.device.max_leases,
        tokens=spec.max_batch_tokens,
        length=spec.max_length,
        page_size=spec.page_size,
        vocab_size=spec.model.vocab_size,
        drafts=spec.max_drafts,
        logprobs=spec.max_logprobs,
        has_saves=bool(spec.model.recurrent.layers),
        has_window_table=spec.num_window_pages > 0,
        has_rope_axes=bool(spec.model.vision and spec.model.vision.rope_axes),
    )
    if spec.model.is_encoder:  # it keeps nothing from step to step
        limits = BatchLimits(seats=1, tokens=1, length=1, page_size=1, vocab_size=1)
    try:
        with kernels.guard():
            return BatchBuffers(kernels, limits)
    except MemoryError:
        raise StartupError(
            f"There is too little memory for the logs and the sampling state of {limits.seats} requests; "
            "lower --max-num-seqs or --max-model-len."
        ) from None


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
