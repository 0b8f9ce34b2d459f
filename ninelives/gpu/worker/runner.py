"""Holds a model and its pools, and executes plans on them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ninelives.errors import StartupError
from ninelives.gpu.kernels import machine, open_kernels
from ninelives.gpu.kernels.interface import CacheShape, Kernels, KvCache, StatePool
from ninelives.gpu.models import FAMILIES
from ninelives.gpu.models.interface import Model, Pools
from ninelives.gpu.weights.checkpoint import Checkpoint
from ninelives.gpu.weights.dummy import dummy_checkpoint
from ninelives.gpu.weights.loader import Loader
from ninelives.gpu.worker.contract import check_plan
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.slots import SlotTags
from ninelives.gpu.worker.step import Stepper, Work
from ninelives.messages import Opening, Plan, Row, Sampling, StepResult
from ninelives.specs.tensors import is_skipped
from ninelives.specs.worker import Backend, WorkerSpec

_CANARY_TOKENS = (1, 2, 3, 5)
_CANARY_SAMPLING = Sampling(seed=9, top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=0)


def warm_up(kernels: Backend) -> None:
    """Do all that needs no model: import the backend, and load or compile its kernels."""
    open_kernels(kernels)


class Runner:
    """Building one loads the weights, or raises StartupError."""

    def __init__(self, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> None:
        self._spec = spec
        self._kernels = open_kernels(spec.kernels, spec.dtype)
        self._cache = _reserve_cache(spec, self._kernels)
        self._states = _reserve_states(spec, self._kernels)
        model = _load_model(spec, self._kernels, on_progress)
        self._stepper = Stepper(self._kernels, model, Pools(self._cache, self._states), spec.model.vocab_size)
        self._epoch: int | None = None
        self._leases: dict[int, Lease] = {}
        self._tags = SlotTags()
        self._tainted: set[int] = set()  # pages that a faulted lease held; outlives epochs

    def canary(self) -> list[float]:
        """Return a few logprobs of fixed tokens. No lease may hold the first pages or the first slot.

        Raises StartupError if they are not finite.
        """
        spec = self._spec
        room = min(spec.num_pages * spec.page_size, spec.max_length - 1)
        tokens = tuple(token % spec.model.vocab_size for token in _CANARY_TOKENS[:room])
        lease = Lease(
            Opening(0, tokens, len(tokens), _CANARY_SAMPLING, 1, 0 if spec.model.recurrent.layers else -1)
        )
        lease.pages.extend(range(-(-len(tokens) // spec.page_size)))
        work = Work(lease, 0, len(tokens))
        self._tags.forget(lease, ())
        with self._kernels.guard():
            self._initialise([work])
            self._stepper.compute([work])
        if work.score is None:
            raise StartupError(
                f"The model gives non-finite logits in {spec.dtype}; check its weights and --dtype."
            )
        return [*(score.logprob for score in (*work.prompt_scores, work.score)), *work.score.top_logprobs]

    def execute(self, plan: Plan) -> StepResult:
        """Run one step.

        After InvariantError, only the plan's epoch and closings have taken effect. After MemoryError, the
        leases of its rows are forgotten, since their pages and slots are half written.
        """
        if plan.epoch != self._epoch:
            self._epoch = plan.epoch
            self._leases.clear()
            self._tags = SlotTags()
        for closed in plan.closings:
            self._leases.pop(closed, None)
        self._leases |= check_plan(plan, self._leases, self._tags, self._spec)
        try:
            with self._kernels.guard():
                rows = [self._begin(row) for row in plan.rows]
                self._initialise(rows)
                if sound := [work for work in rows if not work.fault]:
                    self._stepper.compute(sound)
            for work in rows:
                self._commit(work)
        except MemoryError:
            for row in plan.rows:
                self._tags.forget(self._leases.pop(row.lease), row.saves)
            raise
        return StepResult(plan.epoch, plan.step, [work.result() for work in rows])

    def _begin(self, row: Row) -> Work:
        lease = self._leases[row.lease]
        if row.new_pages:
            # Pages that begin before the row hold a cached prefix, which other leases may be reading.
            cached = -(-row.start // self._spec.page_size) - len(lease.pages.values)
            if tainted := self._tainted.intersection(row.new_pages[max(cached, 0) :]):
                self._cache.zero(sorted(tainted))
                self._tainted -= tainted
            lease.pages.extend(row.new_pages)
        return Work(lease, row.start, row.end, row.saves, fault=lease.fault)

    def _initialise(self, rows: Sequence[Work]) -> None:
        first = [work.lease for work in rows if work.lease.end is None and work.lease.slot >= 0]
        if first:
            self._states.initialise({lease.slot: lease.checkpoint for lease in first})

    def _commit(self, work: Work) -> None:
        lease = work.lease
        lease.end = work.end
        if work.fault:
            self._tags.forget(lease, work.saves)
        else:
            self._tags.record(lease, work.end, work.saves)
        if work.fault and not lease.fault:
            lease.fault = work.fault
            self._tainted.update(lease.pages.values.tolist())
        elif work.token is not None:
            lease.append(work.token)


def _reserve_cache(spec: WorkerSpec, kernels: Kernels[Any]) -> KvCache[Any]:
    model = spec.model
    shape = CacheShape(
        num_layers=model.attention_layers,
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
        size = _mib(spec.num_pages * spec.page_size * model.kv_bytes_per_token(spec.dtype))
        raise StartupError(
            f"There is too little memory for a KV cache of {size}; lower --kv-cache-memory-bytes."
        ) from None


def _reserve_states(spec: WorkerSpec, kernels: Kernels[Any]) -> StatePool[Any]:
    if spec.model.recurrent.layers and spec.num_slots < 1:
        raise StartupError("A model with recurrent layers needs at least one state slot.")
    try:
        with kernels.guard():
            return kernels.state_pool(spec.model.recurrent, spec.num_slots, spec.dtype)
    except MemoryError:
        size = _mib(spec.num_slots * spec.model.state_bytes(spec.dtype))
        raise StartupError(
            f"There is too little memory for {size} of recurrent state; lower --kv-cache-memory-bytes."
        ) from None


def _load_model(
    spec: WorkerSpec, kernels: Kernels[Any], on_progress: Callable[[int, int], None]
) -> Model[Any]:
    is_dummy = spec.load_format == "dummy"
    checkpoint = dummy_checkpoint(spec.model) if is_dummy else Checkpoint.open(Path(spec.folder))
    checkpoint.skip(lambda name: is_skipped(spec.model, name))
    size_bytes, free_bytes = checkpoint.left_bytes, machine.available_bytes()
    shortage = f"There is too little memory for {_mib(size_bytes)} of weights"
    if size_bytes > free_bytes:
        raise StartupError(
            f"{shortage}, with {_mib(free_bytes)} available; free some or use a smaller model."
        )
    try:
        with kernels.guard():
            model = FAMILIES[spec.model.family](
                spec.model, Loader(checkpoint, spec.model.quant, kernels, on_progress)
            )
    except MemoryError:
        raise StartupError(f"{shortage}; free some or use a smaller model.") from None
    checkpoint.check_all_taken()
    return model


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.1f} MiB"
