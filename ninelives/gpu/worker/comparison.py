"""Runs the steps on which a model that is transformers' own code is compared with transformers."""

from collections.abc import Iterator, Sequence

import numpy as np

from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.runner import Runner
from ninelives.messages.steps import Sampling
from ninelives.models.interface import TransformersCode
from ninelives.specs.rounding import cdiv

PROMPT_TOKENS, NEIGHBOUR_TOKENS = 24, 9


def compare(runner: Runner, model: TransformersCode) -> None:
    """Raises StartupError. Pools or steps that are too small for the two prompts shorten them."""
    spec, run = runner.spec, DummyRun(runner)
    generator, room = np.random.default_rng(0), min(run.room, spec.max_length - 1)
    is_batched = min(len(run.pages), spec.device.max_rows, spec.max_step_tokens) > 1
    beside = min(NEIGHBOUR_TOKENS, spec.page_size, room) if is_batched else 0
    length = min(PROMPT_TOKENS, room, (len(run.pages) - is_batched) * spec.page_size)
    prompt, neighbour = (
        generator.integers(spec.model.vocab_size, size=size).tolist() for size in (length, beside)
    )
    model.compare(
        prompt, _steps(run, prompt, neighbour, spec.max_step_tokens), spec.model.kv_dtype or spec.dtype
    )


def _steps(run: DummyRun, prompt: Sequence[int], neighbour: Sequence[int], most: int) -> Iterator[int]:
    """Each step has half of both prompts, the neighbour's first, unless that is more than a step holds."""
    lengths = {
        run.open(tokens, Sampling(), len(tokens)): len(tokens) for tokens in (neighbour, prompt) if tokens
    }
    left, own = dict(lengths), max(lengths)
    while left[own]:
        counts = {
            lease: min(left[lease], cdiv(length, 2), most // len(lengths))
            for lease, length in lengths.items()
            if left[lease]
        }
        run.step(counts)
        left = {lease: count - counts.get(lease, 0) for lease, count in left.items()}
        yield counts[own]
