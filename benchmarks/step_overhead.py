"""Times the Python of a `triton` worker's decode step, which a GPU must cover to be kept busy.

python -m benchmarks.step_overhead [--rounds 30] [ROWSxCONTEXT ...]

It needs Triton and no GPU. The runner, its buffers, its graphs and its stager are the real ones, and step n+1
is launched before step n is collected, as in a worker. Only the device is stubbed out:

- A replay writes where its rows start, and nothing else. No kernel is launched outside one.
- The graphs are not checked against the kernels.
- The device's memory is the host's, so torch makes each copy with memcpy, and no CUDA event is recorded.

A round is 16 steps, in which each row gains a page. The figure is the fastest round's CPU time for a step.
"""

import argparse
import gc
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu_check import models
from ninelives.config.files import read_model
from ninelives.gpu.worker.graphs import Graphs, Replay, padded_shapes
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import assemble
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.messages.steps import Opening, Plan, Row, Sampling
from ninelives.specs.device import DeviceSpec
from ninelives.specs.worker import WorkerSpec

PAGE_SIZE = ROUND_STEPS = 16
GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 257, 32))  # a GPU's default
SAMPLINGS = {
    "plain": Sampling(top_p=0.9, stop_token_ids=(2,)),
    "penalties": Sampling(top_p=0.9, stop_token_ids=(2,), repetition_penalty=1.1, frequency_penalty=0.5),
}
_epochs = itertools.count()


def stub_capture(work: partial[torch.Tensor]) -> Replay:
    (batch,) = work.args
    starts, hidden = batch.outputs.starts.numpy(), torch.empty(0)
    faults, num_sampled = batch.outputs.faults.numpy(), batch.outputs.num_sampled.numpy()

    def replay() -> torch.Tensor:
        starts[:], faults[:], num_sampled[:] = batch.host.planned_starts, 0, 1
        return hidden

    return replay


def open_runner(max_length: int, vocab_size: int) -> Runner:
    """A step's Python does not depend on the layers, so they are tiny."""
    with tempfile.TemporaryDirectory() as folder:
        config = models.config(models.DENSE, is_tiny=True) | {"vocab_size": vocab_size}
        Path(folder, "config.json").write_text(json.dumps(config))
        model, _ = read_model(Path(folder))
    spec = WorkerSpec(
        folder="",
        model=model,
        kernels="triton",
        dtype="bfloat16",
        load_format="dummy",
        page_size=PAGE_SIZE,
        num_pages=-(-max_length // PAGE_SIZE),
        max_length=max_length,
        max_step_tokens=2048,
        device=DeviceSpec(graph_sizes=GRAPH_SIZES),
    )
    cpu = torch.device("cpu")
    kernels = TritonKernels(spec.dtype, cpu, chip=Chip.of(cpu))
    runner = Runner(spec, assemble(spec, kernels, lambda done, total: None, 1 << 40))
    runner.stepper.replays = graphs = Graphs(runner, stub_capture)
    with mock.patch.object(Graphs, "_run_dummies", return_value=([], [])):
        for size in reversed(GRAPH_SIZES):
            for shape in padded_shapes(spec, size):
                graphs.add(shape)
    return runner


def plans(rows: int, context: int, sampling: Sampling) -> Iterator[Plan]:
    """All but the last token of each prompt is cached. The rows share pages, and end theirs in turn."""
    epoch, lengths = next(_epochs), [context + lease % PAGE_SIZE for lease in range(rows)]
    openings = [Opening(lease, (1,) * size, size, sampling, size) for lease, size in enumerate(lengths)]
    first = [
        Row(lease, size - 1, size, (*range(-(-size // PAGE_SIZE)),)) for lease, size in enumerate(lengths)
    ]
    yield Plan(epoch, 0, [], openings, first)
    for step in itertools.count(1):
        starts = enumerate(size - 1 + step for size in lengths)
        batch = [Row(lease, at, at + 1, () if at % PAGE_SIZE else (at // PAGE_SIZE,)) for lease, at in starts]
        yield Plan(epoch, step, [], [], batch)


def step_ms(runner: Runner, rows: int, context: int, sampling: Sampling, rounds: int) -> float:
    source, graphs, seconds = plans(rows, context, sampling), runner.stepper.replays, []
    replayed = graphs.replayed_steps
    runner.launch(next(source))
    for _ in range(rounds):
        some, began = list(itertools.islice(source, ROUND_STEPS)), time.thread_time()
        for plan in some:
            runner.launch(plan)
            runner.collect()
        seconds.append(time.thread_time() - began)
    tokens = sum(len(row.tokens) for row in runner.collect().rows)
    if (tokens, graphs.replayed_steps - replayed) != (rows, 1 + rounds * ROUND_STEPS):
        raise AssertionError("the steps were not all replayed, or did not give every row a token")
    return 1e3 * min(seconds) / ROUND_STEPS


def measure(workloads: list[str], rounds: int, vocab_size: int) -> dict[str, dict[str, float]]:
    shapes = {workload: tuple(map(int, workload.split("x"))) for workload in workloads}
    runner = open_runner(
        max(context for _, context in shapes.values()) + (rounds + 2) * PAGE_SIZE, vocab_size
    )
    return {
        workload: {name: round(step_ms(runner, *shape, one, rounds), 3) for name, one in SAMPLINGS.items()}
        for workload, shape in shapes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = [f"{rows}x{context}" for rows in (1, 256) for context in (16, 2048, 16384)]
    parser.add_argument("workloads", nargs="*", default=default)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that this thread's time is all of it
    gc.freeze()  # as a worker does
    vocab_size = models.config(models.DENSE, is_tiny=False)["vocab_size"]
    for workload, figures in measure(options.workloads, options.rounds, vocab_size).items():
        print(json.dumps({"workload": workload} | {f"{name}_ms": ms for name, ms in figures.items()}))


if __name__ == "__main__":
    main()
