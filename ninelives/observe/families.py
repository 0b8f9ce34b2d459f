"""The engine's metrics, under vLLM's names and with its bucket edges, so that its dashboards keep working."""

from ninelives.observe.exposition import Family

# fmt: off
TTFT_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20,
                  40, 80, 160, 640, 2560)
ITL_BUCKETS_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
                 80)
REQUEST_BUCKETS_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920,
                     7680)
RECOVERY_BUCKETS_S = (0.01, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
# fmt: on
STEP_TOKEN_BUCKETS = (1, *(2**power for power in range(3, 15)))
LENGTH_BUCKETS = tuple(m * 10**power for power in range(10) for m in (1, 2, 5))  # cut at the model's length

_GAUGES = {
    "vllm:num_requests_running": "Requests that are running.",
    "vllm:num_requests_waiting": "Requests in the queue.",
    "vllm:num_requests_waiting_by_reason": "Waiting requests, by reason: capacity or deferred.",
    "vllm:kv_cache_usage_perc": (
        "KV cache usage, from 0 to 1. Cached pages that no request holds count as free."
    ),
    "vllm:cache_config_info": "The KV cache's settings, such as block_size and num_gpu_blocks.",
    "vllm:engine_sleep_state": "1 for the current sleep_state: awake, weights_offloaded or discard_all.",
    "ninelives:replica_up": "1 while the replica serves.",
}
_COUNTERS = {
    "vllm:prompt_tokens_total": "Prompt tokens served.",
    "vllm:prompt_tokens_by_source_total": "Prompt tokens, by source: computed or cached.",
    "vllm:prompt_tokens_cached_total": "Prompt tokens found in the cache.",
    "vllm:generation_tokens_total": "Tokens generated.",
    "vllm:request_success_total": "Requests ended, by finished_reason: stop, length, abort or error.",
    "vllm:num_preemptions_total": "Preemptions of running requests.",
    "vllm:prefix_cache_queries_total": "Prompt tokens looked up in the cache.",
    "vllm:prefix_cache_hits_total": "Prompt tokens found in the cache.",
    "vllm:spec_decode_num_drafts_total": "Times that a request's draft tokens were verified.",
    "vllm:spec_decode_num_draft_tokens_total": "Draft tokens verified.",
    "vllm:spec_decode_num_accepted_tokens_total": "Draft tokens accepted.",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "Draft tokens accepted, by draft position.",
    "ninelives:spans_encoded_total": "Images, tiles and frame pairs encoded.",
    "ninelives:encoder_cache_hits_total": "Images, tiles and frame pairs found in the encoder cache.",
    "ninelives:faults_total": "Faults, by cause.",
    "ninelives:worker_restarts_total": "Workers replaced.",
    "ninelives:core_restarts_total": "Scheduler restarts that kept the worker.",
    "ninelives:requests_resumed_total": "Running requests replayed after a fault.",
    "ninelives:requests_quarantined_total": "Poison requests quarantined.",
}
_HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {
    "vllm:time_to_first_token_seconds": ("Time to first token (TTFT).", TTFT_BUCKETS_S),
    "vllm:inter_token_latency_seconds": ("Inter-token latency.", ITL_BUCKETS_S),
    "vllm:request_time_per_output_token_seconds": ("A request's mean inter-token latency.", ITL_BUCKETS_S),
    "vllm:e2e_request_latency_seconds": ("End-to-end latency.", REQUEST_BUCKETS_S),
    "vllm:request_queue_time_seconds": ("Time from arrival to the first step.", REQUEST_BUCKETS_S),
    "vllm:request_inference_time_seconds": ("Time from the first step to the end.", REQUEST_BUCKETS_S),
    "vllm:request_prefill_time_seconds": ("Time from the first step to the first token.", REQUEST_BUCKETS_S),
    "vllm:request_decode_time_seconds": ("Time from the first token to the end.", REQUEST_BUCKETS_S),
    "vllm:request_prompt_tokens": ("Prompt length.", LENGTH_BUCKETS),
    "vllm:request_generation_tokens": ("Output length.", LENGTH_BUCKETS),
    "vllm:request_max_num_generation_tokens": ("The longest output of a prompt's choices.", LENGTH_BUCKETS),
    "vllm:request_params_max_tokens": ("Output limit.", LENGTH_BUCKETS),
    "vllm:request_params_n": ("Choices for one prompt.", (1, 2, 5, 10, 20)),
    "vllm:request_prefill_kv_computed_tokens": ("Prompt tokens not cached.", LENGTH_BUCKETS),
    "vllm:iteration_tokens_total": (
        "Tokens per step: those generated, and those of the prompts that it finished.",
        STEP_TOKEN_BUCKETS,
    ),
    "ninelives:recovery_seconds": ("Time from a fault to the next useful step.", RECOVERY_BUCKETS_S),
}

BUCKETS = {name: edges for name, (_, edges) in _HISTOGRAMS.items()}
OLD_NAMES = {
    "vllm:gpu_cache_usage_perc": "vllm:kv_cache_usage_perc",
    "vllm:gpu_prefix_cache_queries_total": "vllm:prefix_cache_queries_total",
    "vllm:gpu_prefix_cache_hits_total": "vllm:prefix_cache_hits_total",
    "vllm:time_per_output_token_seconds": "vllm:inter_token_latency_seconds",
}

_CURRENT = {
    **{name: Family(name, "gauge", text) for name, text in _GAUGES.items()},
    **{name: Family(name, "counter", text) for name, text in _COUNTERS.items()},
    **{name: Family(name, "histogram", text) for name, (text, _) in _HISTOGRAMS.items()},
}
REPLICA_FAMILIES = [
    *_CURRENT.values(),
    *(Family(old, _CURRENT[new].type, f"The old name of {new}.") for old, new in OLD_NAMES.items()),
]
BUDGET = Family("ninelives:host_memory_budget_bytes", "gauge", "The host memory budget.")
USED = Family("ninelives:host_memory_used_bytes", "gauge", "Usage of the host memory budget.")
REFUSALS = Family(
    "ninelives:host_memory_refusals_total", "counter", "Calls refused or ended for lack of host memory."
)
TENANT_MEMORY = Family("ninelives:tenant_memory_bytes", "gauge", "Host memory in use, by tenant.")
TENANT_REQUESTS = Family("ninelives:tenant_requests_total", "counter", "Requests ended, by tenant.")
TENANT_TOKENS = Family(
    "ninelives:tenant_tokens_total",
    "counter",
    "Tokens of ended requests, by tenant and kind: prompt or output.",
)
WEIGHTS = Family("ninelives:weights_info", "gauge", "The weight_version that new calls get.")
UPDATES = Family(
    "ninelives:weight_updates_total", "counter", "Updates of the weights, by outcome: done or failed."
)
PAUSED = Family("ninelives:paused", "gauge", "1 while the engine is paused.")
FAMILIES = [
    *REPLICA_FAMILIES,
    WEIGHTS,
    UPDATES,
    PAUSED,
    BUDGET,
    USED,
    REFUSALS,
    TENANT_MEMORY,
    TENANT_REQUESTS,
    TENANT_TOKENS,
]
