"""Checks that a request gets the same bits however it is scheduled, as --deterministic promises.

It runs one layer of each kind, with made-up weights. A cache hit or a recovery is one more cut of the prompt.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.encoder_runner import EncoderRunner
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import assemble_alone
from ninelives.kernels import open_chosen
from ninelives.kernels.compare import Disagreement
from ninelives.messages.steps import Sampling, Score
from ninelives.selfcheck.shapes import shallow
from ninelives.specs.device import is_on_cuda
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import TUNED_ROWS, fewest_rows
from ninelives.specs.worker import WorkerSpec

GPU_PROMPT, INTERPRETED_PROMPT = 2600, 21  # on a GPU, a split of the keys then has more than one stripe
_OUTPUT = 3
_NEIGHBOUR_REACH = len(TUNED_ROWS) + 1 + _OUTPUT  # the other rows decode in every step
_SAMPLING = Sampling(seed=1, logprobs=2, prompt_logprobs=1)


def check_invariance(spec: WorkerSpec) -> None:
    """Raises Disagreement."""
    length = GPU_PROMPT if is_on_cuda(spec.kernels) else INTERPRETED_PROMPT
    if spec.model.is_encoder:
        _check_encoder(spec, length)
        return
    # Each number of rows that has kernels of its own, as a chunk and as a batch.
    sizes = [size for size in map(fewest_rows, TUNED_ROWS) if 2 * size < length]
    chunks = [*sizes, length - sum(sizes)]
    batches = [size for size in sizes[1:] if size < TUNED_ROWS[3]]
    runner = _open(spec, length, max(batches))
    prompt = np.random.default_rng(0).integers(spec.model.vocab_size, size=length).tolist()
    schedules = {
        "in chunks": (chunks, 1, 0),
        "in chunks, the longest first": (chunks[::-1], 2, 0),
        **{f"in a batch of {rows}": ([length - 1, 1], rows, 0) for rows in batches},
        **({"with drafts": ([length], 1, spec.max_drafts)} if spec.max_drafts else {}),
    }
    alone = _scores(runner, prompt, [length], 1, 0)
    for name, schedule in schedules.items():
        if _scores(runner, prompt, *schedule) != alone:
            raise Disagreement(f"a request gets other logprobs {name} than whole and alone")


def _check_encoder(spec: WorkerSpec, tokens: int) -> None:
    """An encoder's inputs are never chunked, so only the rest of the batch varies."""
    small = replace(spec, model=replace(spec.model, num_layers=2), load_format="dummy")
    runner = EncoderRunner(small, assemble_alone(small, open_chosen(small)))
    draw = np.random.default_rng(0).integers
    for length in (3, min(tokens, spec.max_length)):
        own = draw(spec.model.vocab_size, size=length).tolist()
        alone = runner.encode([own])
        for rows in (size for size in map(fewest_rows, TUNED_ROWS) if 2 * size < tokens):
            if runner.encode([*draw(spec.model.vocab_size, size=(rows, 1)).tolist(), own])[-1:] != alone:
                raise Disagreement(f"an input gets other values behind {rows} more than alone")


def _open(spec: WorkerSpec, length: int, rows: int) -> Runner:
    reach = length + _OUTPUT * (1 + spec.max_drafts)
    small = replace(
        spec,
        model=shallow(spec.model),
        load_format="dummy",
        max_length=reach + 1,
        max_step_tokens=reach + rows,
        num_pages=cdiv(reach, spec.page_size) + rows * cdiv(_NEIGHBOUR_REACH, spec.page_size),
        num_window_pages=0,
        num_slots=rows if spec.num_slots else 0,
        device=replace(
            spec.device, outlives=False, graph_sizes=(), max_rows=rows, max_leases=rows, max_logprobs=2
        ),
    )
    return Runner(small, assemble_alone(small, open_chosen(small)))


def _scores(runner: Runner, prompt: list[int], chunks: Sequence[int], rows: int, drafts: int) -> list[Score]:
    """Run the prompt in these chunks and decode, as the last of so many rows."""
    spec, run = runner.spec, DummyRun(runner)
    others = [
        run.open([token], Sampling(), _NEIGHBOUR_REACH) for token in np.resize(prompt, rows - 1).tolist()
    ]
    lease, neighbours = run.open(prompt, _SAMPLING, spec.max_length - 1), dict.fromkeys(others, 1)
    results = [run.step(neighbours | {lease: count})[-1] for count in chunks]
    results += [run.step(neighbours | {lease: 1}, {lease: drafts})[-1] for _ in range(_OUTPUT - 1)]
    scores = [score for result in results for score in (*(result.prompt_scores or ()), *result.scores)]
    if len(scores) < len(prompt) - 1 + _OUTPUT:
        raise Disagreement("its logits are not finite")
    return scores[: len(prompt) - 1 + _OUTPUT]
