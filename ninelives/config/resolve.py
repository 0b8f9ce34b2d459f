"""Turns settings into a deployment, or refuses them, before any weight is loaded."""

import os
from pathlib import Path

import msgspec

from ninelives.config.backend import choose_kernels, default_step_tokens, fit_to_backend
from ninelives.config.declarations import read_settings
from ninelives.config.files import override_notices
from ninelives.config.findings import Findings
from ninelives.config.loader import resolve_load_threads
from ninelives.config.lora import max_host_adapters, resolve_lora
from ninelives.config.media import resolve_media, tower_for
from ninelives.config.memory import Memory, format_bytes
from ninelives.config.model_impl import check_model_code, without_graphs
from ninelives.config.pooling import check_pooling
from ninelives.config.pools import Sizes, encoder_capacity, max_replicas, size_pools
from ninelives.config.ranks import count_neighbours, resolve_ranks
from ninelives.config.settings import (
    DEFAULT_STEP_TIMEOUT_S,
    EngineSettings,
)
from ninelives.config.speculation import resolve_speculation
from ninelives.config.vision import vision_bytes
from ninelives.errors import StartupError
from ninelives.models.lora import adapter_bytes, slots_bytes
from ninelives.models.manifest import weight_bytes
from ninelives.specs.capacity import Capacity
from ninelives.specs.device import CUDA_BACKENDS, is_on_cuda
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.lora import LoraSpec
from ninelives.specs.media import MediaSpec
from ninelives.specs.model import Dtype, ModelSpec
from ninelives.specs.sharding import share_out
from ninelives.specs.worker import MAX_START_S, WorkerSpec
from ninelives.weights.formats import load_time_formats

ENCODER_STEP_TOKENS = 1024  # no stream waits for its steps, and whole inputs must fill them
MAX_HYBRID_PAGE_SIZE = 64  # snapshots stand at the ends of pages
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
    sizes: Sizes
    max_running: int
    step_timeout_s: float  # the longest wait for a step
    is_step_timeout_fixed: bool  # otherwise a wait follows what such steps have taken
    max_replicas: int  # the most that the memory has room for, as far as is known
    notices: list[str]  # each default that had to move, and why
    media: MediaSpec | None = None  # None if only text is served
    fingerprint: str = ""  # of the first weights; known once the files are all there

    @property
    def names(self) -> tuple[str, ...]:
        return self.settings.served_model_name or (self.model,)


def resolve(
    model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, memory: Memory
) -> Deployment:
    """Raises one StartupError with a sentence for each setting that cannot work."""
    findings = Findings(notices=override_notices(folder, settings))
    check_pooling(spec, settings, findings)
    speculation = resolve_speculation(settings.speculative_config, spec, findings)
    loads_mtp = speculation is not None and speculation.method == "mtp"
    spec = msgspec.structs.replace(
        spec,
        loads_mtp=loads_mtp,
        load_as=_load_as(spec, settings, findings),
        has_int8_tables=settings.quantization == "int4" and choose_kernels(settings) not in CUDA_BACKENDS,
        kv_dtype=None if settings.kv_cache_dtype == "auto" else "float8_e4m3fn",
    )
    max_length = _asked_length(spec, settings, findings)
    media = resolve_media(folder, None if settings.language_model_only else spec.vision, settings, findings)
    spec = msgspec.structs.replace(spec, vision=tower_for(media, max_length))
    load_threads = resolve_load_threads(settings.model_loader_extra_config, findings)
    asked_timeout_s = _step_timeout_s(settings, findings)
    step_timeout_s = asked_timeout_s or DEFAULT_STEP_TIMEOUT_S
    _check_page_size(spec, settings, findings)
    check_model_code(spec, settings, findings)
    by_expert = resolve_ranks(spec, settings, findings)
    if by_expert is None:
        raise findings.refusal()
    dtype = _dtype(spec, settings, findings)
    lora = resolve_lora(spec, settings, settings.served_model_name or (model,), dtype, findings)
    sizes = _sizes(spec, settings, dtype, by_expert, max_length, memory, lora)
    size_caches = encoder_capacity if spec.is_encoder else size_pools
    capacity = size_caches(settings, sizes, max_length, memory, findings)
    if not capacity:
        raise findings.refusal()
    max_length = _fit_context(max_length, capacity, settings, findings)
    worker = WorkerSpec(
        folder=str(folder),
        model=spec,
        kernels=choose_kernels(settings),
        dtype=dtype,
        page_size=capacity.page_size,
        num_pages=capacity.num_pages,
        max_length=max_length,
        max_step_tokens=_step_tokens(spec, settings, max_length, capacity, memory, findings),
        num_slots=capacity.num_slots,
        num_window_pages=capacity.num_window_pages,
        load_format="dummy" if settings.load_format == "dummy" else "safetensors",
        speculation=speculation,
        logprobs_mode=settings.logprobs_mode,
        lora=lora,
        ranks=settings.tensor_parallel_size,
        expert_parallel=by_expert,
        neighbours=count_neighbours(settings),
        load_threads=load_threads,
        collective_timeout_s=MAX_START_S + step_timeout_s,
    )
    worker = without_graphs(fit_to_backend(worker, settings, findings))
    if findings.problems:
        raise findings.refusal()
    return Deployment(
        model=model,
        settings=settings,
        worker=worker,
        capacity=capacity,
        sizes=sizes,
        max_running=_max_running(spec, capacity, sizes, settings, findings),
        step_timeout_s=step_timeout_s,
        is_step_timeout_fixed=bool(asked_timeout_s),
        max_replicas=max_replicas(settings, sizes, capacity, memory),
        notices=findings.notices,
        media=media,
    )


def _check_page_size(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> None:
    if (
        spec.recurrent.layers
        and settings.enable_prefix_caching
        and settings.block_size > MAX_HYBRID_PAGE_SIZE
    ):
        findings.problems.append(
            f"Pages of {settings.block_size} tokens are too large for a hybrid model's prefix cache; "
            f"lower --block-size to {MAX_HYBRID_PAGE_SIZE}."
        )


def _dtype(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> Dtype:
    if settings.dtype == "auto" and spec.stored_dtype == "float32" and is_on_cuda(choose_kernels(settings)):
        findings.notices.append(
            "The model is in float32, and on a GPU its activations and KV cache are narrowed to bfloat16; "
            "--dtype float32 keeps them."
        )
        return "bfloat16"
    return _DTYPES.get(settings.dtype, spec.stored_dtype)


def _load_as(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> str | None:
    if settings.quantization == "int8" and (kernels := choose_kernels(settings)) != "cpu":
        findings.problems.append(
            f"--quantization int8 needs the cpu kernels, and not {kernels}; use fp8 or int4."
        )
    return settings.quantization if not spec.quant and settings.quantization in load_time_formats() else None


def _asked_length(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> int:
    length = settings.max_model_len or (spec.pooling and spec.pooling.max_length) or spec.max_length
    if not 2 <= length <= spec.max_length:
        findings.problems.append(f"--max-model-len is {length}; this model takes 2 to {spec.max_length}.")
    return max(2, min(length, spec.max_length))


def _sizes(
    spec: ModelSpec,
    settings: EngineSettings,
    dtype: Dtype,
    by_expert: bool,
    max_length: int,
    memory: Memory,
    lora: LoraSpec | None,
) -> Sizes:
    share = share_out(spec, settings.tensor_parallel_size, by_expert)[0]
    local, size = share.narrow(spec), settings.block_size
    # A window from which no page of the longest log would fall needs no pool of its own.
    geometry = Capacity(page_size=size, num_pages=0, window=spec.largest_window)
    window = geometry.window if geometry.window_span < geometry.peak_pages(max_length) else 0
    windowed = sum(
        group.bytes_per_token(dtype) for group in local.attention_groups if window and group.window
    )
    step_tokens = settings.max_num_batched_tokens or default_step_tokens(settings, memory)
    sharers = 1 if memory.is_dedicated else count_neighbours(settings)
    return Sizes(
        weight_bytes=weight_bytes(spec, share),
        page_bytes=size * (local.kv_bytes_per_token(dtype) - windowed),
        slot_bytes=local.state_bytes(dtype),
        sharers=sharers,
        weight_copies=min(sharers, settings.tensor_parallel_size),
        window=window,
        window_page_bytes=size * windowed,
        vision=vision_bytes(local, dtype, step_tokens, is_narrow=memory.is_dedicated),
        whole_span_tokens=whole_span_tokens(spec),
        adapter_bytes=slots_bytes(spec, lora, share),
        host_adapter_bytes=max_host_adapters(settings) * adapter_bytes(spec, lora) if lora else 0,
    )


def _fit_context(max_length: int, capacity: Capacity, settings: EngineSettings, findings: Findings) -> int:
    if max_length <= (longest := capacity.longest_log):
        return max_length
    needed, pages = capacity.peak_pages(max_length), capacity.peak_pages(longest)
    needed = needed if capacity.has_full_layers else capacity.least_window_pages
    shortfall = f"{max_length} tokens need {needed} KV pages and the cache has {pages}"
    if settings.max_model_len:
        findings.problems.append(
            f"{shortfall}; lower --max-model-len to {longest}, or give the cache more pages."
        )
    else:
        findings.notices.append(f"--max-model-len is lowered to {longest}, because {shortfall}.")
    return longest


def _step_tokens(
    spec: ModelSpec,
    settings: EngineSettings,
    max_length: int,
    capacity: Capacity,
    memory: Memory,
    findings: Findings,
) -> int:
    given, default = settings.max_num_batched_tokens, default_step_tokens(settings, memory)
    if spec.is_encoder:  # a longer input gets a step of its own
        return given or max(default, ENCODER_STEP_TOKENS)
    if settings.enable_chunked_prefill:
        return min(given or default, capacity.longest_log)
    if given and given < max_length:
        findings.problems.append(
            f"Without chunked prefill a step must hold a whole prompt; "
            f"raise --max-num-batched-tokens to {max_length}."
        )
    return min(given or max(max_length, default), capacity.longest_log)


def _max_running(
    spec: ModelSpec, capacity: Capacity, sizes: Sizes, settings: EngineSettings, findings: Findings
) -> int:
    wanted, slots = settings.wanted_num_seqs(is_encoder=spec.is_encoder), capacity.num_slots
    # By default, a full batch leaves a quarter of the slots to snapshots.
    most = slots if settings.max_num_seqs else slots - slots // 4
    if not slots or wanted <= most:
        return wanted
    findings.notices.append(
        f"--max-num-seqs is lowered to {most}, because each request needs a state slot of "
        f"{format_bytes(sizes.slot_bytes)} and the cache has {slots}."
    )
    return most


def _step_timeout_s(settings: EngineSettings, findings: Findings) -> float | None:
    text = os.environ.get(STEP_TIMEOUT_VARIABLE)
    if text and not settings.step_timeout:
        try:
            settings = read_settings(EngineSettings, {"step_timeout": float(text)})
        except (ValueError, StartupError):
            findings.problems.append(
                f"{STEP_TIMEOUT_VARIABLE} is {text!r}; use a positive number of seconds."
            )
    return settings.step_timeout
