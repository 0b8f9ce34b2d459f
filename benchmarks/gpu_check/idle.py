"""How long the GPU waits between steps, by its own clock. No client of the server can see that."""

import asyncio
import statistics
from collections import Counter

from benchmarks.gpu_check import models
from benchmarks.gpu_check.engines import prompts, recorded_steps, require_calm, watched_engine
from benchmarks.gpu_check.options import Checks, Figures, Options, require
from benchmarks.gpu_check.watched import Step
from ninelives.specs.model import ModelSpec

PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64
BATCHES, TINY_BATCHES = (1, 32, 256), (1, 2, 4)
LEAST_STEPS = 8  # of one size, for a median


def checks(options: Options) -> Checks:
    return {models.DENSE: lambda: asyncio.run(_time(models.DENSE, options))}


async def _time(name: str, options: Options) -> Figures:
    folder, spec, timed = options.place(name), models.worker_spec(name, options).model, []
    async with watched_engine(folder, options, **models.flags(options)) as engine:
        for batch in TINY_BATCHES if options.is_tiny else BATCHES:
            known, given = len(recorded_steps(folder)), prompts(*[PROMPT_TOKENS] * batch)
            options_of_call = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
            await asyncio.gather(*(engine.generate(prompt, **options_of_call) for prompt in given))
            timed.append(summarise(recorded_steps(folder)[known:], spec))
        require_calm(engine)
    return {"batches": timed}


def summarise(steps: list[Step], spec: ModelSpec) -> Figures:
    """Time the largest batch that decoded for a while. That is all that was sent, or all that fits."""
    decoding = [step for step in steps if step.tokens == step.rows]
    counts = Counter(step.rows for step in decoding)
    rows = max((rows for rows, count in counts.items() if count >= LEAST_STEPS), default=0)
    require(rows, f"no batch decoded for {LEAST_STEPS} steps")
    chosen = [step for step in decoding if step.rows == rows]
    period_s = statistics.median(step.period_s for step in chosen)
    size_bytes = models.step_bytes(spec, rows, PROMPT_TOKENS + OUTPUT_TOKENS // 2)
    return {
        "batch": rows,
        "step_ms": round(1e3 * period_s, 3),
        "gb_per_s": round(size_bytes / period_s / 1e9, 3),
        "idle_share": round(statistics.median(1 - step.busy_s / step.period_s for step in chosen), 4),
        "python_ms": round(1e3 * statistics.median(step.python_s for step in chosen), 3),
        "is_replayed": all(step.is_replayed for step in chosen),
    }
