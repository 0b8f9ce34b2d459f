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
}


async def test_metrics_have_vllms_names_and_count_what_was_served(tiny):
    flags = {"served_model_name": 'a "name"', "max_num_seqs": 1, "num_gpu_blocks_override": 40}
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
    }
    assert {name: served[f"vllm:{name}"] for name in expected} == expected
    assert not any(at_start[f"vllm:{name}"] for name in expected)
    assert [busy[name] for name in GAUGES[:2]] == [1, 2]
    assert 4 / 40 <= busy["vllm:kv_cache_usage_perc"] == busy["vllm:gpu_cache_usage_perc"] < 1

    def labelled(name, label):
        return {sample.labels[label]: sample.value for sample in series if sample.name == f"vllm:{name}"}

    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in series} == {
        ('a "name"', "0")
    }
    endings = {"stop": 1, "length": 1, "abort": 3, "error": 0}
    assert labelled("request_success_total", "finished_reason") == endings
    assert labelled("cache_config_info", "num_gpu_blocks") == {"40": 1}
    for name, edges in EDGES.items():
        assert list(labelled(f"{name}_bucket", "le")) == [*edges.split(), "+Inf"]
