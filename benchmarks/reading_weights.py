"""Reads every weight as the worker does, and by safetensors: python benchmarks/reading_weights.py FILE

Each way has a process of its own, so that its imports count, as they do when a worker is replaced.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.stored import CARRIERS


def by_mapping(path: Path) -> None:
    checkpoint = Checkpoint.open(path.parent)
    with safe_open(path, "numpy") as file:
        for name in checkpoint.names():
            shape = file.get_slice(name).get_shape()
            checkpoint.take(name, *shape, dtypes=list(CARRIERS)).view().view(np.uint8).max()


def by_numpy(path: Path) -> None:
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            file.get_tensor(name).view(np.uint8).max()


def by_torch(path: Path) -> None:
    import torch

    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            file.get_tensor(name).view(torch.uint8).numpy().max()


def measure(read: Callable[[Path], None], path: Path) -> str:
    began = time.perf_counter()
    try:
        read(path)
    except (TypeError, AttributeError) as error:
        return f"fails: {error}"
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.perf_counter() - began:.2f} s, and a peak of {peak_mib:.0f} MiB resident"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the model.safetensors of a model that has no shards")
    path = parser.parse_args().file
    by_mapping(path)  # fills the page cache
    for read in (by_mapping, by_numpy, by_torch):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            print(f"{read.__name__}: {process.apply(measure, (read, path))}")


if __name__ == "__main__":
    main()
