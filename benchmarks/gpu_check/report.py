"""What the checks found, as lines and as files."""

from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks.gpu_check.options import Figures, Options

# The checks that the tables are made of.
START, ONE_STREAM, PREFILL, FULL_LOAD = "the server starts", "one stream", "prefill", "a full load"
KILL, COST = "a killed worker", "the speed with the flag, against that without"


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
    known = {(finding.stage, finding.check): finding.figures for finding in findings}
    lines += _speeds(known) + _steps(known)
    if ratios := known.get(("deterministic-cost", COST)):
        shares = " and ".join(f"{ratio:.0%} for {name}" for name, ratio in ratios.items())
        lines += ["", f"With --deterministic, the speed is {shares}."]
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


def _speeds(known: dict[tuple[str, str], Figures]) -> list[str]:
    def cell(stage: str, check: str, name: str = "tokens_per_s", form: str = "{:,.0f}") -> str:
        figures = known.get((stage, check), {})
        return form.format(figures[name]) if name in figures else "-"

    rows = [
        (
            figures["model"],
            cell(stage, ONE_STREAM),
            _of_bandwidth(known.get((stage, ONE_STREAM), {}), known),
            cell(stage, PREFILL),
            cell(stage, FULL_LOAD),
            cell(stage, KILL, "pause_s", "{:.2f} s"),
        )
        for (stage, check), figures in known.items()
        if stage.startswith("time-") and check == START and figures
    ]
    heads = ("Model", "One stream", "Of the bandwidth", "Prefill", "Full load", "Pause for a killed worker")
    return _table("Tokens a second, through HTTP", heads, rows)


def _steps(known: dict[tuple[str, str], Figures]) -> list[str]:
    rows = [
        (
            model,
            one["batch"],
            f"{one['step_ms']:.2f} ms",
            _of_bandwidth(one, known),
            f"{one['idle_share']:.1%}",
            f"{one['python_ms']:.2f} ms",
        )
        for (stage, model), figures in known.items()
        if stage == "idle"
        for one in figures.get("batches", ())
    ]
    heads = ("Model", "Batch", "Step", "Of the bandwidth", "Idle between steps", "Python a step")
    return _table("Steps of decoding", heads, rows)


def _of_bandwidth(figures: Figures, known: dict[tuple[str, str], Figures]) -> str:
    bandwidth = known.get(("machine", "bandwidth"), {}).get("gb_per_s")
    return f"{figures['gb_per_s'] / bandwidth:.0%}" if bandwidth and figures else "-"


def _table(title: str, heads: tuple[str, ...], rows: list[tuple[object, ...]]) -> list[str]:
    lines = [_row(*cells) for cells in (heads, ["---"] * len(heads), *rows)]
    return ["", f"## {title}", "", *lines] if rows else []


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
