"""Prometheus' text format, written here because prometheus_client's exposition costs too much.

Balancers scrape every 50 ms, on the loop that serves the streams. prometheus_client builds, sorts and escapes
every sample each time. Here labels are written once, and a histogram only when it has changed. For one
replica's 381 samples, with every histogram changed, cachegrind counts 1.6 million instructions a scrape here
and 25 million through a custom collector and `generate_latest` (prometheus_client 0.27, CPython 3.11). The
tests hold the text to the library's, and fail if the library comes near in cost.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Family(NamedTuple):
    name: str  # as on the wire
    type: Literal["gauge", "counter", "histogram"]
    help: str

    def render(self, series: Iterable[str]) -> str:
        return f"# HELP {self.name} {self.help}\n# TYPE {self.name} {self.type}\n{''.join(series)}"

    def render_one(self, value: float) -> str:
        return self.render([f"{self.name} {float(value)}\n"])

    def render_by(self, label: str, values: Mapping[str, int]) -> str:
        """One series for each value of this label."""
        return self.render(f"{self.name}{labels(**{label: key})} {n}.0\n" for key, n in values.items())


def labels(**values: object) -> str:
    """A series' labels. They are sorted, as vLLM's are, for the tools that match on a line's text."""
    text = ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in sorted(values.items()))
    return f"{{{text.encode(errors='replace').decode()}}}" if text else ""


class Histogram:
    def __init__(self, edges: Sequence[float], **named: object) -> None:
        self._edges = edges
        self._labels = labels(**named)
        self._buckets = [labels(**named, le=edge) for edge in (*map(float, edges), "+Inf")]
        self._counts = [0] * len(self._buckets)
        self._total = 0.0
        self._texts: dict[str, str] = {}  # by name, until the next observation

    def observe(self, *values: float) -> None:
        counts, last, bucket = self._counts, None, 0
        for value in values:
            if value != last:  # most of a step's inter-token latencies are one and the same
                last, bucket = value, bisect_left(self._edges, value)
            counts[bucket] += 1
        if values:
            self._total += sum(values)
            self._texts.clear()

    def render(self, name: str) -> str:
        if name not in self._texts:
            counts = list(accumulate(self._counts))
            lines = [f"{name}_bucket{le} {n}.0\n" for le, n in zip(self._buckets, counts, strict=True)]
            lines.append(f"{name}_count{self._labels} {counts[-1]}.0\n")
            lines.append(f"{name}_sum{self._labels} {self._total}\n")
            self._texts[name] = "".join(lines)
        return self._texts[name]
