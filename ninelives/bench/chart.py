"""The results as one SVG file: for each workload, three panels with a bar for each server."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from ninelives.axes import ticks
from ninelives.bench.results import Percentiles, Results, Score
from ninelives.bench.table import format_number
from ninelives.bench.workloads import Workload

WIDTH, MARGIN, LABELS_WIDTH, PANEL_WIDTH, AXIS_WIDTH = 1120, 24, 160, 304, 196
HEAD_HEIGHT, TITLES_HEIGHT, ROW_HEIGHT, FOOT_HEIGHT, BAR_HEIGHT = 92, 60, 24, 30, 14
LABEL_CHARACTERS = 21
HUES = ("#2f7fc1", "#e08a1e", "#1a9e77", "#cc79a7", "#7a62c7", "#d55e00", "#7f8b99")
# No CSS variables, since many programs that show SVG lack them.
COLOURS = """
.page {{ fill: {page} }} text {{ fill: {soft} }} .title, .name, .value {{ fill: {ink} }}
.grid {{ stroke: {rule} }} .reach {{ fill: none; stroke: {ink} }} .dot {{ fill: {page}; stroke: {ink} }}
"""
STYLE = f"""
text {{ font-family: system-ui, sans-serif; font-size: 12px }} .on_request_end {{ font-size: 10px }}
.title, .name {{ font-weight: 600 }} .title {{ font-size: 20px }} .name {{ font-size: 15px }}
{COLOURS.format(page="#fff", ink="#1c2330", soft="#5d6778", rule="#e1e5ec")}
@media (prefers-color-scheme: dark) {{
{COLOURS.format(page="#12161d", ink="#e6e9ef", soft="#9aa4b5", rule="#303846")}
}}
"""


class Bar(NamedTuple):
    value: float
    dots: Sequence[float]
    reach: float  # where its whisker ends
    text: str


def render_chart(results: Results) -> str:
    height = TITLES_HEIGHT + ROW_HEIGHT * len(results.servers) + FOOT_HEIGHT
    total, settings = HEAD_HEIGHT + height * len(results.workloads), results.settings
    models = ", ".join(dict.fromkeys(server.model for server in results.servers))
    rounds = f"{settings.rounds} round{'s' * (settings.rounds > 1)}"
    parts = [
        f'<rect class="page" width="{WIDTH}" height="{total}"/>',
        _text(MARGIN, 36, _cut(models, 90), "title"),
        _text(MARGIN, 58, f"ninelives bench · {rounds} · {results.began[:10]} · seed {settings.seed}"),
        _text(
            MARGIN,
            76,
            "Bars are medians. For throughput, the dots are the rounds. For times, the dots are p90 and p99, "
            "and the whisker ends at the longest.",
        ),
    ]
    for index, workload in enumerate(results.workloads):
        parts += _section(workload, results.of(workload), HEAD_HEIGHT + index * height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {total}" role="img" '
        f'aria-label="Throughput, first-token time and inter-token time of each server">'
        f"<style>{STYLE}</style>\n" + "\n".join(parts) + "\n</svg>\n"
    )


def _section(workload: Workload, scores: Sequence[Score], top: int) -> Iterator[str]:
    yield f'<path class="grid" d="M{MARGIN} {top}H{WIDTH - MARGIN}"/>'
    yield (
        f'<text x="{MARGIN}" y="{top + 24}"><tspan class="name">{escape(workload.name)}</tspan>'
        f'<tspan dx="12">{escape(workload.describe())}</tspan></text>'
    )
    top += TITLES_HEIGHT
    for row, score in enumerate(scores):
        yield _text(MARGIN, top + row * ROW_HEIGHT + 16, _cut(score.server, LABEL_CHARACTERS), "value")
    panels = {
        f"{'Prompt' if workload.counts_prompts else 'Output'} tokens a second": map(_speed, scores),
        f"First token{' of the long prompt' * bool(workload.intruder)}, ms": (
            _time(score.ttft_s) for score in scores
        ),
        "Between tokens, ms": (_time(score.inter_token_s) for score in scores),
    }
    for column, (title, bars) in enumerate(panels.items()):
        yield from _panel(title, list(bars), MARGIN + LABELS_WIDTH + column * PANEL_WIDTH, top)
    for row, score in enumerate(scores):
        if not score.runs:
            y = top + row * ROW_HEIGHT + 16
            yield _text(MARGIN + LABELS_WIDTH + 6, y, "failed" if score.failure else "not run")


def _speed(score: Score) -> Bar | None:
    if score.tokens_per_s is None:
        return None
    text = format_number(score.tokens_per_s) + (f" · {score.ratio:.2f}x" if score.ratio else "")
    return Bar(score.tokens_per_s, [run.tokens_per_s for run in score.runs], score.tokens_per_s, text)


def _time(times: Percentiles | None) -> Bar | None:
    if times is None:
        return None
    middle, longest = 1000 * times.p50, 1000 * times.max
    return Bar(
        middle,
        [1000 * times.p90, 1000 * times.p99],
        longest,
        f"{format_number(middle)} to {format_number(longest)}",
    )


def _panel(title: str, bars: Sequence[Bar | None], left: int, top: int) -> Iterator[str]:
    if not any(bars):
        return
    marks = ticks(max(max(bar.reach, *bar.dots) for bar in bars if bar))
    bottom = top + ROW_HEIGHT * len(bars)

    def x(value: float) -> float:
        return round(left + AXIS_WIDTH * value / marks[-1], 1)

    yield _text(left, top - 10, title)
    for mark in marks:
        label = f"{mark / 1000:g}k" if marks[-1] >= 10_000 and mark else f"{mark:,g}"
        yield f'<path class="grid" d="M{x(mark)} {top}V{bottom}"/>'
        yield f'<text class="tick" x="{x(mark)}" y="{bottom + 14}" text-anchor="middle">{label}</text>'
    for row, bar in enumerate(bars):
        if bar:
            y = top + row * ROW_HEIGHT + ROW_HEIGHT // 2
            yield (
                f'<rect x="{left}" y="{y - BAR_HEIGHT // 2}" width="{max(x(bar.value) - left, 1):.1f}" '
                f'height="{BAR_HEIGHT}" fill="{HUES[row % len(HUES)]}"/>'
            )
            if bar.reach > bar.value:
                yield f'<path class="reach" d="M{x(bar.value)} {y}H{x(bar.reach)}m0 -5v10"/>'
            yield from (f'<circle class="dot" cx="{x(dot)}" cy="{y}" r="2.5"/>' for dot in bar.dots)
            yield _text(max(map(x, (bar.reach, *bar.dots))) + 8, y + 4, bar.text, "value")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}">{escape(text)}</text>'


def _cut(text: str, most: int) -> str:
    """XML has no way to write most control characters."""
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= most else text[: most - 1] + "…"
