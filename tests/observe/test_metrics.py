import cProfile
import pstats
import re
from types import SimpleNamespace

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from ninelives.observe.exposition import Family, Histogram
from ninelives.observe.status import TokenCounts
from tests.gpu.worker.driving import random_tokens
from tests.observe.scraping import GAUGES, samples, scrape
from tests.support.engines import open_engine
from tests.support.tiny import IM_END

# vLLM's edges. Dashboards sum buckets over a fleet, so the spelling must match too.
EDGES = {
    "time_to_first_token_seconds": "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 "
    "10.0 20.0 40.0 80.0 160.0 640.0 2560.0",
    "inter_token_latency_seconds": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 "
    "20.0 40.0 80.0",
    "e2e_request_latency_seconds": "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 "
    "240.0 480.0 960.0 1920.0 7680.0",
    "request_prompt_tokens": "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0",
    "iteration_tokens_total": "1.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0",
    "request_params_n": "1.0 2.0 5.0 10.0 20.0",
}
SAME_EDGES = {
    "inter_token_latency_seconds": ["request_time_per_output_token_seconds", "time_per_output_token_seconds"],
    "e2e_request_latency_seconds": [
        f"request_{phase}_time_seconds" for phase in ("queue", "inference", "prefill", "decode")
    ],
    "request_prompt_tokens": [
        "request_generation_tokens",
        "request_max_num_generation_tokens",
        "request_params_max_tokens",
        "request_prefill_kv_computed_tokens",
    ],
}
NAME = 'a "name"\\\n} 1'


async def test_metrics_have_vllms_names_and_count_what_was_served(tiny):
    flags = {"served_model_name": NAME, "max_num_seqs": 1, "num_gpu_blocks_override": 40}
    async with open_engine(tiny, **flags) as engine:
        at_start = scrape(engine.metrics())
        await engine.generate(random_tokens(40), max_tokens=7, ignore_eos=True)
        await engine.generate(random_tokens(40), logit_bias={IM_END: 100})
        served = scrape(engine.metrics())
        async with engine.stream(random_tokens(60, seed=1), n=3):
            busy = scrape(engine.metrics())
        series = samples(engine.metrics())

    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 8,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "gpu_prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 6,
        "time_per_output_token_seconds_count": 6,
        "e2e_request_latency_seconds_count": 2,
        "request_generation_tokens_sum": 8,
        "request_prefill_kv_computed_tokens_sum": 48,
        "iteration_tokens_total_count": 8,
        "iteration_tokens_total_sum": 56,
        "request_params_n_count": 2,
        "request_max_num_generation_tokens_sum": 8,
    }
    assert {name: served[f"vllm:{name}"] for name in expected} == expected
    assert not any(at_start[f"vllm:{name}"] for name in expected)
    assert [busy[name] for name in GAUGES[:2]] == [1, 2]
    assert busy["vllm:num_requests_waiting_by_reason"] == 2
    assert 4 / 40 <= busy["vllm:kv_cache_usage_perc"] == busy["vllm:gpu_cache_usage_perc"] < 1

    def labelled(name, label):
        return {sample.labels[label]: sample.value for sample in series if sample.name == f"vllm:{name}"}

    of_all = ("ninelives:host_", "ninelives:tenant_", "ninelives:weight", "ninelives:paused")
    own = [one.labels for one in series if not one.name.startswith(of_all)]
    assert {(labels["model_name"], labels["engine"]) for labels in own} == {(NAME, "0")}
    endings = {"stop": 1, "length": 1, "abort": 3, "error": 0}
    assert labelled("request_success_total", "finished_reason") == endings
    assert labelled("cache_config_info", "num_gpu_blocks") == {"40": 1}
    sources = {"local_compute": 48, "local_cache_hit": 32, "external_kv_transfer": 0}
    assert labelled("prompt_tokens_by_source_total", "source") == sources
    assert labelled("engine_sleep_state", "sleep_state")["awake"] == 1
    assert list(labelled("request_params_n_bucket", "le").values()) == [2, 2, 3, 3, 3, 3]
    for first, edges in EDGES.items():
        for name in (first, *SAME_EDGES.get(first, ())):
            assert list(labelled(f"{name}_bucket", "le")) == [*edges.split(), "+Inf"]


@given(st.lists(st.lists(st.integers(0, 12).map(lambda n: n / 4))), st.text(st.characters(codec="utf-8")))
def test_a_histogram_is_written_as_the_official_client_writes_it(batches, label):
    registry, edges = prometheus_client.CollectorRegistry(), (0.25, 1, 2.5)
    theirs = prometheus_client.Histogram("h", "Help.", ["a"], buckets=edges, registry=registry).labels(label)
    ours = Histogram(edges, a=label)
    for batch in batches:
        ours.render("h")  # a scrape between observations must leave nothing stale
        ours.observe(*batch)
        for value in batch:
            theirs.observe(value)
    text = Family("h", "histogram", "Help.").render([ours.render("h")])
    assert prometheus_client.generate_latest(registry).decode().startswith(text)


async def test_a_scrape_has_the_official_clients_text_for_a_tenth_of_its_function_calls(tiny):
    """Once this fails for the cost, use `generate_latest` and delete exposition.py."""
    async with open_engine(tiny, served_model_name=NAME) as engine:
        await engine.generate(random_tokens(40), max_tokens=3, ignore_eos=True)
        with cProfile.Profile() as ours:
            text = engine.metrics()
    families = list(text_string_to_metric_families(text))
    with cProfile.Profile() as theirs:
        official = prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))
    # The library writes a million and more with an exponent.
    assert text == re.sub(r"(?m) (\S+e\+\d+)$", lambda large: f" {float(large[1])}", official.decode())
    assert 10 * pstats.Stats(ours).total_calls < pstats.Stats(theirs).total_calls


async def test_each_replica_has_its_own_series(tiny):
    async with open_engine(tiny, data_parallel_size=2) as engine:
        for replica, length in ((0, 10), (1, 30)):
            await engine.generate(
                random_tokens(length), max_tokens=3, ignore_eos=True, data_parallel_rank=replica
            )
        async with engine.stream(random_tokens(5), data_parallel_rank=1):
            series, status = samples(engine.metrics()), engine.status()

    assert [one.tokens for one in status.replicas] == [TokenCounts(10, 0, 3), TokenCounts(30, 0, 3)]
    assert (status.tokens, status.replicas[0].steps_in_flight) == (TokenCounts(40, 0, 6), 0)
    assert status.replicas[1].steps_in_flight > 0

    def by_engine(name):
        return {sample.labels["engine"]: sample.value for sample in series if sample.name == name}

    assert (
        by_engine("vllm:prompt_tokens_total")
        == by_engine("vllm:request_prompt_tokens_sum")
        == {"0": 10, "1": 30}
    )
    assert by_engine("vllm:num_requests_running") == {"0": 0, "1": 1}
    assert by_engine("ninelives:replica_up") == {"0": 1, "1": 1}
