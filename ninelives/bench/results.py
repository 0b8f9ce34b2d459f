"""What a benchmark found. These structs are also the form of its JSON."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median

import msgspec

from ninelives.bench.client import Trace
from ninelives.bench.target import Settings
from ninelives.bench.workloads import Workload

BUSY_CLIENT = 0.8  # of a core


class Percentiles(msgspec.Struct, frozen=True):
    """By nearest rank, so each is a time that was seen."""

    p50: float
    p90: float
    p99: float
    max: float


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One workload on one server, once."""

    round: int
    seconds: float
    tokens_per_s: float
    prompt_tokens: int  # as the server reported them
    output_tokens: int
    chunks: int
    first_token_s: Percentiles | None
    inter_token_s: Percentiles | None
    client_cpu: float  # the share of a core that the benchmark itself took


class Score(msgspec.Struct, kw_only=True):
    """One workload on one server, over all rounds."""

    workload: str
    server: str
    tokens_per_s: float | None  # the median of the rounds
    ratio: float | None = None  # to the fastest other server of each round; the median of those
    first_token_s: Percentiles | None
    inter_token_s: Percentiles | None
    failure: str | None
    warnings: list[str]
    runs: list[Run]


class Server(msgspec.Struct, frozen=True):
    label: str
    url: str
    model: str


class Results(msgspec.Struct, frozen=True, kw_only=True):
    began: str
    settings: Settings
    servers: list[Server]
    workloads: list[Workload]
    scores: list[Score]

    def of(self, workload: Workload) -> list[Score]:
        return [score for score in self.scores if score.workload == workload.name]


class Tally:
    """Gathers the rounds of one workload on one server."""

    def __init__(self, workload: Workload, server: str) -> None:
        self.workload = workload
        self.server = server
        self.failure: str | None = None
        self.runs: list[Run] = []
        self._waits_s: list[float] = []
        self._gaps_s: list[float] = []
        self._warnings: dict[str, None] = {}

    def add(self, traces: Sequence[Trace], intruder: Trace | None, seconds: float, cpu_s: float) -> Run:
        """With an intruder, the first-token time is its own, and all else is the streams'."""
        waits_s = [trace.arrivals[0] - trace.sent_at for trace in ([intruder] if intruder else traces)]
        gaps_s = [later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)]
        read = sum(trace.usage.prompt_tokens for trace in traces)
        made = sum(trace.usage.completion_tokens for trace in traces)
        run = Run(
            round=len(self.runs) + 1,
            seconds=seconds,
            tokens_per_s=(read if self.workload.counts_prompts else made) / seconds,
            prompt_tokens=read,
            output_tokens=made,
            chunks=sum(len(trace.arrivals) for trace in traces),
            first_token_s=percentiles(waits_s),
            inter_token_s=percentiles(gaps_s),
            client_cpu=cpu_s / seconds,
        )
        self.runs.append(run)
        self._waits_s += waits_s
        self._gaps_s += gaps_s
        self._warnings |= dict.fromkeys(self._doubts(run, traces, intruder))
        return run

    def score(self) -> Score:
        return Score(
            workload=self.workload.name,
            server=self.server,
            tokens_per_s=median(run.tokens_per_s for run in self.runs) if self.runs else None,
            first_token_s=percentiles(self._waits_s),
            inter_token_s=percentiles(self._gaps_s),
            failure=self.failure,
            warnings=list(self._warnings),
            runs=self.runs,
        )

    def _doubts(self, run: Run, traces: Sequence[Trace], intruder: Trace | None) -> Iterable[str]:
        if run.client_cpu > BUSY_CLIENT:
            yield "The benchmark itself was busy, so the server may be faster than this."
        if run.output_tokens < len(traces) * self.workload.output:
            yield "Some answers were short, so the work was not the same for every server."
        if run.output_tokens > 1.5 * run.chunks:
            yield "There were far fewer chunks than tokens, and the gaps are between chunks."
        if intruder and all(trace.arrivals[-1] < intruder.arrivals[0] for trace in traces):
            yield "The streams ended before the long prompt was answered; raise the workload's output."


def compare(tallies: Iterable[Tally]) -> list[Score]:
    """Ratios are taken within a round, since a machine's speed drifts between rounds."""
    scores = [tally.score() for tally in tallies]
    for score in scores:
        rivals = [other for other in scores if other.workload == score.workload and other is not score]
        ratios = [
            run.tokens_per_s / max(speeds)
            for index, run in enumerate(score.runs)
            if (speeds := [other.runs[index].tokens_per_s for other in rivals if index < len(other.runs)])
        ]
        score.ratio = median(ratios) if ratios else None
    return scores


def percentiles(values: Iterable[float]) -> Percentiles | None:
    if not (ranked := sorted(values)):
        return None
    return Percentiles(*(ranked[math.ceil(len(ranked) * percent / 100) - 1] for percent in (50, 90, 99, 100)))
