"""What a benchmark found. These structs are also the form of its JSON, whose keys users have stored."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median

import msgspec

from ninelives.bench.client import RequestTiming
from ninelives.bench.target import Settings
from ninelives.bench.workloads import Workload

MAX_CLIENT_CPU = 0.8  # of a core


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
    ttft_s: Percentiles | None = msgspec.field(name="first_token_s")
    inter_token_s: Percentiles | None
    client_cpu: float  # the share of a core that the benchmark itself took


class Score(msgspec.Struct, kw_only=True):
    """One workload on one server, over all rounds."""

    workload: str
    server: str
    tokens_per_s: float | None  # the median of the rounds
    ratio: float | None = None  # to the fastest other server of each round; the median of those
    ttft_s: Percentiles | None = msgspec.field(name="first_token_s")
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


class ScoreBuilder:
    """Gathers the rounds of one workload on one server."""

    def __init__(self, workload: Workload, server: str) -> None:
        self.workload = workload
        self.server = server
        self.failure: str | None = None
        self.runs: list[Run] = []
        self._ttfts_s: list[float] = []
        self._inter_token_latencies_s: list[float] = []
        self._warnings: dict[str, None] = {}

    def add(
        self, timings: Sequence[RequestTiming], intruder: RequestTiming | None, seconds: float, cpu_s: float
    ) -> Run:
        """With an intruder, the TTFT is its own, and all else is the streams'."""
        ttfts_s = [timing.chunk_times[0] - timing.sent_at for timing in ([intruder] if intruder else timings)]
        inter_token_latencies_s = [
            later - earlier for timing in timings for earlier, later in pairwise(timing.chunk_times)
        ]
        prompt_tokens = sum(timing.usage.prompt_tokens for timing in timings)
        output_tokens = sum(timing.usage.completion_tokens for timing in timings)
        run = Run(
            round=len(self.runs) + 1,
            seconds=seconds,
            tokens_per_s=(prompt_tokens if self.workload.counts_prompts else output_tokens) / seconds,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            chunks=sum(len(timing.chunk_times) for timing in timings),
            ttft_s=percentiles(ttfts_s),
            inter_token_s=percentiles(inter_token_latencies_s),
            client_cpu=cpu_s / seconds,
        )
        self.runs.append(run)
        self._ttfts_s += ttfts_s
        self._inter_token_latencies_s += inter_token_latencies_s
        self._warnings |= dict.fromkeys(self._find_warnings(run, timings, intruder))
        return run

    def score(self) -> Score:
        return Score(
            workload=self.workload.name,
            server=self.server,
            tokens_per_s=median(run.tokens_per_s for run in self.runs) if self.runs else None,
            ttft_s=percentiles(self._ttfts_s),
            inter_token_s=percentiles(self._inter_token_latencies_s),
            failure=self.failure,
            warnings=list(self._warnings),
            runs=self.runs,
        )

    def _find_warnings(
        self, run: Run, timings: Sequence[RequestTiming], intruder: RequestTiming | None
    ) -> Iterable[str]:
        if run.client_cpu > MAX_CLIENT_CPU:
            yield "The benchmark itself was busy, so the server may be faster than this."
        if run.output_tokens < len(timings) * self.workload.output:
            yield "Some answers were short, so the work was not the same for every server."
        if run.output_tokens > 1.5 * run.chunks:
            yield "There were far fewer chunks than tokens, and the ITL is between chunks."
        if intruder and all(timing.chunk_times[-1] < intruder.chunk_times[0] for timing in timings):
            yield "The streams ended before the long prompt was answered; raise the workload's output."


def compare(builders: Iterable[ScoreBuilder]) -> list[Score]:
    """Ratios are taken within a round, since a machine's speed drifts between rounds."""
    scores = [builder.score() for builder in builders]
    for score in scores:
        others = [other for other in scores if other.workload == score.workload and other is not score]
        ratios = [
            run.tokens_per_s / max(speeds)
            for index, run in enumerate(score.runs)
            if (speeds := [other.runs[index].tokens_per_s for other in others if index < len(other.runs)])
        ]
        score.ratio = median(ratios) if ratios else None
    return scores


def percentiles(values: Iterable[float]) -> Percentiles | None:
    if not (ranked := sorted(values)):
        return None
    return Percentiles(*(ranked[math.ceil(len(ranked) * percent / 100) - 1] for percent in (50, 90, 99, 100)))
