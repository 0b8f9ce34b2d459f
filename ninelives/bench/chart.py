"""The results as one SVG file: for each workload, three panels with a bar for each server."""

import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ninelives.bench.results import Percentiles, Results, Score
from ninelives.bench.table import format_number
from ninelives.bench.workloads import Workload

WIDTH_IN, HEADER_IN, WORKLOAD_IN, ROW_IN = 12.0, 0.9, 0.95, 0.27
MAX_LABEL_CHARS, MAX_TITLE_CHARS = 24, 80
STYLE = {
    "text.parse_math": False,  # a label with dollar signs is not a formula
    "svg.fonttype": "none",  # text stays text, which the viewer draws in a font that has its characters
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
}
LEGEND = (
    "Bars are medians. For throughput, the dots are the rounds. For latencies, the dots are p90 and p99, "
    "and the whisker ends at the maximum."
)


class Bar(NamedTuple):
    value: float
    dots: Sequence[float]
    whisker_end: float
    text: str


def render_chart(results: Results) -> str:
    svg = io.StringIO()
    # "default" sets the user's matplotlibrc aside. Matplotlib's own font only measures the text.
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw_chart(results).savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def draw_chart(results: Results) -> Figure:
    heights = [HEADER_IN] + [WORKLOAD_IN + ROW_IN * len(results.servers)] * len(results.workloads)
    figure = Figure(figsize=(WIDTH_IN, sum(heights)), layout="constrained")
    header, *sections = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    models = ", ".join(dict.fromkeys(server.model for server in results.servers))
    rounds, seed = results.settings.rounds, results.settings.seed
    run = f"ninelives bench · {rounds} round{'s' * (rounds > 1)} · {results.began[:10]} · seed {seed}"
    header.text(0.01, 0.62, _shorten(models, MAX_TITLE_CHARS), size=15, weight="bold")
    header.text(0.01, 0.15, f"{run}\n{LEGEND}", color="0.35")
    for section, workload in zip(sections, results.workloads, strict=True):
        _draw_workload(section, workload, results.of(workload))
    return figure


def _draw_workload(section: SubFigure, workload: Workload, scores: Sequence[Score]) -> None:
    section.suptitle(f"{workload.name} · {workload.describe()}", x=0.01, ha="left", size=10, weight="bold")
    counted = "Prompt" if workload.counts_prompts else "Output"
    whose = " of the long prompt" if workload.intruder else ""
    panels = {
        f"{counted} tokens a second": [_throughput_bar(score) for score in scores],
        f"TTFT{whose}, ms": [_latency_bar(score.ttft_s) for score in scores],
        "Inter-token latency, ms": [_latency_bar(score.inter_token_s) for score in scores],
    }
    first, *others = section.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    first.set_yticks(range(len(scores)), [_shorten(score.server, MAX_LABEL_CHARS) for score in scores])
    first.set_ylim(len(scores) - 0.5, -0.5)
    for axes, (title, bars) in zip((first, *others), panels.items(), strict=True):
        _draw_panel(axes, title, bars)
    for row, score in enumerate(scores):
        if not score.runs:
            _label(first, "failed" if score.failure else "not run", 0, row)


def _throughput_bar(score: Score) -> Bar | None:
    if score.tokens_per_s is None:
        return None
    text = format_number(score.tokens_per_s) + (f" · {score.ratio:.2f}x" if score.ratio else "")
    return Bar(score.tokens_per_s, [run.tokens_per_s for run in score.runs], score.tokens_per_s, text)


def _latency_bar(times: Percentiles | None) -> Bar | None:
    if times is None:
        return None
    p50, p90, p99, longest = (1000 * time_s for time_s in (times.p50, times.p90, times.p99, times.max))
    return Bar(p50, [p90, p99], longest, f"{format_number(p50)} to {format_number(longest)}")


def _draw_panel(axes: Axes, title: str, bars: Sequence[Bar | None]) -> None:
    axes.tick_params(left=False)
    if not any(bars):
        axes.spines[:].set_visible(False)
        axes.set_xticks([])
        return
    axes.set_title(title)
    axes.grid(axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    largest = 0.0
    for row, bar in enumerate(bars):
        if bar:
            axes.barh(row, bar.value, height=0.6, color=f"C{row}")
            if bar.whisker_end > bar.value:
                axes.plot([bar.value, bar.whisker_end], [row, row], "k|-", markevery=[1], linewidth=0.8)
            axes.plot(bar.dots, [row] * len(bar.dots), "ko", markersize=4, markerfacecolor="white")
            end = max(bar.whisker_end, *bar.dots)
            _label(axes, bar.text, end, row)
            largest = max(largest, end)
    axes.set_xlim(0, 1.5 * largest or 1)  # the labels stand to the right of the bars
    if largest >= 5000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _label(axes: Axes, text: str, x: float, row: int) -> None:
    axes.annotate(text, (x, row), (6, 0), textcoords="offset points", va="center")


def _shorten(text: str, max_chars: int) -> str:
    """XML has no way to write most control characters, so they are left out."""
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"
