"""vLLM's flags that are no settings here. Each gets a notice if it cannot change an answer, or is refused."""

from typing import Literal, NamedTuple

Takes = Literal["switch", "value", "values", "json"]


class Foreign(NamedTuple):
    name: str
    takes: Takes
    is_refused: bool
    reason: str
    fine: tuple[str, ...] = ()  # values that ask for what happens anyway, and pass in silence
    short: str = ""
    is_obsolete: bool = False  # in vLLM too, so even a fine value gets a notice
    harmless: tuple[str, ...] = ()  # values that get a notice, although others are refused


def _notice(reason: str, **flags: Takes) -> list[Foreign]:
    return [Foreign(name, takes, False, reason) for name, takes in flags.items()]


def _refuse(reason: str, **flags: Takes) -> list[Foreign]:
    return [Foreign(name, takes, True, reason) for name, takes in flags.items()]


_USE_RAY = "to span machines, use --distributed-executor-backend ray"
_USE_HF_FILES = "the files in transformers' format are always read"

_ROWS = [
    *_notice("no code from a model is ever run", trust_remote_code="switch", code_revision="value"),
    *_notice(
        "a hybrid's state is snapshotted whenever prefix caching is on",
        mamba_cache_mode="value",
        mamba_block_size="value",
    ),
    *_notice(
        "decoded media is cached in the host, and --mm-processor-cache-gb sets how much",
        mm_processor_cache_type="value",
        mm_shm_cache_max_object_size_mb="value",
        disable_mm_preprocessor_cache="switch",
    ),
    *_notice("how ranks share a vision tower is fixed", mm_encoder_tp_mode="value"),
    *_notice("a vision tower's peak is always planned for", skip_mm_profiling="switch"),
    *_notice(
        "a prefill is cut inside an image only where no answer changes", disable_chunked_mm_input="switch"
    ),
    *_notice("an image always keeps its place among the text", interleave_mm_strings="switch"),
    *_refuse("a request cannot bring embeddings; send the image", enable_mm_embeds="switch"),
    *_refuse("a request cannot size its media; use --mm-processor-kwargs", trust_request_mm_kwargs="switch"),
    Foreign("video_pruning_rate", "value", True, "lower fps in --mm-processor-kwargs instead", ("0", "0.0")),
    *_notice("it tunes another platform", additional_config="json"),
    *_notice(
        "a span for each request comes with --otlp-traces-endpoint",
        token_level_profiling="switch",
        collect_detailed_traces="values",
    ),
    *_notice("there is no custom all-reduce", disable_custom_all_reduce="switch"),
    *_notice(
        "--kernels picks the kernels",
        attention_backend="value",
        moe_backend="value",
        all2all_backend="value",
        gdn_prefill_backend="value",
        disable_cascade_attn="switch",
        linear_backend="value",
        mamba_backend="value",
        mm_encoder_attn_backend="value",
        attention_config="json",
        kernel_config="json",
        performance_mode="value",
    ),
    *_notice(
        "the recurrent state is always float32", mamba_ssm_cache_dtype="value", mamba_cache_dtype="value"
    ),
    *_notice("layers with a window always have their own pages", disable_hybrid_kv_cache_manager="switch"),
    *_notice("every layer runs on every token", kv_sharing_fast_prefill="switch"),
    *_notice(
        "experts stay where they were loaded, and a step is one batch",
        enable_eplb="switch",
        eplb_config="json",
        expert_placement_strategy="value",
        enable_dbo="switch",
        dbo_decode_token_threshold="value",
        dbo_prefill_token_threshold="value",
    ),
    *_notice("a rank reads only its own experts anyway", enable_ep_weight_filter="switch"),
    *_notice("an FP8 cache takes the checkpoint's scales, or 1", calculate_kv_scales="switch"),
    *_notice("--tuning-time-limit governs all tuning", enable_flashinfer_autotune="switch"),
    *_notice(
        "cudagraph_capture_sizes in --compilation-config picks the graphs",
        cuda_graph_sizes="values",
        cudagraph_capture_sizes="values",
        max_cudagraph_capture_size="value",
        max_seq_len_to_capture="value",
    ),
    *_notice(
        "--max-num-batched-tokens alone shapes a step",
        long_prefill_token_threshold="value",
        max_num_partial_prefills="value",
        max_long_partial_prefills="value",
        num_scheduler_steps="value",
    ),
    *_notice("each token is sent when it is ready", stream_interval="value"),
    *_notice(
        "--model-loader-extra-config tunes the loading",
        safetensors_load_strategy="value",
        max_parallel_loading_workers="value",
        use_tqdm_on_load="switch",
    ),
    *_notice("nothing is compiled by level; --enforce-eager turns graphs off", optimization_level="value"),
    *_notice("a preempted request is recomputed, and never swapped", swap_space="value"),
    *_notice("llguidance enforces every grammar", guided_decoding_backend="value"),
    *_notice("requests are logged only with --enable-log-requests", disable_log_requests="switch"),
    *_notice("no log holds a request's text", max_log_len="value", enable_log_outputs="switch"),
    *_notice("--reasoning-parser is enough", enable_reasoning="switch"),
    *_notice("one process serves HTTP", api_server_count="value", disable_frontend_multiprocessing="switch"),
    *_notice("those routes always work", enable_server_load_tracking="switch", enable_scale_out="switch"),
    *_notice("prefixes are always hashed with SHA-256", prefix_caching_hash_algo="value"),
    *_notice("each rank holds the factors of its own slices", fully_sharded_loras="switch"),
    *_notice("one set of graphs serves any number of adapters", specialize_active_lora="switch"),
    *_notice("an adapter that adds tokens is refused", lora_extra_vocab_size="value"),
    *_refuse("a call names its adapter as `model`", default_mm_loras="json"),
    *_refuse("a vision tower takes no adapter", enable_tower_connector_lora="switch"),
    Foreign("pipeline_parallel_size", "value", True, "use --tensor-parallel-size", ("1",), "-pp"),
    Foreign("nnodes", "value", True, _USE_RAY, ("1",), "-n"),
    Foreign("node_rank", "value", True, _USE_RAY, ("0",), "-r"),
    *_refuse(_USE_RAY, master_addr="value", master_port="value"),
    Foreign("cpu_offload_gb", "value", True, "weights stay on the device; use more ranks", ("0", "0.0")),
    Foreign("tokenizer_mode", "value", True, _USE_HF_FILES, ("auto", "hf", "slow"), harmless=("mistral",)),
    Foreign("config_format", "value", True, _USE_HF_FILES, ("auto", "hf"), harmless=("mistral",)),
    *_refuse("no tool runs in the server; let the client run them", tool_server="value"),
    Foreign("task", "value", True, "use --runner and --convert", ("auto", "generate"), is_obsolete=True),
    *_refuse("use --pooler-config", override_pooler_config="json"),
    *_refuse("the KV cache is never sent elsewhere", kv_transfer_config="json"),
    *_refuse("no outside code runs in the server; use a proxy", middleware="value"),
    *_refuse("tool parsers are built in; see --tool-call-parser", tool_parser_plugin="value"),
    *_refuse("a request cannot bring a template; use --chat-template", trust_request_chat_template="switch"),
    *_refuse("it would change replies in an unknown way; see --reasoning-parser", reasoning_padding="value"),
    *_refuse("give the rope settings in --hf-overrides", rope_scaling="json", rope_theta="value"),
    *_refuse(
        "a request sets its own structured_outputs; see --reasoning-parser", structured_outputs_config="json"
    ),
    *_refuse("set HF_TOKEN instead", hf_token="value"),
    *_refuse("certificates are read once; restart to renew them", enable_ssl_refresh="switch"),
]

FOREIGN = {row.name: row for row in _ROWS}
