"""Shares the memory that the weights leave between KV pages and state slots."""

from dataclasses import dataclass, field

from ninelives.config.memory import GIB, Memory, format_bytes
from ninelives.config.settings import EngineSettings
from ninelives.specs.capacity import Capacity

DEFAULT_CACHE_BYTES = 4 * GIB  # on a machine that has other work too
DEFAULT_UTILIZATION = 0.9  # of a dedicated device
RESERVED_BYTES = GIB  # for the workers' own code and scratch
SLOTS_PER_REQUEST = 4  # its live state, and checkpoints at its anchor, its prompt's end and its output's
MIN_PLANNED_REQUESTS = 16  # caches are sized for at least so many, which leaves room for prefixes


@dataclass
class Findings:
    notices: list[str] = field(default_factory=list)  # each default that had to move, and why
    problems: list[str] = field(default_factory=list)  # each setting that cannot work, and what would


@dataclass(frozen=True)
class Sizes:
    weight_bytes: int
    page_bytes: int
    slot_bytes: int  # 0 for a model with no recurrent state


def size_pools(
    settings: EngineSettings, sizes: Sizes, max_length: int, memory: Memory, findings: Findings
) -> Capacity:
    """What the user set is met first, then the defaults take their share of what is left."""
    room = _room(settings, sizes, memory, findings)
    peak = Capacity(page_size=settings.block_size, num_pages=0).peak_pages(max_length)
    requests = max(settings.max_num_seqs, MIN_PLANNED_REQUESTS)
    least_pages = settings.num_gpu_blocks_override or (peak if settings.max_model_len else 1)
    least_slots = settings.num_state_slots or 1
    if not settings.num_state_slots and settings.max_num_seqs != EngineSettings().max_num_seqs:
        least_slots = settings.max_num_seqs

    least = least_pages * sizes.page_bytes + least_slots * sizes.slot_bytes
    takes_all = memory.is_dedicated or settings.gpu_memory_utilization
    default = room if takes_all else min(DEFAULT_CACHE_BYTES, room // 2)
    budget = settings.kv_cache_memory_bytes or max(default, min(least, room))

    slots = 0
    if sizes.slot_bytes:
        share = min(SLOTS_PER_REQUEST * requests, budget // 2 // sizes.slot_bytes)
        beside_context = (budget - peak * sizes.page_bytes) // sizes.slot_bytes
        if beside_context >= MIN_PLANNED_REQUESTS:  # then the full context is worth more than further slots
            share = min(share, beside_context)
        fitting = (budget - least_pages * sizes.page_bytes) // sizes.slot_bytes
        slots = settings.num_state_slots or max(1, min(max(share, least_slots), fitting))
    pages = (budget - slots * sizes.slot_bytes) // sizes.page_bytes
    pages = settings.num_gpu_blocks_override or (
        pages if settings.kv_cache_memory_bytes else min(pages, peak * requests)
    )
    capacity = Capacity(page_size=settings.block_size, num_pages=pages, num_slots=slots)
    if room > 0:
        _check(capacity, settings, sizes, room, findings)
    return capacity


def _room(settings: EngineSettings, sizes: Sizes, memory: Memory, findings: Findings) -> int:
    share = settings.gpu_memory_utilization or (DEFAULT_UTILIZATION if memory.is_dedicated else 1.0)
    allowed = min(memory.available_bytes, int(share * memory.total_bytes))
    room = allowed - sizes.weight_bytes - RESERVED_BYTES
    least = sizes.page_bytes + sizes.slot_bytes
    if room >= least:
        return room
    needed = sizes.weight_bytes + RESERVED_BYTES + least
    way_out = "use more memory, or a smaller or quantised model"
    if needed <= memory.available_bytes:
        way_out = (
            f"raise --gpu-memory-utilization to {min(1.0, needed / memory.total_bytes + 0.01):.2f} or more"
        )
    findings.problems.append(
        f"The weights take {format_bytes(sizes.weight_bytes)}, and serving takes {format_bytes(needed)}, "
        f"but only {format_bytes(allowed)} of memory is available; {way_out}."
    )
    return 0


def _check(capacity: Capacity, settings: EngineSettings, sizes: Sizes, room: int, findings: Findings) -> None:
    pages, slots = capacity.num_pages, capacity.num_slots
    state_bytes = slots * sizes.slot_bytes
    cache_bytes = max(pages, 1) * sizes.page_bytes + state_bytes
    if cache_bytes > room:
        what = f"{max(pages, 1)} pages" + (f" and {slots} state slots" if slots else "")
        fitting = (room - state_bytes) // sizes.page_bytes
        most = f"{fitting} pages" if fitting > 0 else f"{(room - sizes.page_bytes) // sizes.slot_bytes} slots"
        findings.problems.append(
            f"A KV cache of {what} takes {format_bytes(cache_bytes)}, but the weights leave "
            f"{format_bytes(room)} of memory; use at most {most}."
        )
    elif pages < 1:
        findings.problems.append(
            f"The smallest cache takes {cache_bytes} bytes; set --kv-cache-memory-bytes to that or more."
        )
    elif 0 < slots < settings.max_num_seqs:
        findings.notices.append(
            f"At most {slots} requests run at once, not {settings.max_num_seqs}, because each needs a state "
            f"slot of {format_bytes(sizes.slot_bytes)} and the cache has {slots}."
        )
