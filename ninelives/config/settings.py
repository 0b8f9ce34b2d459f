"""Every setting, declared once. The flags, `--help`, the library's arguments and the docs come from here."""

import difflib
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, inspect

from ninelives.errors import StartupError
from ninelives.parsers.registry import REASONING_PARSERS, TOOL_PARSERS
from ninelives.specs.worker import LogprobsMode

DEFAULT_MAX_NUM_SEQS = 256
ENCODER_MAX_NUM_SEQS = 1024
DEFAULT_STEP_TIMEOUT_S = 300.0
MIN_HOST_BUDGET_BYTES = 16 << 20

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]
Words = tuple[Annotated[str, Meta(min_length=1)], ...]
Json = dict[str, Any] | None

if TYPE_CHECKING:  # mypy cannot follow a Literal whose values are computed
    ToolParserName = str
    ReasoningParserName = str
else:
    ToolParserName = Literal["none", *TOOL_PARSERS]
    ReasoningParserName = Literal["none", *REASONING_PARSERS]


def _doc(group: str, text: str, **extra: object) -> Meta:
    """`short` is a short flag, `unset` holds spellings of the default, and a `secret` is never shown."""
    return Meta(title=group, description=text, extra=extra)


_model = partial(_doc, "Model")
_memory = partial(_doc, "Memory")
_scheduling = partial(_doc, "Scheduling")
_speed = partial(_doc, "Speed and scale")
_lora = partial(_doc, "LoRA")
_chat = partial(_doc, "Chat and tools")
_media = partial(_doc, "Images and video")
_logs = partial(_doc, "Logs and traces")
_server = partial(_doc, "Server")
_security = partial(_doc, "Security")


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What `Engine.open` and `ninelives serve` both take."""

    served_model_name: Annotated[
        Words, _model("Names in the API. Replies and metrics carry the first. Default: the model.")
    ] = ()
    revision: Annotated[str | None, _model("Branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, _model("Where downloads go. Default: the hub's cache.")] = None
    tokenizer: Annotated[str | None, _model("Hub id or folder of the tokenizer. Default: the model.")] = None
    tokenizer_revision: Annotated[
        str | None, _model("The tokenizer's branch, tag or commit on the hub. Default: `--revision`.")
    ] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "fastsafetensors", "mistral", "dummy", "rfork"],
        _model("`dummy` makes up weights, to try sizes and speeds. The others read the model's files."),
    ] = "auto"
    model_loader_extra_config: Annotated[
        Json, _model("`enable_multithread_load` and `num_threads`, for loading weights.")
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _model(
            "Width of the KV cache, and the least width of activations. Weights keep their stored width. "
            "`auto` is the model's, but bfloat16 for a float32 model on a GPU."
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
            "`fp8`, `int4` and `int8` quantise plain weights as they load, `int8` only on the CPU. The "
            "others only check the checkpoint's format.",
            short="-q",
            unset=["None"],
        ),
    ] = None
    model_impl: Annotated[
        Literal["auto", "vllm", "transformers"],
        _model("`auto` runs transformers' code for a model with no native family, and `vllm` never does."),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _model("`pooling` embeds or scores. `auto` goes by the architecture and by `modules.json`."),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        _model("Serve the model for embeddings, or with `classify` as a reranker, whatever it was saved as."),
    ] = "auto"
    pooler_config: Annotated[
        Json, _model("`pooling_type`, `use_activation` and `dimensions`, in place of the model's own.")
    ] = None
    hf_overrides: Annotated[Json, _model("Values laid over `config.json`, such as rope scaling.")] = None
    generation_config: Annotated[
        str, _model("Sampling defaults: `auto` for the model's, `vllm` for neutral ones, or a folder's.")
    ] = "auto"
    override_generation_config: Annotated[
        Json, _model("Values laid over those defaults. `max_new_tokens` caps every request.")
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        _model("What logprobs hold: logprobs or logits, raw or after penalties, temperature and filters."),
    ] = "raw_logprobs"
    seed: Annotated[int | None, _model("Makes the seeds of unseeded requests repeat from run to run.")] = None

    max_model_len: Annotated[
        Count | None,
        _memory(
            "Longest prompt plus output. Default, also as `auto` or `-1`: the model's, or what fits.",
            unset=["auto", -1],
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _memory(
            "Share of the device's memory to fill, weights included. On a CPU that is the machine's. "
            "Default: 0.9 on a GPU."
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _memory(
            "Size of the KV cache and the state slots together. Default: all that is left on a GPU. On a "
            "CPU 4 GiB, less if memory is short or no load could fill it, more if other flags need it."
        ),
    ] = None
    num_gpu_blocks_override: Annotated[
        Count | None,
        _memory("Size of the KV cache, in pages. Layers with a window get their own in proportion."),
    ] = None
    block_size: Annotated[Annotated[int, Meta(ge=1, le=4096)], _memory("Tokens in a KV page.")] = 16
    num_state_slots: Annotated[
        Count | None,
        _memory("Slots for a hybrid's live states and snapshots. Default: up to half the cache."),
    ] = None
    host_memory_budget: Annotated[
        Annotated[int, Meta(ge=MIN_HOST_BUDGET_BYTES)] | None,
        _memory(
            "Bytes of the host's memory that clients may fill, such as `512M`. Default: an eighth of the "
            "machine's or the container's, from 256 MiB to 8 GiB."
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, _memory("Reuse the pages of prefixes seen before.")] = True
    enable_sleep_mode: Annotated[
        bool, _memory("Allow `sleep` at levels 1 and 2, which give the device's memory back.")
    ] = False
    share_prefix_cache: Annotated[
        bool, _memory("Let tenants hit one another's cached prefixes, and so learn of one another's prompts.")
    ] = False

    max_num_seqs: Annotated[
        Count | None,
        _scheduling(
            "Most requests that run at once. Default: 256, an encoder's 1,024, or what state slots allow."
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        _scheduling("Most tokens in one step. Default: 256 on a CPU, more for an encoder or a GPU."),
    ] = None
    max_num_queued_reqs: Annotated[
        Annotated[int, Meta(ge=0)], _scheduling("Most requests beyond `--max-num-seqs`. More get a 503.")
    ] = 8192
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)],
        _scheduling("Most alternatives that a request may ask for, per token."),
    ] = 20
    enable_chunked_prefill: Annotated[bool, _scheduling("Cut long prompts to fit a step's budget.")] = True
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        _scheduling("Serve by arrival, or by the request's `priority`, lowest first."),
    ] = "fcfs"
    async_scheduling: Annotated[bool, _scheduling("Keep two steps in flight.")] = True
    queue_timeout: Annotated[Seconds, _scheduling("Seconds that a request may wait to start.")] = 3600.0
    step_timeout: Annotated[
        Seconds | None,
        _scheduling(
            "Seconds with no progress that make a hang. Default: "
            "`VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, or 15 to 300, by what such steps have taken."
        ),
    ] = None

    tensor_parallel_size: Annotated[Count, _speed("Ranks that share each layer.", short="-tp")] = 1
    enable_expert_parallel: Annotated[
        bool, _speed("Give each rank whole experts, in place of slices.", short="-ep")
    ] = False
    data_parallel_size: Annotated[Count, _speed("Replicas of the model, behind one port.", short="-dp")] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"], _speed("Run the ranks as child processes, or on a Ray cluster.")
    ] = "mp"
    warm_spare: Annotated[bool, _speed("Keep a standby worker, which takes over at once.")] = True
    speculative_config: Annotated[
        Json,
        _speed(
            "Draft and verify: `method` (`mtp` or `ngram`), `num_speculative_tokens`, "
            "`prompt_lookup_min` and `prompt_lookup_max`.",
            short="-sc",
        ),
    ] = None
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "triton", "flashinfer"],
        _speed(
            "Kernel backend. `auto` takes a CUDA GPU if there is one, and replaces a kernel that fails its "
            "check. A named backend is refused instead."
        ),
    ] = "auto"
    deterministic: Annotated[
        bool | None,
        _speed(
            "Give a request the same bits in any batch on a GPU, as the `cpu` kernels always do. "
            "Default: `VLLM_BATCH_INVARIANT`, or false."
        ),
    ] = None
    tuning_time_limit: Annotated[
        SecondsOrZero | None,
        _speed("Seconds that a first start may spend timing a GPU's kernels. 0 tunes nothing. Default: 300."),
    ] = None
    enforce_eager: Annotated[bool, _speed("Capture no CUDA graphs.")] = False
    compilation_config: Annotated[
        Json, _speed("`cudagraph_capture_sizes`: the steps to capture, in tokens.", short="-cc")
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
        _lora("Most adapters that the host holds. Default: 4 a slot, or all of `--lora-modules`."),
    ] = None
    lora_dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        _lora("Width of the adapters' weights. Default, also as `auto`: that of `--dtype`.", unset=["auto"]),
    ] = None
    lora_target_modules: Annotated[
        Words, _lora("Keep room only for these modules, such as `q_proj v_proj`. Default: all.")
    ] = ()

    chat_template: Annotated[str | None, _chat("A template, or its file. Default: the tokenizer's.")] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"], _chat("Whether the template gets content as text or as parts.")
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        Json, _chat("Variables for the chat template. A request's own win.")
    ] = None
    enable_auto_tool_choice: Annotated[bool, _chat("Let the model decide whether to call a tool.")] = True
    tool_call_parser: Annotated[
        ToolParserName | None,
        _chat("How the model writes tool calls. Default: as its chat template shows.", unset=["auto"]),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        _chat("How the model marks its thinking. Default: as its chat template shows.", unset=["auto"]),
    ] = None

    language_model_only: Annotated[bool, _media("Load no vision tower, and serve text alone.")] = False
    limit_mm_per_prompt: Annotated[
        Json, _media("Most of each kind in one prompt, by `image` and `video`. Default: 999 of each.")
    ] = None
    mm_processor_kwargs: Annotated[
        Json, _media("Values laid over the model's processor files, such as `max_pixels` or `fps`.")
    ] = None
    media_io_kwargs: Annotated[
        Json, _media("`rgba_background_color` under `image`, and `num_frames` and `fps` under `video`.")
    ] = None
    mm_processor_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)],
        _media("GiB of decoded media to keep, as far as `--host-memory-budget` has room to spare."),
    ] = 4.0
    allowed_media_domains: Annotated[
        Words,
        _media("The only hosts that media is fetched from, even internal ones. Default: any public one."),
    ] = ()
    allowed_local_media_path: Annotated[
        str | None, _media("The folder whose files a `file:` URL may name. Default: none.")
    ] = None

    enable_log_requests: Annotated[
        bool, _logs("Log each request's settings, sizes and times, but not its text.")
    ] = False
    disable_log_stats: Annotated[bool, _logs("Log no throughput line. The metrics stay.")] = False
    otlp_traces_endpoint: Annotated[
        str | None, _logs("Send a span for each request to this collector. Needs the `otlp` extra.")
    ] = None


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What only `ninelives serve` takes."""

    host: Annotated[
        str | None,
        _server("Address to listen on. Default: 127.0.0.1, or with a key 0.0.0.0 in a pod or the image."),
    ] = None
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], _server("Port to listen on.")] = 8000
    uds: Annotated[str | None, _server("Listen on this Unix socket, and on no address.")] = None
    root_path: Annotated[
        str | None, _server("A proxy's path prefix. Every route answers with it and without it.")
    ] = None
    enable_prompt_tokens_details: Annotated[bool, _server("Report `cached_tokens` in `usage`.")] = False
    enable_request_id_headers: Annotated[bool, _server("Put `X-Request-Id` on replies.")] = False
    enable_force_include_usage: Annotated[bool, _server("End every stream with its usage.")] = False
    return_tokens_as_token_ids: Annotated[
        bool, _server("Write tokens in logprobs as `token_id:N`, unless a request says otherwise.")
    ] = False
    disable_fastapi_docs: Annotated[bool, _server("Serve no `/docs`, `/redoc` or `/openapi.json`.")] = False
    reasoning_fields: Annotated[
        Literal["both", "reasoning", "reasoning_content"],
        _server("The names under which a chat carries thinking."),
    ] = "both"
    sse_keep_alive_interval: Annotated[
        SecondsOrZero, _server("Seconds of silence after which a stream gets a keep-alive. 0 sends none.")
    ] = 10.0
    write_timeout: Annotated[
        Seconds, _server("Seconds after which a client that reads nothing is dropped.")
    ] = 300.0
    shutdown_timeout: Annotated[SecondsOrZero, _server("Seconds that a drain waits for requests.")] = 30.0
    state_dir: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        _server(
            "Where stored responses are kept, or `none` for memory. Default: `ninelives` in "
            "`XDG_STATE_HOME` or `~/.local/state`."
        ),
    ] = None
    response_ttl: Annotated[
        Seconds, _server("Seconds for which a response stays in `--state-dir`. The default is 30 days.")
    ] = 2_592_000.0
    response_quota: Annotated[
        Annotated[int, Meta(ge=0)], _server("Bytes that one tenant may keep in `--state-dir`, such as `4G`.")
    ] = 4 << 30

    api_key: Annotated[
        Words,
        _security(
            "Keys that clients must present. Each is a tenant: `key-1`, `key-2` and so on. Default: "
            "`VLLM_API_KEY`, or none.",
            secret=True,
        ),
    ] = ()
    named_api_key: Annotated[
        Words,
        _security(
            "More keys, each as `NAME=KEY`. Keys of one name are one tenant. Default: "
            "`NINELIVES_NAMED_API_KEY`, with spaces between, or none.",
            secret=True,
        ),
    ] = ()
    admin_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        _security(
            "The key for the admin routes. Default: `NINELIVES_ADMIN_KEY`, or none, so a 403.", secret=True
        ),
    ] = None
    allowed_hosts: Annotated[
        Words,
        _security("Other names than localhost that a proxy may call a keyless loopback server by, or `*`."),
    ] = ()
    ssl_certfile: Annotated[str | None, _security("Serve HTTPS with this PEM certificate chain.")] = None
    ssl_keyfile: Annotated[str | None, _security("Its private key, unless that file holds it too.")] = None
    ssl_ca_certs: Annotated[str | None, _security("The authorities that sign clients' certificates.")] = None
    ssl_cert_reqs: Annotated[
        Annotated[int, Meta(ge=0, le=2)],
        _security("A client's certificate is ignored (0), checked if it is sent (1), or required (2)."),
    ] = 0
    ssl_ciphers: Annotated[str | None, _security("OpenSSL's list of ciphers, for TLS 1.2.")] = None
    allowed_origins: Annotated[
        Words, _security("Origins whose pages may call the server, or `*`. Default: none, so CORS is off.")
    ] = ()
    allowed_methods: Annotated[Words, _security("Methods that those pages may use. Default: all.")] = ()
    allowed_headers: Annotated[Words, _security("Headers that those pages may send. Default: all.")] = ()
    allow_credentials: Annotated[bool, _security("Let those pages send cookies.")] = False

    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        _logs("The access log has each call at `info`, probes too at `debug`, and nothing above `info`."),
    ] = "info"
    disable_uvicorn_access_log: Annotated[bool, _logs("Keep no access log.")] = False
    disable_access_log_for_endpoints: Annotated[
        Words, _logs("Paths to leave out of the access log, with commas or spaces between.")
    ] = ()


# Those of the server's that shape a reply, and so apply to `ninelives run-batch` too.
REPLY_SETTINGS = ("enable_prompt_tokens_details", "return_tokens_as_token_ids", "reasoning_fields")

Settings = TypeVar("Settings", EngineSettings, ServerSettings)


class Declared(msgspec.Struct, frozen=True, kw_only=True):
    """One setting's declaration, taken apart."""

    name: str
    annotation: Any
    type: inspect.Type  # less its None
    default: object
    title: str
    description: str
    short: str = ""
    unset: list[object] = []
    secret: bool = False


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(kind: type[msgspec.Struct]) -> dict[str, Declared]:
    found = {}
    for field in msgspec.structs.fields(kind):
        meta, bare = field.type.__metadata__[-1], inspect.type_info(field.type)
        while isinstance(bare, inspect.Metadata | inspect.UnionType):
            bare = bare.type if isinstance(bare, inspect.Metadata) else bare.types[0]
        found[field.name] = Declared(
            name=field.name,
            annotation=field.type,
            type=bare,
            default=field.default,
            title=meta.title,
            description=meta.description,
            **meta.extra,
        )
    return found


def read_settings(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Check settings given by name. None asks for the default. One StartupError names every bad one."""
    known, checked, problems = declared(kind), {}, []
    for name, value in values.items():
        if name not in known:
            hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            problems.append(f"There is no setting {name}{hint or '.'}")
        elif value is not None and value not in known[name].unset:
            try:
                checked[name] = _check(known[name], value)
            except StartupError as error:
                problems.append(str(error))
    if problems:
        raise StartupError(" ".join(problems))
    return kind(**checked)


def _check(setting: Declared, value: object) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and setting.default == ():
        value = (value,)
    try:
        return msgspec.convert(value, setting.annotation)
    except (msgspec.ValidationError, UnicodeError) as error:
        reason = ": " + re.sub(r" - at .*", "", str(error))
        if isinstance(setting.type, inspect.LiteralType):
            reason = f"; use one of {', '.join(map(str, setting.type.values))}"
        shown = "its value" if setting.secret else f"{value!r:.200}"
        raise StartupError(f"{flag(setting.name)} cannot be {shown}{reason}.") from None
