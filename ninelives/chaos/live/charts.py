"""A run's timeline as inline SVG: throughput, pauses and memory on one time axis, with a band for a fault."""

import io
from itertools import pairwise

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ninelives.chaos.live.record import MIB, Record

COLOURS = {
    "SIGKILL": "#d55e00",
    "SIGSEGV": "#cc79a7",
    "SIGSTOP": "#3d9bd9",
    "poison": "#7a52c7",
    "failed step": "#009e73",
    "server": "#b8860b",
    "admin route": "#7c8798",
}
# These show on a light page and on a dark one.
GREY, BLUE = "#7c8798", "#4a7db5"
STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    **dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), GREY),
}


def category(fault_name: str) -> str:
    """A key of COLOURS."""
    if fault_name.startswith("poison"):
        return "poison"
    if fault_name.startswith(("server", "rolling")):
        return "server"
    if "kill" in fault_name.lower():
        return "SIGKILL"
    if fault_name.endswith(("memory", "logits")):
        return "failed step"
    return fault_name if fault_name in COLOURS else "admin route"


def render_timeline(record: Record) -> str:
    svg = io.StringIO()
    with matplotlib.style.context(["default", STYLE]):  # "default" sets the user's matplotlibrc aside
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        draw_timeline(record).savefig(svg, format="svg", transparent=True, metadata=metadata)
    text = svg.getvalue()
    return text[text.index("<svg") :]  # HTML takes no XML declaration


def draw_timeline(record: Record) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    throughput, pauses, memory = figure.subplots(3, sharex=True, squeeze=False, height_ratios=(4, 3, 3))[:, 0]
    span_s = max(record.elapsed_s, 1.0)
    _draw_throughput(throughput, record)
    pauses.set_title("Longest pause of any stream, in seconds")
    for fault in record.faults:
        colour, end_s = COLOURS[category(fault.name)], fault.ended_s or span_s
        # The edge keeps a short fault of a long run in sight.
        throughput.axvspan(fault.began_s, end_s, color=colour, alpha=0.2)
        width_s = end_s - fault.began_s
        pauses.bar(fault.began_s, fault.pause_s, width_s, align="edge", color=colour, edgecolor=colour)
    _draw_memory(memory, record)
    memory.set_xlim(0, span_s)
    memory.xaxis.set_major_formatter("{x:g} s")
    for axes in (throughput, pauses, memory):
        axes.set_ylim(0, 1.1 * max(axes.dataLim.y1, 0) or 1)  # y1 is -inf for an empty panel
        axes.grid(axis="y")
    return figure


def _draw_throughput(axes: Axes, record: Record) -> None:
    times_s = [sample.at_s for sample in record.samples[1:]]
    rates = [(b.tokens - a.tokens) / (b.at_s - a.at_s) for a, b in pairwise(record.samples)]
    axes.set_title("Tokens generated a second")
    axes.plot(times_s, rates, color=BLUE, linewidth=1)
    axes.fill_between(times_s, rates, color=BLUE, alpha=0.15, linewidth=0)


def _draw_memory(axes: Axes, record: Record) -> None:
    host = {sample.at_s: sample.host_bytes / MIB for sample in record.samples}
    worker = {sample.at_s: sample.worker_bytes / MIB for sample in record.samples if sample.worker_bytes}
    axes.set_title("Resident memory, in MiB")
    axes.plot(list(host), list(host.values()), color=BLUE, label="host")
    axes.plot(list(worker), list(worker.values()), color=GREY, linewidth=1, label="largest worker")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
