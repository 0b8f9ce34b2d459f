"""Takes a worker from a spec to its first plan: it loads, warms up, records and runs the canary."""

import logging
import time
from collections.abc import Callable
from typing import Any, cast

from msgspec.structs import replace

from ninelives.errors import StartupError, first_line
from ninelives.gpu.worker.comparison import compare
from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.encoder_runner import EncoderRunner
from ninelives.gpu.worker.pooling_runner import PoolingRunner, canary_of
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import set_up
from ninelives.gpu.worker.warm_up import warm_up
from ninelives.kernels.compare import Disagreement
from ninelives.messages.steps import Sampling
from ninelives.messages.workers import Loaded
from ninelives.models.interface import TransformersCode
from ninelives.models.registry import TRANSFORMERS
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

_CANARY_TOKENS = (1, 2, 3, 5)
_CANARY_SAMPLING = Sampling(seed=9, top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=0)


def start(spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> tuple[Any, Loaded]:
    """Return a runner that is ready for plans, and what the host must know of it. Raises StartupError."""
    runner: Runner | EncoderRunner
    if spec.model.is_encoder:
        runner = EncoderRunner(spec, set_up(spec, on_progress))
        if is_on_cuda(spec.kernels):
            runner.warm_up()
    else:
        runner = (PoolingRunner if spec.model.pooling else Runner)(spec, set_up(spec, on_progress))
        prepare(runner)
    loaded = report(runner)
    if is_on_cuda(spec.kernels):
        from ninelives.kernels.cuda import report_compiling  # it imports torch

        report_compiling()
    return runner, loaded


def report(runner: Runner | EncoderRunner) -> Loaded:
    began, answer = time.perf_counter(), canary(runner)
    return Loaded(answer, time.perf_counter() - began, runner.loaded.fingerprints, runner.loaded.memory)


def prepare(runner: Runner) -> None:
    spec = runner.spec
    if spec.ranks > 1:
        from ninelives.gpu.worker.peers import first_proposal, least  # they import torch

        runner.agree = first_proposal
        if runner.verifier:
            runner.verifier.least = least
    if is_on_cuda(spec.kernels):
        warm_up(runner)
    if spec.model.family == TRANSFORMERS:
        compare(runner, cast(TransformersCode, runner.loaded.model))
    elif spec.kernels == "cpu" and spec.ranks == 1 and not spec.model.pooling:
        runner.stepper.replays = cast(Any, runner.loaded.kernels).recordings()
    elif spec.device.graph_sizes:
        _capture_all(runner)


def canary(runner: Runner | EncoderRunner) -> list[float]:
    """Return a few logprobs of fixed tokens, or pooled values. Raises StartupError if they are not finite."""
    if isinstance(runner, EncoderRunner):
        tokens = [token % runner.spec.model.vocab_size for token in _CANARY_TOKENS[: runner.spec.max_length]]
        return canary_of(runner.encode([tokens])[0], runner.spec)
    spec, run = runner.spec, DummyRun(runner)
    tokens = [token % spec.model.vocab_size for token in _CANARY_TOKENS[: min(run.room, spec.max_length - 1)]]
    # Processed scores would jump if rounding moved a token across the cut of top_p.
    sampling = replace(_CANARY_SAMPLING, top_p=1.0) if "processed" in spec.logprobs_mode else _CANARY_SAMPLING
    lease = run.open(tokens, Sampling() if spec.model.pooling else sampling, len(tokens))
    results = []
    for first in range(0, len(tokens), spec.max_step_tokens):
        results += run.step({lease: min(spec.max_step_tokens, len(tokens) - first)})
    if spec.model.pooling:
        return canary_of(results[-1], spec)
    if not results[-1].scores:
        raise StartupError(
            f"The model gives non-finite logits in {spec.dtype}; check its weights and --dtype."
        )
    scores = [score for result in results for score in (*(result.prompt_scores or ()), *result.scores)]
    return [*(score.logprob for score in scores), *scores[-1].top_logprobs]


def _capture_all(runner: Runner) -> None:
    """The self-check has tried these shapes, so what fails here is due to the real weights or the peers."""
    from ninelives.gpu.worker import graphs  # it imports torch

    spec, opened = runner.spec, graphs.open_graphs(runner)
    for size in reversed(spec.device.graph_sizes):
        for shape in graphs.padded_shapes(spec, size):
            try:
                opened.add(shape)
            except (RuntimeError, MemoryError, Disagreement) as error:
                failure = f"The graph of {size} tokens failed its check: {first_line(error)}"
                if spec.device.is_named:
                    raise StartupError(f"{failure}; use --enforce-eager.") from None
                logging.getLogger("ninelives").warning("%s; such steps run without one.", failure)
