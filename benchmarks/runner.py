"""Times the runner alone, with no host and no HTTP.

python benchmarks/runner.py [--model ID_OR_FOLDER] [--kernels cpu] [--dtype bfloat16] [--quantization int4]
    [ROWSxPROMPTxOUTPUT ...]
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from ninelives.config.files import read_model
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.startup import start as start_worker
from ninelives.kernels import warm_up
from ninelives.messages.steps import Opening, Plan, Row, Sampling
from ninelives.specs.worker import WorkerSpec

PAGE_SIZE = 16
WORKLOADS = ["1x16x128", "16x64x128", "1x1024x1"]


def local_folder(model: str) -> str:
    patterns = ["*.json", "model*.safetensors"]
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)


def pages_for(prompt: int, output: int) -> int:
    return -(-(prompt + output) // PAGE_SIZE)


def worker_spec(
    folder: str, shapes: list[tuple[int, ...]], quantization: str | None = None, **settings: Any
) -> WorkerSpec:
    """A worker with room for each (rows, prompt, output)."""
    model, _ = read_model(Path(folder))
    return WorkerSpec(
        folder=folder,
        model=replace(model, load_as=quantization, has_int8_tables=settings.get("kernels") == "cpu"),
        page_size=PAGE_SIZE,
        num_pages=max(rows * pages_for(prompt, output) for rows, prompt, output in shapes),
        max_length=model.max_length,
        max_step_tokens=max(rows * prompt for rows, prompt, _ in shapes),
        num_slots=max(rows for rows, _, _ in shapes) if model.recurrent.layers else 0,
        **settings,
    )


def time_steps(
    runner: Runner, spec: WorkerSpec, epoch: int, rows: int, prompt: int, output: int
) -> list[float]:
    """Prefill every row in one step, then decode them together. Return each step's seconds."""
    pages, openings, batch = pages_for(prompt, output), [], []
    for lease in range(rows):
        tokens = tuple(random.choices(range(spec.model.vocab_size), k=prompt))
        slot = lease if spec.num_slots else -1
        openings.append(Opening(lease, tokens, prompt, Sampling(seed=lease, top_k=40), prompt, slot))
        batch.append(Row(lease, 0, prompt, tuple(range(lease * pages, (lease + 1) * pages))))
    seconds = []
    for step in range(output):
        start = time.perf_counter()
        runner.execute(Plan(epoch, step, [], openings, batch))
        seconds.append(time.perf_counter() - start)
        openings, batch = [], [Row(row.lease, row.end, row.end + 1, ()) for row in batch]
    return seconds


def summarise(seconds: list[float], rows: int, prompt: int, output: int) -> dict[str, float]:
    figures = {"prefill_tokens_per_s": rows * prompt / seconds[0]}
    if output > 1:
        figures["output_tokens_per_s"] = rows * output / sum(seconds)
        figures["median_step_ms"] = 1e3 * statistics.median(seconds[1:])
        figures["fastest_step_ms"] = 1e3 * min(seconds[1:])
    return {name: round(value, 1) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--kernels", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--load-format", default="safetensors")
    parser.add_argument("--quantization")
    options = parser.parse_args()
    shapes = [tuple(map(int, workload.split("x"))) for workload in options.workloads]
    spec = worker_spec(
        local_folder(options.model),
        shapes,
        options.quantization,
        kernels=options.kernels,
        dtype=options.dtype,
        load_format=options.load_format,
    )
    warm_up(spec.kernels)
    start, before = time.perf_counter(), psutil.Process().memory_info().rss
    runner, _ = start_worker(spec, lambda done, total: None)
    grown = psutil.Process().memory_info().rss - before
    print(json.dumps({"load_s": round(time.perf_counter() - start, 3), "loaded_mib": grown >> 20}))
    for epoch, (workload, shape) in enumerate(zip(options.workloads, shapes, strict=True)):
        figures = summarise(time_steps(runner, spec, epoch, *shape), *shape)
        print(json.dumps({"workload": workload} | figures), flush=True)


if __name__ == "__main__":
    main()
