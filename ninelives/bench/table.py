"""The results as a Markdown table, aligned so that it reads in a terminal too."""

import re

from ninelives.bench.results import Percentiles, Results, Score

COLUMNS = (
    "Workload", "Server", "Tokens/s", "Range", "Ratio",
    "TTFT p50", "p90", "p99", "ITL p50", "p90", "p99", "max",
)  # fmt: skip
TEXT_COLUMNS = 2  # the columns that are aligned left
LEGEND = (
    "Tokens/s is the median of the rounds, and Ratio is to the fastest other server.\n"
    "TTFT is the time to the first token, and ITL the inter-token latency, both in ms."
)


def render_table(results: Results) -> str:
    rows = [COLUMNS, *map(_row, results.scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = [
        "-" * width if place < TEXT_COLUMNS else "-" * (width - 1) + ":" for place, width in enumerate(widths)
    ]
    lines = [
        " | ".join(
            cell.ljust(width) if place < TEXT_COLUMNS else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in (rows[0], rule, *rows[1:])
    ]
    remarks = [
        _escape_markdown(f"- {score.workload}, {score.server}: {remark}")
        for score in results.scores
        for remark in (score.failure, *score.warnings)
        if remark
    ]
    parts = ("\n".join(f"| {line} |" for line in lines), LEGEND, "\n".join(remarks))
    return "\n\n".join(filter(None, parts)) + "\n"


def format_number(value: float) -> str:
    """About three digits, and no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _row(score: Score) -> tuple[str, ...]:
    speeds = [run.tokens_per_s for run in score.runs]
    return (
        _escape_markdown(score.workload),
        _escape_markdown(score.server),
        format_number(score.tokens_per_s) if score.tokens_per_s else "failed" if score.failure else "-",
        f"{format_number(min(speeds))}-{format_number(max(speeds))}" if len(speeds) > 1 else "-",
        f"{score.ratio:.2f}" if score.ratio else "-",
        *_times(score.ttft_s)[:3],
        *_times(score.inter_token_s),
    )


def _times(times: Percentiles | None) -> list[str]:
    return (
        [format_number(1000 * s) for s in (times.p50, times.p90, times.p99, times.max)]
        if times
        else ["-"] * 4
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<\[]", r"\\\g<0>", text)
