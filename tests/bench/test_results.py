"""The arithmetic, on made-up times."""

import msgspec
import numpy
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from ninelives.bench.client import RequestTiming, Usage
from ninelives.bench.results import Percentiles, ScoreBuilder, compare, percentiles
from ninelives.bench.workloads import read_workload


def timing(sent_at, *chunk_times, read=10):
    return RequestTiming(sent_at, list(chunk_times), Usage(read, len(chunk_times)), has_finished=True)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=300))
def test_percentiles_are_numpys_by_nearest_rank(values):
    right = numpy.percentile(values, [50, 90, 99, 100], method="inverted_cdf")
    assert astuple(percentiles(values)) == tuple(right)


def test_inter_token_latencies_lie_within_a_stream_and_exclude_the_ttft():
    builder = ScoreBuilder(read_workload("batch:output=3"), "a")
    run = builder.add([timing(0, 5, 6, 8), timing(1, 20, 21, 25)], None, seconds=30, cpu_s=3)
    assert (run.tokens_per_s, run.client_cpu) == (0.2, 0.1)
    assert (run.ttft_s, run.inter_token_s) == (Percentiles(5, 19, 19, 19), Percentiles(1, 4, 4, 4))
    assert builder.score().warnings == []


def test_prefill_counts_the_prompt():
    run = ScoreBuilder(read_workload("prefill"), "a").add([timing(0, 4, read=1024)], None, seconds=4, cpu_s=0)
    assert (run.tokens_per_s, run.inter_token_s) == (256, None)


def test_an_interrupted_run_gives_the_longest_itl_of_any_round_and_the_intruders_ttft():
    builder = ScoreBuilder(read_workload("interrupt:output=3"), "a")
    builder.add([timing(0, 1, 10, 11)], timing(2, 9), seconds=11, cpu_s=0)
    builder.add([timing(0, 1, 4, 5)], timing(2, 3), seconds=5, cpu_s=0)
    score = builder.score()
    assert (score.inter_token_s.max, score.ttft_s.max, score.warnings) == (9, 7, [])


def test_a_run_that_proves_little_says_so():
    builder = ScoreBuilder(read_workload("interrupt:output=4"), "a")
    builder.add([RequestTiming(0, [1, 2], Usage(10, 4), has_finished=True)], timing(1, 9), seconds=9, cpu_s=8)
    busy, chunked, early = builder.score().warnings
    assert ("was busy" in busy, "fewer chunks" in chunked, "ended before" in early) == (True, True, True)


def test_the_ratio_is_the_median_over_rounds_of_that_to_the_rounds_fastest_other():
    builders = []
    for server, speeds in {"a": (8, 2, 16), "b": (4, 1, 2), "c": (1, 4, 4)}.items():
        builders.append(ScoreBuilder(read_workload("prefill"), server))
        for speed in speeds:
            builders[-1].add([timing(0, 1, read=speed)], None, seconds=1, cpu_s=0)
    assert [(score.tokens_per_s, score.ratio) for score in compare(builders)] == [
        (8, 2),
        (2, 0.25),
        (4, 0.25),
    ]


def test_the_json_keeps_the_keys_that_users_have_stored():
    builder = ScoreBuilder(read_workload("batch:output=2"), "a")
    builder.add([timing(0, 5, 6)], None, seconds=6, cpu_s=0)
    score = msgspec.to_builtins(builder.score())
    for one in (score, *score["runs"]):
        assert (one["first_token_s"]["p50"], one["inter_token_s"]["p50"]) == (5, 1)
