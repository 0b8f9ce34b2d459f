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

# The stages of a round run at once, since they mostly wait for compilers. A round may last until its share of
# the whole time has passed, so what one leaves goes to the next, and none can starve a later one.
ROUNDS = (
    (0.08, ("machine",)),
    (0.5, ("shapes-hybrid", "shapes-dense", "faults", "graphs", "engines", *KERNEL_STAGES, "flashinfer")),
    (0.66, ("time-dense",)),
    (0.88, ("time-hybrid",)),
    (1.0, ("transformers",)),
)
STAGES = [stage for _, stages in ROUNDS for stage in stages]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "FLASHINFER_NO_DOWNLOAD": "1"}


def run(options: Options, chosen: list[str], seconds: float) -> list[Finding]:
    began, findings = time.monotonic(), []
    rounds = [(share, some) for share, stages in ROUNDS if (some := [one for one in stages if one in chosen])]

    def show(finding: Finding) -> None:
        findings.append(finding)
        print(f"{time.monotonic() - began:4.0f} s  {line(finding)}", flush=True)

    for share, stages in rounds:
        due = began + seconds * share / rounds[-1][0]
        with ThreadPoolExecutor(max(1, min(len(stages), len(os.sched_getaffinity(0))))) as threads:
            for done in [threads.submit(run_stage, stage, options, due, show) for stage in stages]:
                done.result()
    return sorted(findings, key=lambda finding: STAGES.index(finding.stage))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"Default: all of {', '.join(STAGES)}.")
    parser.add_argument("--kernels", default="triton", choices=["triton", "flashinfer", "cpu"])
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--folder", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--tiny", action="store_true", help="Time small stand-ins for the real models.")
    given = parser.parse_args(arguments)
    if unknown := set(given.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; use {', '.join(STAGES)}")
    given.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(OFFLINE)
    options = Options(str(given.folder.absolute()), given.kernels, given.tiny)
    shutil.rmtree(options.place("cache"))
    findings = run(options, given.stages or STAGES, 60 * given.minutes)
    print(f"\n{write_report(findings, options)}")
    return int(any(finding.outcome in ("failed", "unfinished") for finding in findings))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
