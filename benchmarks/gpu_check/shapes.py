"""The self-check on the real models' shapes, carried on past a failure."""

import asyncio
from functools import partial

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Checks, Options, require
from ninelives.selfcheck import tasks
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.process import run_tasks


def checks(options: Options, model: str, kv_cache_dtype: str = "auto") -> Checks:
    return {model: partial(_check, model, options, kv_cache_dtype)}


def _check(name: str, options: Options, kv_cache_dtype: str) -> None:
    """It also compiles the kernels before they are timed."""
    spec = models.worker_spec(name, options, kv_cache_dtype=kv_cache_dtype)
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
