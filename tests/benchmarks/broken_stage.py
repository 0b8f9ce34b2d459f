"""A stage of `make gpu-check` whose checks fail in every way."""

import ctypes
import time

from benchmarks.gpu_check import stage
from benchmarks.gpu_check.options import Skipped, require

spoilt = []


def fail(error):
    raise error


def spoil():
    spoilt.append(True)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


CHECKS = {
    "wrong": lambda: require(False, "off by one"),
    "absent": lambda: fail(Skipped("no GPU")),
    "sticky": spoil,
    "fresh": lambda: require(not spoilt, "the spoilt process went on"),
    "crashing": lambda: ctypes.string_at(0),
    "sound": lambda: {"answer": 42},
}
HANGING = {"hanging": lambda: time.sleep(3600), "late": dict}

if __name__ == "__main__":
    stage.main(lambda name, options: {"graphs": HANGING, "faults": CHECKS}[name])
