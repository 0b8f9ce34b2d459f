"""Runs decode steps as captured graphs, each padded to one of a few shapes."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from ninelives.errors import InvariantError, StartupError, first_line
from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.peers import least
from ninelives.gpu.worker.runner import Runner
from ninelives.kernels import cuda
from ninelives.kernels.batch import BatchShape, ForwardBatch
from ninelives.kernels.buffers import row_table
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.interface import Floats
from ninelives.messages.grammar import Grammar
from ninelives.messages.steps import Sampling
from ninelives.specs.device import is_on_cuda
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]
_Replays = dict[tuple[BatchShape, str], Replay]  # by their shape and the name of their work

_CHECKED_STEPS = 3
_DECISIVE_BIAS = 1e4


class Graphs:
    """Each shape has two: the whole step, and the forward pass alone for a step with grammars.

    A shape whose graphs failed is still padded, so that it meets only kernels that have been compiled.
    """

    def __init__(self, runner: Runner, capture: Capture) -> None:
        self.replayed_steps = 0
        self._runner = runner
        self._capture = capture
        self._shapes: list[BatchShape] = []  # the cheapest first
        self._replays: _Replays = {}
        self._seen: list[Floats] | None = None  # each step's hidden states, while a shape is checked

    def shape_for(self, shape: BatchShape) -> BatchShape:
        if shape.is_decode:
            for padded in self._shapes:
                if padded.holds(shape):
                    return padded
        return shape

    def run(self, batch: ForwardBatch, work: Callable[[ForwardBatch], Tensor]) -> Tensor:
        replay = self._replays.get((batch.shape, work.__name__))
        hidden = replay() if replay else work(batch)
        if self._seen is None:
            self.replayed_steps += replay is not None
        else:
            self._seen.append(self._runner.loaded.kernels.download(hidden)[batch.host.token_rows >= 0])
        return hidden

    def add(self, shape: BatchShape) -> None:
        """Capture a shape, and keep its graphs if they agree with the kernels run one by one. Else raise.

        Add the largest first. NCCL needs all ranks to replay a collective or all to launch it, so a failure
        on one rank is a failure on all. A rank that may have missed a pass raises StartupError.
        """
        self._shapes = sorted([*self._shapes, shape], key=lambda one: (one.drafts, one.tokens))
        kept, self._replays = self._replays, {}
        try:
            new, failure = self._try(shape)
        except (RuntimeError, MemoryError) as error:
            if not self._has_peers:
                raise
            raise StartupError(
                f"The graph of {shape.tokens} tokens failed on rank {self._runner.spec.rank}: "
                f"{first_line(error)}; use --enforce-eager."
            ) from None
        finally:
            self._replays = kept
        if failure:
            raise failure
        self._replays |= new

    @property
    def _has_peers(self) -> bool:
        """The self-check runs one rank of several alone."""
        return self._runner.agree is not None

    def _try(self, shape: BatchShape) -> tuple[_Replays, Exception | None]:
        """Return a shape's graphs, and why they must not be kept. A failure leaves out no pass."""
        spec, failure = self._runner.spec, self._failure_of_any_rank(self._capture_both(shape))
        if failure:
            self._replays = {}
        # The graphs go first, or they might read what they should have written.
        try:
            ours = self._run_dummies(shape)
        except InvariantError:
            if spec.ranks > 1:
                raise  # it has missed passes that its peers ran
            failure = failure or Disagreement("it is losing track of where the rows start")
        new, self._replays = self._replays, {}
        expected = self._run_dummies(shape)
        if failure:
            return new, failure
        try:
            if ours[1] != expected[1]:
                raise Disagreement("it is not sampling the same tokens")
            for step in zip(ours[0], expected[0], strict=True):
                require_close(*step, spec.dtype)
        except Disagreement as error:
            failure = error
        return new, self._failure_of_any_rank(failure)

    def _capture_both(self, shape: BatchShape) -> Exception | None:
        loaded, stepper, failure = self._runner.loaded, self._runner.stepper, None
        with loaded.kernels.guard():
            batch = loaded.buffers.fill(shape, row_table([]))  # capturing runs it, on nothing but padding
            stepper.plan(batch)
            for work in (stepper.whole, stepper.forward):
                try:
                    self._replays[shape, work.__name__] = self._capture(partial(work, batch))
                except RuntimeError as error:
                    failure = error
        return failure

    def _failure_of_any_rank(self, own: Exception | None) -> Exception | None:
        if not self._has_peers:
            return own
        spec = self._runner.spec
        (first,) = least([spec.rank if own else spec.ranks])
        return own or (Disagreement(f"it failed on rank {first}") if first < spec.ranks else None)

    def _run_dummies(self, shape: BatchShape) -> tuple[list[Floats], list[object]]:
        """Run ragged steps that fill the shape or the pools, and return their hidden states and tokens.

        A bias decides each row's tokens, since two runs may round otherwise. The second step reverses the
        rows, the third drops one, and a fourth has a grammar.
        """
        spec, run = self._runner.spec, DummyRun(self._runner, has_adapter=shape.has_adapters)
        drafts = min(shape.drafts, (run.room - 1) // _CHECKED_STEPS - 1)
        if drafts < 0:
            return [], []
        reach = _CHECKED_STEPS * (1 + drafts)
        most = min(len(run.pages) // cdiv(reach, spec.page_size), len(run.slots) or shape.rows, shape.rows)
        count = min(most, cdiv(shape.tokens, 1 + drafts))
        tokens = np.random.default_rng(shape.tokens).integers(spec.model.vocab_size, size=(count, 2)).tolist()
        leases = [
            run.open([one], Sampling(logit_bias=((other, _DECISIVE_BIAS),)), reach) for one, other in tokens
        ]
        spare, own_drafts = shape.tokens - count, {}
        for lease in leases:
            own_drafts[lease] = min(max(drafts - lease % 2, 0), spare)
            spare -= own_drafts[lease]
        shapes, self._shapes, self._seen = self._shapes, [shape], []
        try:
            results = run.step(dict.fromkeys(leases, 1))
            results += run.step(dict.fromkeys(leases[::-1], 1), own_drafts)
            results += run.step(dict.fromkeys(leases[1:] or leases, 1), own_drafts)
            run = DummyRun(self._runner, has_adapter=shape.has_adapters)
            constrained = Sampling(grammar=Grammar(), logit_bias=((tokens[0][0], _DECISIVE_BIAS),))
            results += run.step({run.open(tokens[0][1:], constrained, 1): 1})
            return self._seen, [(result.tokens, result.fault) for result in results]
        finally:
            self._shapes, self._seen = shapes, None


def open_graphs(runner: Runner) -> Graphs:
    """Give the runner graphs, with no shape yet. Under Triton's interpreter they only pad."""
    graphs = Graphs(runner, cuda.Capturer() if is_on_cuda(runner.spec.kernels) else lambda work: work)
    runner.stepper.replays = graphs
    return graphs


def padded_shapes(spec: WorkerSpec, size: int) -> list[BatchShape]:
    """The shapes for one of the spec's sizes: one that verifies drafts, and one that only decodes.

    With LoRA each has a second, so that a step with no adapter launches none of its kernels.
    """
    rows, shapes = min(size, spec.device.max_rows), []
    if drafts := min(spec.max_drafts, size - 1):
        tokens = min(size, rows * (1 + drafts))
        shapes.append(BatchShape(rows, tokens, tokens, 1 + drafts, drafts, is_decode=True, is_padded=True))
    if not any(rows <= smaller < size for smaller in spec.device.graph_sizes):
        shapes.append(BatchShape(rows, rows, rows, 1, 0, is_decode=True, is_padded=True))
    return shapes + [shape._replace(has_adapters=True) for shape in shapes if spec.lora]
