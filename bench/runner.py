"""Times the runner alone, with no host and no HTTP.

python bench/runner.py [--model ID_OR_FOLDER] [--kernels cpu] [--dtype bfloat16] [ROWSxPROMPTxOUTPUT ...]
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from ninelives.gpu.worker.runner import Runner, warm_up
from ninelives.messages import Opening, Plan, Row, Sampling
from ninelives.specs.model import read_spec
from ninelives.specs.worker import WorkerSpec

PAGE_SIZE = 16


def pages_for(prompt: int, output: int) -> int:
    return -(-(prompt + output) // PAGE_SIZE)


def measure(
    runner: Runner, epoch: int, vocab_size: int, rows: int, prompt: int, output: int
) -> dict[str, float]:
    """Prefill every row in one step, then decode them together."""
    pages, openings, batch = pages_for(prompt, output), [], []
    for lease in range(rows):
        tokens = tuple(random.choices(range(vocab_size), k=prompt))
        openings.append(Opening(lease, tokens, prompt, Sampling(seed=lease, top_k=40), prompt))
        batch.append(Row(lease, 0, prompt, tuple(range(lease * pages, (lease + 1) * pages))))
    seconds = []
    for step in range(output):
        start = time.perf_counter()
        runner.execute(Plan(epoch, step, [], openings, batch))
        seconds.append(time.perf_counter() - start)
        openings, batch = [], [Row(row.lease, row.end, row.end + 1, ()) for row in batch]
    figures = {"prefill_tokens_per_s": rows * prompt / seconds[0]}
    if output > 1:
        figures["output_tokens_per_s"] = rows * output / sum(seconds)
        figures["median_step_ms"] = 1e3 * statistics.median(seconds[1:])
        figures["fastest_step_ms"] = 1e3 * min(seconds[1:])
    return {name: round(value, 1) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["1x16x128", "16x64x128", "1x1024x1"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--kernels", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    shapes = [tuple(map(int, workload.split("x"))) for workload in options.workloads]
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model*.safetensors"])
    model = read_spec(AutoConfig.from_pretrained(folder).to_dict())
    spec = WorkerSpec(
        folder=folder,
        model=model,
        kernels=options.kernels,
        dtype=options.dtype,
        page_size=PAGE_SIZE,
        num_pages=max(rows * pages_for(prompt, output) for rows, prompt, output in shapes),
        max_length=model.max_length,
        max_step_tokens=max(rows * prompt for rows, prompt, _ in shapes),
    )
    warm_up(spec.kernels)
    start, before = time.perf_counter(), psutil.Process().memory_info().rss
    runner = Runner(spec, lambda done, total: None)
    runner.canary()
    grown = psutil.Process().memory_info().rss - before
    print(json.dumps({"load_s": round(time.perf_counter() - start, 3), "loaded_mib": grown >> 20}))
    for epoch, (workload, shape) in enumerate(zip(options.workloads, shapes, strict=True)):
        print(
            json.dumps({"workload": workload} | measure(runner, epoch, model.vocab_size, *shape)), flush=True
        )


if __name__ == "__main__":
    main()
