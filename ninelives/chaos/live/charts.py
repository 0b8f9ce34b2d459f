"""A run's timeline as inline SVG: panels that share one time axis, with each fault as a band across them."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise

from ninelives.axes import round_step, ticks
from ninelives.chaos.live.record import Fault, Record
from ninelives.chaos.live.verdict import MIB

WIDTH, LEFT, RIGHT = 1080, 52, 16
TITLE_HEIGHT, AXIS_HEIGHT = 38, 28
FAMILIES = {
    "kill": "SIGKILL",
    "crash": "SIGSEGV",
    "freeze": "SIGSTOP",
    "poison": "poison",
    "step": "failed step",
}

Point = tuple[float, float]


def family(name: str) -> str:
    """The colour of a kind of fault, as a key of FAMILIES."""
    if name.startswith("poison"):
        return "poison"
    if "kill" in name.lower():
        return "kill"
    return {"SIGSEGV": "crash", "SIGSTOP": "freeze"}.get(name, "step")


class _Panel:
    def __init__(self, title: str, top: float, height: float, span_s: float, values: Sequence[float]) -> None:
        self.title, self.top, self.bottom = title, top + TITLE_HEIGHT, top + TITLE_HEIGHT + height
        self._span_s = span_s
        self._ticks = ticks(max(values, default=0))

    def x(self, at_s: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * at_s / self._span_s, 1)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * value / self._ticks[-1], 1)

    def frame(self, faults: Sequence[Fault]) -> Iterator[str]:
        yield f'<text class="title" x="{LEFT}" y="{self.top - 10}">{escape(self.title)}</text>'
        for value in self._ticks:
            y = self.y(value)
            yield f'<path class="grid" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>'
            yield f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{value:,g}</text>'
        for fault in faults:
            yield self.box(fault, "band", self.top)

    def box(self, fault: Fault, style: str, top: float) -> str:
        left, right = self.x(fault.began_s), self.x(fault.ended_s or self._span_s)
        label = f"{fault.name} at {fault.began_s:.1f} s; longest pause {fault.pause_s:.1f} s"
        return (
            f'<rect class="{style} {family(fault.name)}" x="{left}" y="{top}" '
            f'width="{max(right - left, 2):.1f}" height="{self.bottom - top:.1f}">'
            f"<title>{escape(label)}</title></rect>"
        )

    def line(self, points: Sequence[Point], style: str, *, is_filled: bool = False) -> Iterator[str]:
        if points:
            path = "M" + "L".join(f"{self.x(at_s)} {self.y(value)}" for at_s, value in points)
            if is_filled:
                yield f'<path class="area" d="{path}V{self.bottom}H{self.x(points[0][0])}Z"/>'
            yield f'<path class="line {style}" d="{path}"/>'

    def label(self, points: Sequence[Point], text: str, *, is_above: bool) -> Iterator[str]:
        if points:
            x, y = WIDTH - RIGHT - 4, self.y(points[-1][1]) + (-8 if is_above else 18)
            yield f'<text class="name" x="{x}" y="{y}" text-anchor="end">{escape(text)}</text>'


def timeline(record: Record) -> str:
    samples, faults, span_s = record.samples, record.faults, max(record.elapsed_s, 1.0)
    rates = [(b.at_s, (b.tokens - a.tokens) / (b.at_s - a.at_s)) for a, b in pairwise(samples)]
    host = [(sample.at_s, sample.host_bytes / MIB) for sample in samples]
    worker = [(sample.at_s, sample.worker_bytes / MIB) for sample in samples if sample.worker_bytes]
    speed = _Panel("Tokens generated a second", 0, 170, span_s, [rate for _, rate in rates])
    waits = [fault.pause_s for fault in faults]
    pauses = _Panel("Longest pause of any stream, in seconds", speed.bottom, 130, span_s, waits)
    memory = _Panel(
        "Resident memory, in MiB", pauses.bottom, 130, span_s, [size for _, size in host + worker]
    )
    parts = [*speed.frame(faults), *speed.line(rates, "speed", is_filled=True), *pauses.frame(())]
    parts += [pauses.box(fault, "bar", min(pauses.y(fault.pause_s), pauses.bottom - 2)) for fault in faults]
    parts += [*memory.frame(()), *memory.line(worker, "worker"), *memory.line(host, "host")]
    is_host_larger = not worker or host[-1][1] > worker[-1][1]
    parts += memory.label(worker, "largest worker", is_above=not is_host_larger)
    parts += memory.label(host, "host", is_above=is_host_larger)
    step_s = round_step(span_s / 12)
    for at_s in (step_s * index for index in range(int(span_s / step_s) + 1)):
        parts.append(
            f'<text x="{memory.x(at_s)}" y="{memory.bottom + 20}" text-anchor="middle">{at_s:g} s</text>'
        )
    return (
        f'<svg viewBox="0 0 {WIDTH} {memory.bottom + AXIS_HEIGHT}" role="img" '
        f'aria-label="Throughput, faults, pauses and memory over time">{"".join(parts)}</svg>'
    )
