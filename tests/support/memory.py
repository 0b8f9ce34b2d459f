"""Measures memory in a process of its own. What earlier tests did to the heap would show in this one."""

import ctypes
import gc
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil

from ninelives.gpu.worker.startup import start


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes() -> int:
    """Without garbage and the freed blocks that glibc keeps, whose number varies from run to run."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def growth_of_a_load(spec):
    """Return the bytes that a worker adds as it loads and answers, and the files that it leaves mapped."""
    load = partial(start, on_progress=lambda done, total: None)  # `driving.load` would import transformers
    load(spec)  # whatever a first load imports is not counted
    before = resident_bytes()
    _runner = load(spec)
    return resident_bytes() - before, [mapping.path for mapping in psutil.Process().memory_maps()]
