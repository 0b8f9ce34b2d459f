"""Reads metrics as Prometheus does."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


def samples(text):
    text = text.decode() if isinstance(text, bytes) else text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(text):
    """Each series by name, summed over its labels."""
    totals = Counter()
    for sample in samples(text):
        totals[sample.name] += sample.value
    return dict(totals)
