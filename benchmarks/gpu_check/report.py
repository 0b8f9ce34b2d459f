"""What the checks found, as lines and as files."""

from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks.gpu_check.options import Figures, Options


class Finding(msgspec.Struct):
    stage: str
    check: str
    outcome: Literal["passed", "failed", "skipped", "unfinished"]
    detail: str = ""
    figures: Figures = {}
    seconds: float = 0.0


def line(finding: Finding) -> str:
    figures = ", ".join(f"{name}={value}" for name, value in finding.figures.items())
    said = " ".join(filter(None, (finding.detail, figures)))
    return f"{finding.outcome:<10} {finding.stage}: {finding.check}" + (f" ({said})" if said else "")


def write_report(findings: list[Finding], options: Options) -> str:
    """Write report.json and report.md, and return the latter."""
    counts = Counter(finding.outcome for finding in findings)
    lines = ["# gpu-check", "", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + "."]
    if options.is_tiny:
        lines.append("The timed models are tiny stand-ins, so their figures say nothing of the real ones.")
    lines += [f"- {line(finding)}" for finding in findings if finding.stage == "machine"]
    lines += _timings(findings)
    if wrong := [finding for finding in findings if finding.outcome in ("failed", "unfinished")]:
        again = " ".join(dict.fromkeys(finding.stage for finding in wrong))
        lines += ["", "## To look at", "", *(f"- {line(finding)}" for finding in wrong), ""]
        lines.append(
            f"Each stage's log, with tracebacks, is in {options.folder}. Compiled kernels are kept, so"
        )
        lines.append(f"a second run is faster: make gpu-check ARGS='--kernels {options.kernels} {again}'")
    text = "\n".join(lines)
    Path(options.folder, "report.md").write_text(text + "\n")
    Path(options.folder, "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(findings)))
    return text


def _timings(findings: list[Finding]) -> list[str]:
    known = {(finding.stage, finding.check): finding.figures for finding in findings}
    bandwidth = known.get(("machine", "bandwidth"), {}).get("gb_per_s")
    lines = []
    for finding in findings:
        theirs = known.get(("transformers", finding.check), {}).get("tokens_per_s", {})
        for one in finding.figures.get("batches", ()) if finding.stage.startswith("time-") else ():
            rate, rival = one["tokens_per_s"], theirs.get(str(one["batch"]))
            share = f"{one['gb_per_s'] / bandwidth:.0%}" if bandwidth else "-"
            cells = (finding.check, one["batch"], f"{rate:,.0f}", share, f"{one['idle_share']:.1%}")
            lines.append(_row(*cells, f"{one['python_ms']:.2f} ms", f"{rate / rival:.2f}x" if rival else "-"))
    heads = ("Model", "Batch", "Tokens/s", "Of the bandwidth", "Idle between steps")
    heads += ("Python a step", "Against transformers")
    return ["", "## Decoding", "", _row(*heads), _row(*["---"] * len(heads)), *lines] if lines else []


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
