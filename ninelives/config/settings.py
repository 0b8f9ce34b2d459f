"""The engine's settings. The flags, `--help`, the library's arguments and the docs all come from here."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import Meta

from ninelives.config.declarations import Count, Json, Seconds, SecondsOrZero, Words, option
from ninelives.parsers.registry import REASONING_PARSERS, TOOL_PARSERS
from ninelives.specs.worker import LogprobsMode

DEFAULT_MAX_NUM_SEQS = 256
ENCODER_MAX_NUM_SEQS = 1024
DEFAULT_STEP_TIMEOUT_S = 300.0
MIN_HOST_BUDGET_BYTES = 16 << 20


if TYPE_CHECKING:  # mypy cannot follow a Literal whose values are computed
    ToolParserName = str
    ReasoningParserName = str
else:
    ToolParserName = Literal["none", *TOOL_PARSERS]
    ReasoningParserName = Literal["none", *REASONING_PARSERS]


_model = partial(option, "Model")
_memory = partial(option, "Memory")
_scheduling = partial(option, "Scheduling")
_speed = partial(option, "Speed and scale")
_lora = partial(option, "LoRA")
_chat = partial(option, "Chat and tools")
_media = partial(option, "Images and video")
_logs = partial(option, "Logs and traces")


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What `Engine.open` and `ninelives serve` both take."""

    served_model_name: Annotated[
        Words, _model("Names that the API accepts. Replies and metrics use the first. Default: the model.")
    ] = ()
    revision: Annotated[str | None, _model("Branch, tag or commit of the model on the hub.")] = None
    download_dir: Annotated[str | None, _model("Where downloads go. Default: the hub's cache.")] = None
    tokenizer: Annotated[str | None, _model("Hub id or folder of the tokenizer. Default: the model.")] = None
    tokenizer_revision: Annotated[
        str | None, _model("The tokenizer's branch, tag or commit on the hub. Default: `--revision`.")
    ] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "fastsafetensors", "mistral", "dummy", "rfork"],
        _model("`dummy` uses random weights, to try sizes and speeds. All others read safetensors files."),
    ] = "auto"
    model_loader_extra_config: Annotated[
        Json, _model("Read weights in parallel, with `enable_multithread_load` and `num_threads`.")
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _model(
            "Data type of the KV cache and of activations. Unless it is `float32`, integer products and W8A8 "
            "may round a matrix's inputs to 8 bits. Weights are never widened. "
            "`auto` is the model's own type, except that a float32 model gets bfloat16 on a GPU."
        ),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        _model("`fp8` keeps keys and values in e4m3, with the checkpoint's scales if it has any."),
    ] = "auto"
    quantization: Annotated[
        Literal[
            "fp8",
            "int4",
            "int8",
            "awq",
            "awq_marlin",
            "compressed-tensors",
            "gptq",
            "gptq_marlin",
            "modelopt",
            "modelopt_fp4",
            "modelopt_mixed",
            "moe_wna16",
            "mxfp4",
        ]
        | None,
        _model(
            "`fp8`, `int4` and `int8` quantise an unquantised checkpoint as it loads. `int8` needs the CPU. "
            "The other values only check that the checkpoint has that format.",
            short="-q",
            unset=["None"],
        ),
    ] = None
    model_impl: Annotated[
        Literal["auto", "vllm", "transformers"],
        _model("Whose model code runs. `vllm` is the native code, and `auto` uses that if there is any."),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _model("`pooling` serves embeddings or scores. `auto` follows the architecture and `modules.json`."),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        _model("Serve the model for embeddings, or with `classify` as a reranker, whatever it was saved as."),
    ] = "auto"
    pooler_config: Annotated[
        Json, _model("Override the model's `pooling_type`, `use_activation` and `dimensions`.")
    ] = None
    hf_overrides: Annotated[Json, _model("Override values of `config.json`, such as rope scaling.")] = None
    generation_config: Annotated[
        str, _model("Sampling defaults: `auto` for the model's, `vllm` for neutral ones, or a path.")
    ] = "auto"
    override_generation_config: Annotated[
        Json, _model("Override sampling defaults. `max_new_tokens` caps the output of every request.")
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        _model("Return logprobs or logits, either raw or after penalties, temperature and filters."),
    ] = "raw_logprobs"
    seed: Annotated[int | None, _model("Make requests without a seed repeat from run to run.")] = None

    max_model_len: Annotated[
        Count | None,
        _memory(
            "Most tokens of prompt and output together. Default (also `auto` or `-1`): the model's "
            "context length, or as much of it as fits in memory.",
            unset=["auto", -1],
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _memory(
            "Fraction of each GPU's memory to use, weights included. On a CPU it applies to the RAM. "
            "Default: 0.9 on a GPU."
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _memory(
            "Size of the KV cache, with a hybrid model's recurrent state. Default: on a GPU, all that the "
            "weights leave. On a CPU it is 4 GiB, or less if memory is short or the requests could not fill "
            "it, or more if other flags need it."
        ),
    ] = None
    num_gpu_blocks_override: Annotated[
        Count | None,
        _memory("Size of the KV cache in pages. Sliding-window layers get further pages in proportion."),
    ] = None
    block_size: Annotated[Annotated[int, Meta(ge=1, le=4096)], _memory("Tokens in a KV page.")] = 16
    num_state_slots: Annotated[
        Count | None,
        _memory("Recurrent states of a hybrid model, running or cached. Default: up to half the cache."),
    ] = None
    host_memory_budget: Annotated[
        Annotated[int, Meta(ge=MIN_HOST_BUDGET_BYTES)] | None,
        _memory(
            "RAM that requests and unread replies may take, such as `512M`. Default: an eighth of the "
            "machine's or the container's RAM, from 256 MiB to 8 GiB."
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, _memory("Reuse the KV cache of prefixes seen before.")] = True
    enable_sleep_mode: Annotated[
        bool, _memory("Allow `sleep` at levels 1 and 2, which give the device's memory back.")
    ] = False
    share_prefix_cache: Annotated[
        bool, _memory("Share the prefix cache between tenants. Cache hits then reveal others' prompts.")
    ] = False

    max_num_seqs: Annotated[
        Count | None,
        _scheduling(
            "Most requests that run at once. Default: 256, or 1,024 for an encoder. A hybrid model runs "
            "no more than its state slots allow."
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        _scheduling("Most tokens in one step. Default: 256 on a CPU, more for an encoder or a GPU."),
    ] = None
    max_num_queued_reqs: Annotated[
        Annotated[int, Meta(ge=0)],
        _scheduling("Most requests that wait beyond `--max-num-seqs`. Further ones get a 503."),
    ] = 8192
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)],
        _scheduling("Most top logprobs that a request may ask for at each token."),
    ] = 20
    enable_chunked_prefill: Annotated[bool, _scheduling("Split a long prompt over several steps.")] = True
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        _scheduling("Serve by arrival, or by the request's `priority`, lowest first."),
    ] = "fcfs"
    async_scheduling: Annotated[bool, _scheduling("Schedule the next step while one is running.")] = True
    queue_timeout: Annotated[Seconds, _scheduling("Seconds that a request may wait to start.")] = 3600.0
    step_timeout: Annotated[
        Seconds | None,
        _scheduling(
            "Seconds without progress after which a worker counts as hung. Default: "
            "`VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, or else 15 to 300, from how long similar steps took."
        ),
    ] = None

    tensor_parallel_size: Annotated[
        Count, _speed("GPUs or CPU workers that each layer is split over.", short="-tp")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, _speed("Give each rank whole experts, and not a slice of every expert.", short="-ep")
    ] = False
    data_parallel_size: Annotated[Count, _speed("Replicas of the model, behind one port.", short="-dp")] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"], _speed("Run the ranks as child processes, or on a Ray cluster.")
    ] = "mp"
    warm_spare: Annotated[bool, _speed("Keep a standby worker that takes over when one dies.")] = True
    speculative_config: Annotated[
        Json,
        _speed(
            "Speculative decoding: `method` (`mtp` or `ngram`), `num_speculative_tokens`, "
            "`prompt_lookup_min` and `prompt_lookup_max`.",
            short="-sc",
        ),
    ] = None
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "triton", "flashinfer"],
        _speed(
            "Kernel backend. `auto` uses a CUDA GPU if there is one, and falls back where it can if the "
            "self-check fails. With a named backend, that failure stops the start."
        ),
    ] = "auto"
    deterministic: Annotated[
        bool | None,
        _speed(
            "Use batch-invariant kernels on a GPU. The `cpu` kernels are always batch-invariant. "
            "Default: `VLLM_BATCH_INVARIANT`, or false."
        ),
    ] = None
    tuning_time_limit: Annotated[
        SecondsOrZero | None,
        _speed("Seconds that the first start may spend tuning GPU kernels, or 0 for none. Default: 300."),
    ] = None
    enforce_eager: Annotated[bool, _speed("Capture no CUDA graphs.")] = False
    compilation_config: Annotated[
        Json, _speed("`cudagraph_capture_sizes` lists the CUDA graphs' batch sizes, in tokens.", short="-cc")
    ] = None

    enable_lora: Annotated[bool, _lora("Serve LoRA adapters beside the model.")] = False
    lora_modules: Annotated[
        Words, _lora("Adapters to load at the start, each as `NAME=PATH` or as JSON with `name` and `path`.")
    ] = ()
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)], _lora("Most adapters in one batch. Further ones take turns.")
    ] = 4
    max_lora_rank: Annotated[Annotated[int, Meta(ge=1, le=512)], _lora("Largest rank of an adapter.")] = 16
    max_cpu_loras: Annotated[
        Count | None,
        _lora("Most adapters kept in RAM. Default: 4 times `--max-loras`, or all of `--lora-modules`."),
    ] = None
    lora_dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        _lora("Data type of the adapters' weights. Default (also `auto`): `--dtype`.", unset=["auto"]),
    ] = None
    lora_target_modules: Annotated[
        Words, _lora("Accept adapters only for these modules, such as `q_proj v_proj`. Default: all.")
    ] = ()

    chat_template: Annotated[
        str | None, _chat("A Jinja chat template, or its file. Default: the tokenizer's.")
    ] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"], _chat("Whether the template gets content as text or as parts.")
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        Json, _chat("Variables for the chat template. A request can override them.")
    ] = None
    enable_auto_tool_choice: Annotated[bool, _chat("Let the model decide whether to call a tool.")] = True
    tool_call_parser: Annotated[
        ToolParserName | None,
        _chat("Format of the tool calls. Default: detected from the chat template.", unset=["auto"]),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        _chat("Format of the reasoning. Default: detected from the chat template.", unset=["auto"]),
    ] = None

    language_model_only: Annotated[bool, _media("Load no vision tower, and serve text alone.")] = False
    limit_mm_per_prompt: Annotated[
        Json, _media("Most `image` and `video` inputs in one prompt. Default: 999 of each.")
    ] = None
    mm_processor_kwargs: Annotated[
        Json, _media("Override the settings of the model's processor, such as `max_pixels` or `fps`.")
    ] = None
    media_io_kwargs: Annotated[
        Json, _media("Set `rgba_background_color` under `image`, or `num_frames` and `fps` under `video`.")
    ] = None
    mm_processor_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)],
        _media("GiB of decoded media to cache, within what `--host-memory-budget` has free."),
    ] = 4.0
    allowed_media_domains: Annotated[
        Words,
        _media("Fetch media only from these hosts, which may be internal. Default: any public host."),
    ] = ()
    allowed_local_media_path: Annotated[
        str | None, _media("The folder whose files a `file:` URL may name. Default: none.")
    ] = None

    enable_log_requests: Annotated[
        bool, _logs("Log each request's settings, sizes and times, but not its text.")
    ] = False
    disable_log_stats: Annotated[bool, _logs("Do not log throughput. The metrics are still kept.")] = False
    otlp_traces_endpoint: Annotated[
        str | None, _logs("Send a span for each request to this collector. Needs the `otlp` extra.")
    ] = None

    def wanted_num_seqs(self, *, is_encoder: bool = False) -> int:
        """Return `--max-num-seqs` or its default. The pools may turn out to allow fewer."""
        return self.max_num_seqs or (ENCODER_MAX_NUM_SEQS if is_encoder else DEFAULT_MAX_NUM_SEQS)
