"""Measures this machine's limits, with none of the project's kernels: python benchmarks/limits.py"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ninelives import machine
from ninelives.kernels.memory import reserve

SIZE_BYTES, SIDE, TRIES = 1 << 30, 2048, 15


def fastest_s(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(TRIES))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    threads, memory = machine.thread_count(), reserve(SIZE_BYTES).view(np.int32)
    memory[:] = 1
    with ThreadPoolExecutor(threads) as pool:
        read_s = fastest_s(lambda: list(pool.map(np.max, np.array_split(memory, threads))))
    square = np.ones((SIDE, SIDE), np.float32)
    product_s = fastest_s(lambda: square @ square)
    print(f"{threads} threads read memory at {SIZE_BYTES / read_s / 1e9:.1f} GB/s.")
    print(f"BLAS multiplies fp32 matrices at {2 * SIDE**3 / product_s / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
