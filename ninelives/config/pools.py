"""Shares the memory that the weights leave between KV pages and state slots."""

from dataclasses import dataclass

from ninelives.config.backend import default_step_tokens
from ninelives.config.findings import Findings
from ninelives.config.memory import GIB, Memory, format_bytes
from ninelives.config.settings import EngineSettings
from ninelives.config.vision import NO_VISION, VisionBytes
from ninelives.config.windows import PageSplit
from ninelives.specs.capacity import Capacity
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import SCRATCH_SLOTS, SCRATCH_TOKENS

DEFAULT_CACHE_BYTES = 4 * GIB  # on a machine that has other work too
DEFAULT_UTILIZATION = 0.9  # of a dedicated device
RESERVED_BYTES = GIB  # for the workers' own code and scratch
NEIGHBOUR_BYTES = GIB // 2  # for each further worker on a machine, as they share their code
CONTEXT_BYTES = 640 << 20  # of a CUDA process, which a measured reserve leaves out
SEGMENT_WASTE = 0.025  # the most that kept weights leave unused of their segments
MAX_REPLICAS = 256
SLOTS_PER_REQUEST = 4  # the live state, and snapshots at its anchor and the ends of prompt and output
MIN_PLANNED_REQUESTS = 16  # caches are sized for at least so many, which leaves room for prefixes
USEFUL_CONTEXT = 8192  # an error's advice leaves room for this many tokens, where it can


@dataclass(frozen=True)
class Sizes:
    """What each part takes of the memory, on the rank that holds the most."""

    weight_bytes: int
    page_bytes: int  # 0 if every layer is in the window pool
    slot_bytes: int  # 0 for a model with no recurrent state
    sharers: int = 1  # the workers that share one memory, in equal parts
    weight_copies: int = 1  # of `weight_bytes` in that memory; the replicas on one CPU share theirs
    window: int = 0  # the largest, if the layers with a window have a pool of their own
    window_page_bytes: int = 0
    vision: VisionBytes = NO_VISION
    whole_span_tokens: int = 0  # see `Capacity`
    adapter_bytes: int = 0  # of a worker's LoRA slots
    host_adapter_bytes: int = 0  # the most that the host's adapters take

    def cache_bytes(self, pages: int, slots: int) -> int:
        """Return the size of a cache with this many pages in each page pool."""
        return pages * (self.page_bytes + self.window_page_bytes) + slots * self.slot_bytes

    def pool_bytes(self, capacity: Capacity) -> int:
        kv_bytes = capacity.num_pages * self.page_bytes + capacity.num_window_pages * self.window_page_bytes
        return kv_bytes + capacity.num_slots * self.slot_bytes


def size_pools(
    settings: EngineSettings, sizes: Sizes, max_length: int, memory: Memory, findings: Findings
) -> Capacity | None:
    """Meet the flags that were given, and let the defaults take what is left. Return None on a problem."""
    room = _room(settings, sizes, memory, findings)
    if not room:
        return None
    given_bytes = None if settings.num_gpu_blocks_override else settings.kv_cache_memory_bytes
    if settings.kv_cache_memory_bytes and not given_bytes:
        findings.notices.append("--kv-cache-memory-bytes has no effect beside --num-gpu-blocks-override.")
    if settings.num_state_slots and not sizes.slot_bytes:
        findings.notices.append("--num-state-slots has no effect: this model has no recurrent state.")
    if given_bytes and given_bytes > room:
        findings.problems.append(
            f"The cache would take {format_bytes(given_bytes)}, but the weights leave {format_bytes(room)} "
            f"of memory; lower --kv-cache-memory-bytes to {room}."
        )
    ceiling = min(given_bytes or room, room)
    split, override = _split(settings, sizes, max_length, memory), settings.num_gpu_blocks_override
    least_pages = override or (split.needed if settings.max_model_len else 1)
    least_slots = (settings.num_state_slots or settings.max_num_seqs or 1) if sizes.slot_bytes else 0
    if split.least_cost.of(least_pages) + least_slots * sizes.slot_bytes > ceiling:
        findings.problems.append(_shortfall(settings, sizes, split, least_pages, least_slots, ceiling, room))
        return None

    takes_all = given_bytes or memory.is_dedicated or settings.gpu_memory_utilization
    budget = ceiling if takes_all else min(DEFAULT_CACHE_BYTES // sizes.sharers, room // 2)
    slots = _default_slots(sizes, budget, split.least_cost.of(split.needed), split.requests)
    kv_bytes = budget - min(slots, settings.num_state_slots or slots) * sizes.slot_bytes
    spare_bytes = ceiling - least_pages * sizes.page_bytes - least_slots * sizes.slot_bytes
    cost = split.cost(split.bytes_beside(override) if override else kv_bytes, spare_bytes)
    pages = override or max(min(cost.fitting(kv_bytes), split.peak * split.requests), least_pages)
    if sizes.slot_bytes:  # over the ceiling, slots for snapshots give way first, and then pages
        fitting = (ceiling - cost.of(pages)) // sizes.slot_bytes
        slots = settings.num_state_slots or max(least_slots, min(max(slots, 2 * least_slots), fitting))
    fitting = cost.fitting(ceiling - slots * sizes.slot_bytes)
    return split.capacity(cost, fitting if given_bytes else min(pages, fitting), slots)


def encoder_capacity(
    settings: EngineSettings, sizes: Sizes, max_length: int, memory: Memory, findings: Findings
) -> Capacity | None:
    """An encoder has no pools. Each lease gets one page that takes no memory, and none is ever short."""
    if not _room(settings, sizes, memory, findings):
        return None
    leases = 3 * settings.wanted_num_seqs(is_encoder=True)  # a closed lease drains for two more steps
    return Capacity(page_size=max_length, num_pages=leases, has_full_layers=False)


def _split(settings: EngineSettings, sizes: Sizes, max_length: int, memory: Memory) -> PageSplit:
    geometry = Capacity(
        page_size=settings.block_size,
        num_pages=0,
        window=sizes.window,
        whole_span_tokens=sizes.whole_span_tokens,
    )
    unchunked = 0 if settings.enable_chunked_prefill else max_length
    return PageSplit(
        geometry,
        sizes.page_bytes,
        sizes.window_page_bytes,
        peak=geometry.peak_pages(max_length),
        requests=max(settings.wanted_num_seqs(), MIN_PLANNED_REQUESTS),
        step_tokens=settings.max_num_batched_tokens or max(default_step_tokens(settings, memory), unchunked),
    )


def standby_bytes(settings: EngineSettings, sizes: Sizes, memory: Memory) -> int:
    """On a GPU, a standby takes a second worker's context, graphs, activations and scratch pages and slots.

    On a CPU it maps the same code as the worker, and touches little else until it takes over.
    """
    if not (memory.is_dedicated and memory.outlives):
        return 0
    scratch = sizes.cache_bytes(cdiv(SCRATCH_TOKENS, settings.block_size), SCRATCH_SLOTS)
    own = RESERVED_BYTES if memory.reserved_bytes is None else memory.reserved_bytes + CONTEXT_BYTES
    own += sizes.adapter_bytes
    return scratch + int(SEGMENT_WASTE * sizes.weight_bytes) + own * settings.warm_spare


def max_replicas(settings: EngineSettings, sizes: Sizes, capacity: Capacity, memory: Memory) -> int:
    """On one CPU, each further replica takes pools of the same size. Elsewhere only a start can tell."""
    if memory.is_dedicated or settings.distributed_executor_backend == "ray":
        return MAX_REPLICAS
    room = _allowed_bytes(settings, memory) - sizes.weight_copies * sizes.weight_bytes
    room -= sizes.host_adapter_bytes
    each = sizes.pool_bytes(capacity) + sum(sizes.vision) + sizes.adapter_bytes + NEIGHBOUR_BYTES
    fitting = (room - RESERVED_BYTES + NEIGHBOUR_BYTES) // (settings.tensor_parallel_size * each)
    return max(min(fitting, MAX_REPLICAS), settings.data_parallel_size)


def _allowed_bytes(settings: EngineSettings, memory: Memory) -> int:
    share = settings.gpu_memory_utilization or (DEFAULT_UTILIZATION if memory.is_dedicated else 1.0)
    return min(memory.available_bytes, int(share * memory.total_bytes))


def _default_slots(sizes: Sizes, budget: int, context_bytes: int, requests: int) -> int:
    """State takes up to half the cache, or less if the full context then fits beside enough slots.

    So a little more memory can bring a much longer context, and fewer requests at once.
    """
    if not sizes.slot_bytes:
        return 0
    slots = min(SLOTS_PER_REQUEST * requests, budget // 2 // sizes.slot_bytes)
    beside_context = (budget - context_bytes) // sizes.slot_bytes
    return max(1, min(slots, beside_context) if beside_context >= MIN_PLANNED_REQUESTS else slots)


def _room(settings: EngineSettings, sizes: Sizes, memory: Memory, findings: Findings) -> int:
    """Return the bytes that are left for one worker's cache, or 0 on a problem."""
    allowed = _allowed_bytes(settings, memory)
    reserved = RESERVED_BYTES + (sizes.sharers - 1) * NEIGHBOUR_BYTES
    if memory.reserved_bytes is not None:
        reserved = sizes.sharers * memory.reserved_bytes
    reserved += standby_bytes(settings, sizes, memory) + sizes.sharers * sum(sizes.vision)
    adapters = sizes.sharers * sizes.adapter_bytes + (0 if memory.is_dedicated else sizes.host_adapter_bytes)
    reserved += adapters
    weights = sizes.weight_copies * sizes.weight_bytes
    needed = weights + reserved + sizes.sharers * sizes.cache_bytes(1, 1)
    if allowed >= needed:
        return (allowed - weights - reserved) // sizes.sharers
    more = "a larger --tensor-parallel-size" if memory.is_dedicated else "more memory"
    way_out = f"use {more}, or a smaller or quantised model"
    if adapters > needed - allowed:
        way_out = "lower --max-loras, --max-lora-rank or --max-cpu-loras"
    if needed <= memory.available_bytes:
        way_out = (
            f"raise --gpu-memory-utilization to {min(1.0, needed / memory.total_bytes + 0.01):.2f} or more"
        )
    whose = f" of the {sizes.sharers} workers on this machine" if sizes.sharers > 1 else ""
    findings.problems.append(
        f"The weights{whose} take {format_bytes(weights)}, and serving takes {format_bytes(needed)}, "
        f"but only {format_bytes(allowed)} of memory is available; {way_out}."
    )
    return 0


def _shortfall(
    settings: EngineSettings, sizes: Sizes, split: PageSplit, pages: int, slots: int, ceiling: int, room: int
) -> str:
    """Say what is needed, and each change of one flag that would be enough."""
    size, cost, ways = settings.block_size, split.least_cost, []
    needed = cost.of(pages) + slots * sizes.slot_bytes
    if (fitting := cost.fitting(ceiling - slots * sizes.slot_bytes)) > 0:
        if not settings.num_gpu_blocks_override:
            ways.append(f"lower --max-model-len to {Capacity(page_size=size, num_pages=fitting).longest_log}")
        elif fitting >= split.needed or not settings.max_model_len:
            ways.append(f"lower --num-gpu-blocks-override to {fitting}")
    if slots > 1:
        is_fixed = settings.num_gpu_blocks_override or settings.max_model_len
        left = pages if is_fixed else max(1, min(USEFUL_CONTEXT // size, cost.fitting(ceiling // 2)))
        if (fitting := (ceiling - cost.of(left)) // sizes.slot_bytes) > 0:
            ways.append(
                f"lower --{'num-state-slots' if settings.num_state_slots else 'max-num-seqs'} to {fitting}"
            )
    if needed <= room:
        ways.append(f"raise --kv-cache-memory-bytes to {needed}")
    what = f"{pages} KV pages" + (f" and {slots} state slots" if slots else "")
    advice = " or ".join(ways) or "lower both the context and the number of requests"
    return (
        f"These settings need {what}, which take {format_bytes(needed)}, but the cache can have "
        f"{format_bytes(ceiling)}; {advice}."
    )
