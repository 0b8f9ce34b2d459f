"""Holds a model and its pools, and executes plans on them."""

from collections.abc import Callable, Sequence

from ninelives.errors import StartupError
from ninelives.gpu.worker.constraint import Grammars
from ninelives.gpu.worker.contract import check_plan
from ninelives.gpu.worker.drafts import open_drafter
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.setup import set_up
from ninelives.gpu.worker.slots import SlotTags
from ninelives.gpu.worker.step import Stepper
from ninelives.gpu.worker.work import RowState
from ninelives.kernels import warm_up as warm_up
from ninelives.messages.steps import Opening, Plan, Row, Sampling, StepResult
from ninelives.specs.worker import WorkerSpec

_CANARY_TOKENS = (1, 2, 3, 5)
_CANARY_SAMPLING = Sampling(seed=9, top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=0)


class Runner:
    """Building one loads the weights, or raises StartupError."""

    def __init__(self, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> None:
        self._spec = spec
        loaded = set_up(spec, on_progress)
        self._kernels, self._cache = loaded.kernels, loaded.pools.kv
        self._stepper = Stepper(loaded, open_drafter(spec, loaded), spec.model.vocab_size)
        self._grammars = Grammars(spec)
        self._epoch: int | None = None
        self._leases: dict[int, Lease] = {}
        self._tags = SlotTags()
        self._tainted: set[int] = set()  # pages of a faulted lease, to be zeroed before reuse in any epoch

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
        work = RowState(lease, 0, len(tokens))
        self._tags.forget(lease, ())
        with self._kernels.guard():
            self._initialise([work])
            self._stepper.compute([work])
        if not work.scores:
            raise StartupError(
                f"The model gives non-finite logits in {spec.dtype}; check its weights and --dtype."
            )
        return [
            *(score.logprob for score in (*work.prompt_scores, *work.scores)),
            *work.scores[0].top_logprobs,
        ]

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
                if live := [work for work in rows if not (work.fault or work.lease.is_over)]:
                    self._stepper.compute(live)
            for work in rows:
                self._commit(work)
        except MemoryError:
            for row in plan.rows:
                lease = self._leases.pop(row.lease)
                self._tags.forget(lease, [*lease.saves, *row.saves])
            raise
        return StepResult(plan.epoch, plan.step, [work.result() for work in rows])

    def _begin(self, row: Row) -> RowState:
        """Bring the lease up to date with the row's pages and saves."""
        lease = self._leases[row.lease]
        if row.new_pages:
            # Pages that begin before the row hold a cached prefix, which other leases may be reading.
            cached = -(-row.start // self._spec.page_size) - len(lease.pages.values)
            if tainted := self._tainted.intersection(row.new_pages[max(cached, 0) :]):
                self._cache.zero(sorted(tainted))
                self._tainted -= tainted
            lease.pages.extend(row.new_pages)
        if lease.end is None and (grammar := lease.sampling.grammar):
            lease.constraint = self._grammars.open(grammar, lease.tokens[lease.prompt_length :])
        lease.saves += row.saves
        start = lease.start_of(row)
        return RowState(lease, start, start + row.end - row.start, row.drafts, fault=lease.fault)

    def _initialise(self, rows: Sequence[RowState]) -> None:
        starting = [work.lease for work in rows if work.lease.end is None and work.lease.slot >= 0]
        if starting:
            self._stepper.initialise({lease.slot: lease.snapshot for lease in starting})

    def _commit(self, work: RowState) -> None:
        lease = work.lease
        if lease.is_over:
            return
        lease.end = work.computed
        if work.fault:
            self._tags.forget(lease, lease.saves)
            lease.fault = work.fault
            self._tainted.update(lease.pages.values.tolist())
            return
        saved = work.saves_until(work.computed)
        self._tags.record(lease, work.computed, saved)
        del lease.saves[: len(saved)]
        lease.extend(work.tokens)
