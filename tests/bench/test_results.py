"""The arithmetic, on made-up times."""

import numpy
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from ninelives.bench.client import Trace, Usage
from ninelives.bench.results import Percentiles, Tally, compare, percentiles
from ninelives.bench.workloads import read_workload


def trace(sent_at, *arrivals, read=10):
    return Trace(sent_at, list(arrivals), Usage(read, len(arrivals)), has_finished=True)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=300))
def test_percentiles_are_numpys_by_nearest_rank(values):
    right = numpy.percentile(values, [50, 90, 99, 100], method="inverted_cdf")
    assert astuple(percentiles(values)) == tuple(right)


def test_gaps_lie_within_a_stream_and_the_first_token_is_not_one():
    tally = Tally(read_workload("batch:output=3"), "a")
    run = tally.add([trace(0, 5, 6, 8), trace(1, 20, 21, 25)], None, seconds=30, cpu_s=3)
    assert (run.tokens_per_s, run.client_cpu) == (0.2, 0.1)
    assert (run.first_token_s, run.inter_token_s) == (Percentiles(5, 19, 19, 19), Percentiles(1, 4, 4, 4))
    assert tally.score().warnings == []


def test_prefill_counts_the_prompt():
    run = Tally(read_workload("prefill"), "a").add([trace(0, 4, read=1024)], None, seconds=4, cpu_s=0)
    assert (run.tokens_per_s, run.inter_token_s) == (256, None)


def test_an_interrupted_run_gives_the_longest_gap_of_any_round_and_the_intruders_wait():
    tally = Tally(read_workload("interrupt:output=3"), "a")
    tally.add([trace(0, 1, 10, 11)], trace(2, 9), seconds=11, cpu_s=0)
    tally.add([trace(0, 1, 4, 5)], trace(2, 3), seconds=5, cpu_s=0)
    score = tally.score()
    assert (score.inter_token_s.max, score.first_token_s.max, score.warnings) == (9, 7, [])


def test_a_run_that_proves_little_says_so():
    tally = Tally(read_workload("interrupt:output=4"), "a")
    tally.add([Trace(0, [1, 2], Usage(10, 4), has_finished=True)], trace(1, 9), seconds=9, cpu_s=8)
    busy, chunked, early = tally.score().warnings
    assert ("was busy" in busy, "fewer chunks" in chunked, "ended before" in early) == (True, True, True)


def test_the_ratio_is_the_median_over_rounds_of_that_to_the_rounds_fastest_other():
    tallies = []
    for server, speeds in {"a": (8, 2, 16), "b": (4, 1, 2), "c": (1, 4, 4)}.items():
        tallies.append(Tally(read_workload("prefill"), server))
        for speed in speeds:
            tallies[-1].add([trace(0, 1, read=speed)], None, seconds=1, cpu_s=0)
    assert [(score.tokens_per_s, score.ratio) for score in compare(tallies)] == [(8, 2), (2, 0.25), (4, 0.25)]
