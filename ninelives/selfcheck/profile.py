"""Runs a worker's heaviest steps to learn what memory they take, without loading its weights.

Layers of one shape share made-up weights. So the model has its real depth, and loads as fast as one layer.
"""

import dataclasses
import gc
import sys
from typing import Any, Protocol, cast

from msgspec.structs import replace

from ninelives.errors import InvariantError
from ninelives.gpu.worker.drafts import open_drafter
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.setup import assemble, open_graphs
from ninelives.gpu.worker.step import Stepper
from ninelives.gpu.worker.work import RowState
from ninelives.kernels import open_chosen
from ninelives.kernels.interface import Kernels
from ninelives.messages.steps import Opening, Sampling
from ninelives.models.manifest import weight_bytes
from ninelives.selfcheck.shapes import Call, Distinct
from ninelives.specs.worker import WorkerSpec

MARGIN_BYTES = 256 << 20  # for the gaps that other steps leave in the allocator
PEERS_BYTES = 1 << 30  # for NCCL's buffers, which a lone process cannot measure


class Meter(Protocol):
    def restart(self) -> None: ...
    def held_bytes(self) -> int: ...
    def peak_bytes(self) -> int: ...


class ProfileRun:
    def __init__(self, spec: WorkerSpec, meter: Meter | None, free_bytes: int) -> None:
        """Without a meter it can only try graphs."""
        self._spec = spec = _with_small_pools(spec, free_bytes)
        self._meter = meter
        self._sizes: dict[int, int] = {}  # of each loaded operation, by its identity
        gc.collect()
        if meter:
            meter.restart()
        self._backend = open_chosen(spec)
        self._kernels = Distinct(self._backend, self._load)
        loaded = assemble(
            spec, cast(Kernels[Any], self._kernels), lambda done, total: None, sys.maxsize, alone=True
        )
        self._graphs = open_graphs(spec, loaded) if spec.device.graph_sizes else None
        self._loaded = dataclasses.replace(loaded, model=self._graphs or loaded.model)

    def capture(self, size: int) -> None:
        if self._graphs:
            with self._backend.guard():
                for padding in self._graphs.paddings(size):
                    self._graphs.add(padding)

    def reserved_bytes(self) -> int:
        """All that a worker takes beyond the pools and the weights as the resolver counts them."""
        spec, local = self._spec, self._spec.local
        if self._meter is None:
            raise InvariantError("a profile was ordered before the memory was read")
        stepper = Stepper(self._loaded, open_drafter(spec, self._loaded), spec.model.vocab_size)
        for rows in (_verifying(spec), _prefilling(spec)):
            with self._backend.guard():
                if spec.num_slots:
                    stepper.initialise({row.lease.slot: -1 for row in rows})
                stepper.compute(rows)
        # A real worker also holds the weights of all the layers that shared another's here.
        unloaded = sum(self._sizes[id(use)] for use in self._kernels.uses) - sum(self._sizes.values())
        pools = spec.num_pages * spec.page_size * local.kv_bytes_per_token(spec.dtype)
        counted = (
            weight_bytes(spec.model, spec.share) + pools + spec.num_slots * local.state_bytes(spec.dtype)
        )
        return self._meter.peak_bytes() + unloaded - counted + MARGIN_BYTES + PEERS_BYTES * (spec.ranks > 1)

    def _load(self, call: Call) -> Any:
        held = self._meter.held_bytes if self._meter else lambda: 0
        before = held()
        loaded = getattr(self._backend, call.method)(call.weights, *call.others)
        self._sizes[id(loaded)] = held() - before
        return loaded


def _with_small_pools(spec: WorkerSpec, free_bytes: int) -> WorkerSpec:
    """A step's rows may share pages here, but not slots. Drafts are made to seem free, so all are taken."""
    rows, slot_bytes = spec.device.max_rows, spec.local.state_bytes(spec.dtype)
    return replace(
        spec,
        load_format="dummy",
        num_pages=min(spec.num_pages, 2 * rows),
        num_slots=max(1, min(rows, free_bytes // 2 // slot_bytes)) if slot_bytes else 0,
        device=replace(spec.device, step_cost_tokens=2**30),
    )


def _verifying(spec: WorkerSpec) -> list[RowState]:
    """A full batch with all its drafts. One row is as long as a row can be."""
    drafts = min(
        spec.speculation.drafts if spec.speculation else 0, spec.max_step_tokens - 1, spec.max_length - 2
    )
    count, longest = min(_most_rows(spec), spec.max_step_tokens // (1 + drafts)), spec.max_length - drafts
    return [
        _row(spec, index, min(longest, 64 + drafts) if index else longest, 1, drafts)
        for index in range(count)
    ]


def _prefilling(spec: WorkerSpec) -> list[RowState]:
    """A full step of a full batch: prompts that want every score, beside rows that decode."""
    rows, left, count = [], spec.max_step_tokens, min(_most_rows(spec), spec.max_step_tokens)
    for index in range(count):
        tokens = min(left - (count - 1 - index), spec.max_length)
        rows.append(_row(spec, index, tokens, tokens, 0))
        left -= tokens
    return rows


def _most_rows(spec: WorkerSpec) -> int:
    return spec.num_slots or spec.device.max_rows


def _row(spec: WorkerSpec, index: int, length: int, new: int, drafts: int) -> RowState:
    """The last `new` tokens of a log that repeats itself, so that n-grams draft too."""
    logprobs = spec.device.max_logprobs
    sampling = Sampling(top_p=0.9, repetition_penalty=1.1, logprobs=logprobs, prompt_logprobs=logprobs)
    lease = Lease(Opening(index, (0,) * length, length, sampling, 1, index if spec.num_slots else -1))
    lease.pages.extend(
        [(index + at) % spec.num_pages for at in range(-(-(length + drafts) // spec.page_size))]
    )
    return RowState(lease, length - new, length, drafts)
