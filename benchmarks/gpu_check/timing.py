"""The real models' shapes with made-up FP8 weights: their self-check, and their speed through the engine."""

import asyncio
import statistics
import time
from collections import Counter
from functools import partial
from typing import Any

from benchmarks.gpu_check import models
from benchmarks.gpu_check.engines import prompts, recorded_steps, require_calm, watched_engine
from benchmarks.gpu_check.options import Checks, Figures, Options, Skipped, require
from benchmarks.gpu_check.watched import Step
from ninelives.config.backend import expected_memory
from ninelives.config.files import read_model
from ninelives.config.memory import format_bytes
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.manifest import weight_bytes
from ninelives.selfcheck import tasks
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.process import run_tasks
from ninelives.specs.model import ModelSpec
from ninelives.specs.worker import WorkerSpec

LEAST_STEPS = 8  # of one size, for a median
MOST_WEIGHTS_SHARE = 0.82  # of a GPU; more leaves no room to serve


def dense_shapes(options: Options) -> Checks:
    return {models.DENSE: partial(_check_shapes, models.DENSE, options)}


def hybrid_shapes(options: Options) -> Checks:
    return {models.HYBRID: partial(_check_shapes, models.HYBRID, options)}


def dense(options: Options) -> Checks:
    return _timings(models.DENSE, options)


def hybrid(options: Options) -> Checks:
    return _timings(models.HYBRID, options)


def _flags(options: Options) -> dict[str, Any]:
    """Only the sizes that are timed are captured, which saves compiling the others' kernels."""
    return {
        "load_format": "dummy",
        "max_model_len": 1024,
        "max_num_batched_tokens": 2048,
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": [1, 32, *range(64, 257, 64)]},
        "kernels": options.kernels,
    }


def _worker_spec(name: str, options: Options) -> WorkerSpec:
    folder, settings = models.write_config(name, options), EngineSettings(**_flags(options))
    model, memory = read_model(folder)[0], expected_memory(settings)
    if (size := weight_bytes(model)) > MOST_WEIGHTS_SHARE * memory.total_bytes:
        raise Skipped(f"its weights take {format_bytes(size)} of {format_bytes(memory.total_bytes)}")
    return resolve(name, folder, model, settings, memory).worker


def _check_shapes(name: str, options: Options) -> None:
    """The start-up check, carried on past a failure. It also compiles the kernels before they are timed."""
    spec = _worker_spec(name, options)
    left, problems = tasks.checks_for(spec), []
    while left:
        order = tasks.TaskList(spec, 1, [tasks.OPEN, *left])
        opened, *answers = asyncio.run(run_tasks(order, lambda task: 3600))
        require(not opened.problem, opened.problem)
        problems += [
            f"{task}: {one.problem}" for task, one in zip(left, answers, strict=False) if one.problem
        ]
        left = left[len(answers) :]
    require(not problems, "; ".join(problems))
    cache = ResultCache(spec)
    cache.write(cache.kernels_key(spec), [])


def _timings(name: str, options: Options) -> Checks:
    def run() -> Figures:
        try:
            return asyncio.run(_time(name, options))
        except StartupError as error:
            if "--enforce-eager" not in str(error):
                raise
            return asyncio.run(_time(name, options, enforce_eager=True)) | {
                "without_graphs_because": str(error)
            }

    return {name: run}


async def _time(name: str, options: Options, **flags: Any) -> Figures:
    folder, spec, began, timed = options.place(name), _worker_spec(name, options).model, time.monotonic(), []
    async with watched_engine(folder, options, **_flags(options), **flags) as engine:
        start_s, pool = round(time.monotonic() - began, 1), engine.status().pool.total
        for batch in models.batches(options):
            known, given = len(recorded_steps(folder)), prompts(*[models.PROMPT_TOKENS] * batch)
            options_of_call = {"max_tokens": models.OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
            await asyncio.gather(*(engine.generate(prompt, **options_of_call) for prompt in given))
            timed.append(summarise(recorded_steps(folder)[known:], spec))
        require_calm(engine)
    models.note_batches(name, options, [one["batch"] for one in timed])
    kv_cache = format_bytes(pool * EngineSettings().block_size * spec.kv_bytes_per_token("bfloat16"))
    return {"start_s": start_s, "kv_cache": kv_cache, "batches": timed}


def summarise(steps: list[Step], spec: ModelSpec) -> Figures:
    """Time the largest batch that decoded for a while. That is all that was sent, or all that fits."""
    decoding = [step for step in steps if step.tokens == step.rows]
    counts = Counter(step.rows for step in decoding)
    rows = max((rows for rows, count in counts.items() if count >= LEAST_STEPS), default=0)
    require(rows, f"no batch decoded for {LEAST_STEPS} steps")
    chosen = [step for step in decoding if step.rows == rows]
    period_s = statistics.median(step.period_s for step in chosen)
    return {
        "batch": rows,
        "tokens_per_s": round(rows / period_s, 1),
        "gb_per_s": round(models.step_bytes(spec, rows) / period_s / 1e9, 3),
        "idle_share": round(statistics.median(1 - step.busy_s / step.period_s for step in chosen), 4),
        "python_ms": round(1e3 * statistics.median(step.python_s for step in chosen), 3),
        "is_replayed": all(step.is_replayed for step in chosen),
    }
