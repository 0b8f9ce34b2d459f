"""Turns settings into a deployment, or refuses them, before any weight is loaded."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ninelives.config.settings import EngineSettings, read_settings
from ninelives.errors import StartupError
from ninelives.specs.capacity import Capacity
from ninelives.specs.model import Dtype, ModelSpec
from ninelives.specs.worker import Backend, WorkerSpec

GIB = 1 << 30
DEFAULT_KV_BYTES = 4 * GIB
PROCESS_BYTES = GIB  # the worker and its spare, apart from weights and caches
DEFAULT_STEP_TIMEOUT_S = 300.0
STEP_TIMEOUT_VARIABLE = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"

_DTYPES: dict[str, Dtype] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """What will run, with nothing left to decide."""

    model: str
    settings: EngineSettings
    worker: WorkerSpec
    capacity: Capacity
    step_timeout_s: float
    notices: list[str]  # each default that had to move, and why

    @property
    def names(self) -> tuple[str, ...]:
        return self.settings.served_model_name or (self.model,)


def choose_kernels(settings: EngineSettings) -> Backend:
    match settings.kernels:
        case "auto" | "cpu":
            return "cpu"
        case "reference":
            return "reference"
    raise StartupError(f"The {settings.kernels} kernels are not built yet; use cpu or reference.")


def resolve(
    model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, spare_bytes: int
) -> Deployment:
    """`spare_bytes` is the memory that the weights leave free."""
    dtype = _DTYPES.get(settings.dtype, spec.stored_dtype)
    max_length = settings.max_model_len or spec.max_length
    if not 2 <= max_length <= spec.max_length:
        raise StartupError(f"--max-model-len is {max_length}; this model takes 2 to {spec.max_length}.")
    page_bytes = settings.block_size * spec.kv_bytes_per_token(dtype)
    capacity = _size_pool(settings, max_length, page_bytes, spare_bytes)
    notices = []
    if (peak := capacity.peak_pages(max_length)) > capacity.num_pages:
        shortfall = f"{max_length} tokens need {peak} KV pages and the cache has {capacity.num_pages}"
        if settings.max_model_len:
            raise StartupError(
                f"{shortfall}; lower --max-model-len to {capacity.longest_log} "
                f"or raise --kv-cache-memory-bytes to {peak * page_bytes}."
            )
        max_length = capacity.longest_log
        notices.append(f"--max-model-len is lowered to {max_length}, because {shortfall}.")
    worker = WorkerSpec(
        folder=str(folder),
        model=spec,
        kernels=choose_kernels(settings),
        dtype=dtype,
        page_size=capacity.page_size,
        num_pages=capacity.num_pages,
        max_length=max_length,
        max_step_tokens=min(settings.max_num_batched_tokens, capacity.longest_log),
    )
    return Deployment(
        model=model,
        settings=settings,
        worker=worker,
        capacity=capacity,
        step_timeout_s=_step_timeout_s(settings),
        notices=notices,
    )


def spare_memory_bytes(weight_bytes: int) -> int:
    """What is left for caches, by the machine's count and by the container's."""
    available: int = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            allowed = int(Path("/sys/fs/cgroup", limit).read_text())
            available = min(available, allowed - psutil.Process().memory_info().rss)
    if available < weight_bytes + PROCESS_BYTES:
        raise StartupError(
            f"The weights and workers take {(weight_bytes + PROCESS_BYTES) / GIB:.1f} GiB, "
            f"but only {available / GIB:.1f} GiB of memory is available."
        )
    return available - weight_bytes - PROCESS_BYTES


def _size_pool(settings: EngineSettings, max_length: int, page_bytes: int, spare_bytes: int) -> Capacity:
    one_page = Capacity(page_size=settings.block_size, num_pages=1)
    if settings.num_gpu_blocks_override:
        pages = settings.num_gpu_blocks_override
    elif settings.kv_cache_memory_bytes:
        pages = settings.kv_cache_memory_bytes // page_bytes
    else:
        peak = one_page.peak_pages(max_length)
        pages = min(DEFAULT_KV_BYTES, spare_bytes // 2) // page_bytes
        pages = min(pages, peak * max(settings.max_num_seqs, 16))  # some room for prefixes, at the least
        if settings.max_model_len:  # a default gives way to what the user set
            pages = max(pages, min(peak, spare_bytes // page_bytes))
    if pages < 1:
        raise StartupError(f"One KV page takes {page_bytes} bytes; set --kv-cache-memory-bytes to more.")
    if pages * page_bytes > spare_bytes:
        raise StartupError(
            f"A KV cache of {pages} pages takes {pages * page_bytes / GIB:.1f} GiB, but the weights leave "
            f"{spare_bytes / GIB:.1f} GiB of memory; use at most {spare_bytes // page_bytes} pages."
        )
    return msgspec.structs.replace(one_page, num_pages=pages)


def _step_timeout_s(settings: EngineSettings) -> float:
    text = os.environ.get(STEP_TIMEOUT_VARIABLE)
    if text and not settings.step_timeout:
        try:
            settings = read_settings(EngineSettings, {"step_timeout": float(text)})
        except (ValueError, StartupError):
            raise StartupError(
                f"{STEP_TIMEOUT_VARIABLE} is {text!r}; use a positive number of seconds."
            ) from None
    return settings.step_timeout or DEFAULT_STEP_TIMEOUT_S
