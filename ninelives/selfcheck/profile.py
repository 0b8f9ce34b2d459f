"""Runs a worker's heaviest steps to learn what memory they take, without loading its weights.

Layers of one shape share made-up weights. So the model has its real depth, and loads as fast as one layer.
"""

import gc
from typing import Any, Protocol, cast

from msgspec.structs import replace

from ninelives.errors import InvariantError
from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.encoder_runner import EncoderRunner
from ninelives.gpu.worker.graphs import open_graphs, padded_shapes
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import assemble_alone
from ninelives.gpu.worker.warm_up import warm_up
from ninelives.kernels import open_chosen
from ninelives.kernels.interface import Kernels
from ninelives.messages.steps import Sampling
from ninelives.models.lora import slots_bytes
from ninelives.models.manifest import weight_bytes
from ninelives.selfcheck.shapes import Call, Distinct
from ninelives.specs.device import is_on_cuda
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
        loaded = assemble_alone(spec, cast(Kernels[Any], self._kernels))
        self._runner = Runner(spec, loaded)
        self._graphs = open_graphs(self._runner)

    def capture(self, size: int) -> None:
        for shape in padded_shapes(self._spec, size):
            self._graphs.add(shape)

    def reserved_bytes(self) -> int:
        """All that a worker takes beyond the pools and the weights as the resolver counts them."""
        spec, local = self._spec, self._spec.local
        if self._meter is None:
            raise InvariantError("a profile was ordered before the memory was read")
        if spec.model.is_encoder:
            EncoderRunner(spec, self._runner.loaded).warm_up()
        else:
            if is_on_cuda(spec.kernels):
                warm_up(self._runner)  # libraries take their workspaces
            _verify(self._runner)
            _prefill(self._runner)
        # A real worker also holds the weights of all the layers that shared another's here.
        unloaded = sum(self._sizes[id(use)] for use in self._kernels.uses) - sum(self._sizes.values())
        pools = spec.kv_bytes + spec.num_slots * local.state_bytes(spec.dtype)
        counted = (
            weight_bytes(spec.model, spec.share) + pools + slots_bytes(spec.model, spec.lora, spec.share)
        )
        return self._meter.peak_bytes() + unloaded - counted + MARGIN_BYTES + PEERS_BYTES * (spec.ranks > 1)

    def _load(self, call: Call) -> Any:
        held = self._meter.held_bytes if self._meter else lambda: 0
        before = held()
        loaded = getattr(self._backend, call.method)(call.weights, *call.others)
        self._sizes[id(loaded)] = held() - before
        return loaded


def _with_small_pools(spec: WorkerSpec, free_bytes: int) -> WorkerSpec:
    """A step's rows may share pages here, but not slots."""
    rows, slot_bytes = spec.device.max_rows, spec.local.state_bytes(spec.dtype)
    return replace(
        spec,
        load_format="dummy",
        device=replace(spec.device, outlives=False),
        num_pages=min(spec.num_pages, 2 * rows),
        num_window_pages=min(spec.num_window_pages, 2 * rows),
        num_slots=max(1, min(rows, free_bytes // 2 // slot_bytes)) if slot_bytes else 0,
    )


def _verify(runner: Runner) -> None:
    """Run a full batch with all its drafts. No memory but the pools' depends on how long the rows are."""
    spec, run = runner.spec, DummyRun(runner, has_adapter=True)
    drafts = min(spec.max_drafts, spec.max_step_tokens - 1, spec.max_length - 2)
    count = min(_most_rows(spec), spec.max_step_tokens // (1 + drafts))
    leases = [run.open([0], _costliest_sampling(spec), 2 + drafts) for _ in range(count)]
    run.step(dict.fromkeys(leases, 1))
    run.step(dict.fromkeys(leases, 1), dict.fromkeys(leases, drafts))


def _prefill(runner: Runner) -> None:
    """Run a full step of a full batch: prompts that want every score, beside rows of one token."""
    spec = runner.spec
    run = DummyRun(runner, has_adapter=True)
    counts = {}
    left, rows = spec.max_batch_tokens, min(_most_rows(spec), spec.max_step_tokens)
    for index in range(rows):
        tokens = min(left - (rows - 1 - index), spec.max_length)
        counts[run.open([0] * tokens, _costliest_sampling(spec), tokens)] = tokens
        left -= tokens
    run.step(counts)


def _most_rows(spec: WorkerSpec) -> int:
    return spec.num_slots or spec.device.max_rows


def _costliest_sampling(spec: WorkerSpec) -> Sampling:
    return Sampling(top_p=0.9, logprobs=spec.max_logprobs, prompt_logprobs=spec.max_logprobs)
