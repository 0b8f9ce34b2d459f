"""`python -m benchmarks.gpu_check.stage STAGE FIRST OPTIONS PARENT_PID`: runs a stage from one check."""

import faulthandler
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable

import msgspec

from benchmarks.gpu_check.options import KERNEL_STAGES, Checks, Options, Skipped
from benchmarks.gpu_check.report import Finding
from ninelives.actors.child import die_with

_HOMES = {
    "machine": "machine.checks",
    "kernels": "parity.kernels",
    "engines": "parity.engines",
    "graphs": "parity.graphs",
    "flashinfer": "parity.flashinfer",
    "faults": "faults.checks",
    "shapes-dense": "timing.dense_shapes",
    "shapes-hybrid": "timing.hybrid_shapes",
    "time-dense": "timing.dense",
    "time-hybrid": "timing.hybrid",
    "transformers": "rival.checks",
}


def find_checks(stage: str, options: Options) -> Checks:
    is_part = stage in KERNEL_STAGES
    module, name = _HOMES["kernels" if is_part else stage].split(".")
    part = (KERNEL_STAGES.index(stage), len(KERNEL_STAGES)) if is_part else ()
    return getattr(importlib.import_module(f"benchmarks.gpu_check.{module}"), name)(options, *part)


def main(find: Callable[[str, Options], Checks] = find_checks) -> None:
    stage, first, options, parent = sys.argv[1:]
    die_with(int(parent))
    faulthandler.enable()
    answers = os.dup(1)
    os.dup2(2, 1)
    checks = find(stage, msgspec.json.decode(options, type=Options))
    os.write(answers, msgspec.json.encode(list(checks)) + b"\n")
    for name, check in list(checks.items())[int(first) :]:
        print(f"== {name}", flush=True)
        finding, began, is_spoilt = Finding(stage, name, "passed"), time.monotonic(), False
        try:
            finding.figures = check() or {}
        except Skipped as reason:
            finding.outcome, finding.detail = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            finding.outcome, finding.detail = (
                "failed",
                " ".join(f"{type(error).__name__}: {error}".split())[:400],
            )
            is_spoilt = isinstance(error, RuntimeError)  # as CUDA's errors are, which may be sticky
        finding.seconds = round(time.monotonic() - began, 1)
        os.write(answers, msgspec.json.encode(finding) + b"\n")
        if is_spoilt:
            break
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
