"""Tries the CUDA path on this machine's GPU, and times it.

python -m benchmarks.gpu_check [--kernels triton] [--minutes 9.5] [--folder build/gpu-check] [STAGE ...]
"""

import argparse
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check.options import KERNEL_STAGES, Options
from benchmarks.gpu_check.report import Finding, line, write_report
from benchmarks.gpu_check.supervise import run_stage

# These run at once, since they mostly wait for compilers. The others need the GPU to themselves.
TOGETHER = (
    "shapes-moe",
    "shapes-gemma",
    "shapes-gpt-oss",
    "shapes-hybrid",
    "shapes-dense",
    "faults",
    "graphs",
    "engines",
    *KERNEL_STAGES,
    "flashinfer",
)
ALONE = (
    "tuning",
    "time-bf16",
    "time-dense",
    "time-hybrid",
    "time-moe",
    "idle",
    "deterministic",
    "deterministic-moe",
    "deterministic-cost",
)
ROUNDS = [("machine",), TOGETHER, *((stage,) for stage in ALONE)]
STAGES = [stage for stages in ROUNDS for stage in stages]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "FLASHINFER_NO_DOWNLOAD": "1"}


def run(options: Options, chosen: list[str], seconds: float) -> list[Finding]:
    """Each stage has so many seconds. The report is written as they end, so a run that is cut leaves one."""
    began, findings = time.monotonic(), []

    def show(finding: Finding) -> None:
        findings.append(finding)
        print(f"{time.monotonic() - began:4.0f} s  {line(finding)}", flush=True)

    def run_one(stage: str) -> None:
        run_stage(stage, options, time.monotonic() + seconds, show)

    for stages in ROUNDS:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            if list(threads.map(run_one, [stage for stage in stages if stage in chosen])):
                write_report(findings, options)
    return sorted(findings, key=lambda finding: STAGES.index(finding.stage))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"Default: all of {', '.join(STAGES)}.")
    parser.add_argument("--kernels", default="triton", choices=["triton", "flashinfer", "cpu"])
    parser.add_argument("--minutes", type=float, default=9.5, help="The limit of each stage.")
    parser.add_argument("--tuning-time-limit", type=float, default=Options("").tuning_s, metavar="SECONDS")
    parser.add_argument("--folder", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--tiny", action="store_true", help="Time small stand-ins for the real models.")
    given = parser.parse_args(arguments)
    if unknown := set(given.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; use {', '.join(STAGES)}")
    given.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(OFFLINE)
    options = Options(str(given.folder.absolute()), given.kernels, given.tiny, given.tuning_time_limit)
    shutil.rmtree(options.place("cache"))
    findings = run(options, given.stages or STAGES, 60 * given.minutes)
    print(f"\n{write_report(findings, options)}")
    return int(any(finding.outcome in ("failed", "unfinished") for finding in findings))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
