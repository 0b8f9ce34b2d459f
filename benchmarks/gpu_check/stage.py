"""`python -m benchmarks.gpu_check.stage STAGE FIRST OPTIONS PARENT_PID`: runs a stage from one check."""

import faulthandler
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable

import msgspec

from benchmarks.gpu_check.models import DENSE, DENSE_BF16, GEMMA, GPT_OSS, HYBRID, MOE
from benchmarks.gpu_check.options import KERNEL_STAGES, Checks, Options, Skipped
from benchmarks.gpu_check.report import Finding
from ninelives.actors.child import die_with

# The module and the function that give a stage's checks, and what that function takes beside the options.
_HOMES: dict[str, tuple[str, *tuple[object, ...]]] = {
    "machine": ("machine.checks",),
    **{stage: ("parity.kernels", part, len(KERNEL_STAGES)) for part, stage in enumerate(KERNEL_STAGES)},
    "engines": ("parity.engines",),
    "graphs": ("parity.graphs",),
    "flashinfer": ("parity.flashinfer",),
    "faults": ("faults.checks",),
    "shapes-dense": ("shapes.checks", DENSE),
    "shapes-hybrid": ("shapes.checks", HYBRID),
    "shapes-moe": ("shapes.checks", MOE),
    "shapes-gemma": ("shapes.checks", GEMMA, "fp8"),
    "shapes-gpt-oss": ("shapes.checks", GPT_OSS),
    "tuning": ("tuning.checks",),
    "time-bf16": ("speed.one_stream_checks", "time-bf16", DENSE_BF16),
    "time-dense": ("speed.checks", "time-dense", DENSE),
    "time-hybrid": ("speed.checks", "time-hybrid", HYBRID),
    "time-moe": ("speed.checks", "time-moe", MOE),
    "idle": ("idle.checks",),
    "deterministic": ("determinism.checks", "deterministic", DENSE),
    "deterministic-moe": ("determinism.checks", "deterministic-moe", MOE),
    "deterministic-cost": ("determinism.cost_checks",),
}


def find_checks(stage: str, options: Options) -> Checks:
    home, *arguments = _HOMES[stage]
    module, name = home.split(".")
    return getattr(importlib.import_module(f"benchmarks.gpu_check.{module}"), name)(options, *arguments)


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
