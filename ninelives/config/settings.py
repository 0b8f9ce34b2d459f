"""Every setting, declared once. The flags, `--help`, the library's arguments and the docs come from here."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from ninelives.errors import StartupError

DEFAULT_MAX_NUM_SEQS = 256

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]


def _doc(text: str) -> Meta:
    return Meta(description=text)


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Engine"""

    served_model_name: Annotated[
        tuple[str, ...], _doc("Names in the API. Replies and metrics carry the first. Default: the model.")
    ] = ()
    revision: Annotated[str | None, _doc("Branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, _doc("Where downloads go. Default: the hub's cache.")] = None
    tokenizer: Annotated[str | None, _doc("Hub id or folder of the tokenizer. Default: the model.")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _doc("`dummy` makes up weights, to try sizes and speeds.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _doc("Width of the KV cache, and the least width of activations. Weights keep their stored width."),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "triton", "flashinfer"],
        _doc("Kernel backend. `triton` and `flashinfer` are not built yet, and are refused."),
    ] = "auto"
    max_model_len: Annotated[
        Count | None, _doc("Longest prompt plus output. Default: the model's, or what fits the KV cache.")
    ] = None
    max_num_seqs: Annotated[
        Count | None,
        _doc("Most requests that run at once. Default: 256, or what a hybrid's state slots allow."),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None, _doc("Most tokens in one step. Default: 256 on a CPU, more on a GPU.")
    ] = None
    max_num_queued_reqs: Annotated[
        Annotated[int, Meta(ge=0)], _doc("Most requests beyond `--max-num-seqs`. More get a 503.")
    ] = 8192
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)], _doc("Most alternatives that a request may ask for, per token.")
    ] = 20
    block_size: Annotated[Annotated[int, Meta(ge=1, le=4096)], _doc("Tokens in a KV page.")] = 16
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _doc(
            "Size of the KV cache and the state slots together. Default: 4 GiB, less if memory is short or "
            "no load could fill it, more if other flags need it."
        ),
    ] = None
    num_gpu_blocks_override: Annotated[Count | None, _doc("Size of the KV cache, in pages.")] = None
    num_state_slots: Annotated[
        Count | None, _doc("Slots for a hybrid's live states and checkpoints. Default: up to half the cache.")
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _doc("Share of the device's memory to fill, weights included. On a CPU that is the machine's."),
    ] = None
    enable_prefix_caching: Annotated[bool, _doc("Reuse the pages of prefixes seen before.")] = True
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], _doc("Serve by arrival, or by the request's `priority`, lowest first.")
    ] = "fcfs"
    async_scheduling: Annotated[bool, _doc("Keep two steps in flight.")] = True
    seed: Annotated[int | None, _doc("Makes the seeds of unseeded requests repeat from run to run.")] = None
    step_timeout: Annotated[
        Seconds | None,
        _doc(
            "Seconds with no progress that make a hang. Default: "
            "`VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, or 300."
        ),
    ] = None
    queue_timeout: Annotated[Seconds, _doc("Seconds that a request may wait for its first step.")] = 3600.0
    warm_spare: Annotated[bool, _doc("Keep a spare worker with its imports done, to shorten restarts.")] = (
        True
    )
    speculative_config: Annotated[
        dict[str, Any] | None,
        _doc(
            "Draft and verify: `method` (`mtp` or `ngram`), `num_speculative_tokens`, "
            "`prompt_lookup_min` and `prompt_lookup_max`."
        ),
    ] = None
    tensor_parallel_size: Annotated[Count, _doc("Ranks that share each layer of one replica.")] = 1
    enable_expert_parallel: Annotated[bool, _doc("Give each rank whole experts, in place of slices.")] = False
    data_parallel_size: Annotated[Count, _doc("Replicas of the model, behind one port.")] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"], _doc("Run the ranks as child processes, or on a Ray cluster.")
    ] = "mp"
    model_loader_extra_config: Annotated[
        dict[str, Any] | None, _doc("`enable_multithread_load` and `num_threads`, for loading weights.")
    ] = None
    enforce_eager: Annotated[bool, _doc("Capture no CUDA graphs.")] = False
    compilation_config: Annotated[
        dict[str, Any] | None, _doc("`cudagraph_capture_sizes`: the steps to capture, in tokens.")
    ] = None
    chat_template: Annotated[str | None, _doc("A template, or its file. Default: the tokenizer's.")] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"], _doc("Whether the template gets content as text or as parts.")
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, _doc("Variables for the chat template. A request's own win.")
    ] = None
    enable_auto_tool_choice: Annotated[bool, _doc("Let the model decide whether to call a tool.")] = False
    tool_call_parser: Annotated[
        Literal["qwen3_coder", "qwen3_xml", "hermes"] | None, _doc("How the model writes tool calls.")
    ] = None
    reasoning_parser: Annotated[
        Literal["qwen3"] | None, _doc("Report the model's thinking apart from its answer.")
    ] = None
    enable_chunked_prefill: Annotated[bool, _doc("Cut long prompts to fit a step's budget.")] = True


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Server"""

    host: Annotated[
        str | None, _doc("Address to listen on. Default: 127.0.0.1, or 0.0.0.0 inside Kubernetes.")
    ] = None
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], _doc("Port to listen on.")] = 8000
    api_key: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        _doc("Keys that clients must present. Default: `VLLM_API_KEY`, or none."),
    ] = ()
    enable_prompt_tokens_details: Annotated[bool, _doc("Report `cached_tokens` in `usage`.")] = False
    sse_keep_alive_interval: Annotated[
        SecondsOrZero, _doc("Seconds of silence after which a stream gets a comment. 0 sends none.")
    ] = 10.0
    write_timeout: Annotated[Seconds, _doc("Seconds after which a client that reads nothing is dropped.")] = (
        300.0
    )
    shutdown_timeout: Annotated[SecondsOrZero, _doc("Seconds that SIGTERM waits for open requests.")] = 30.0
    enable_request_id_headers: Annotated[bool, _doc("Put `X-Request-Id` on replies.")] = False
    enable_force_include_usage: Annotated[bool, _doc("End every stream with its usage.")] = False
    reasoning_fields: Annotated[
        Literal["both", "reasoning", "reasoning_content"],
        _doc("The names under which a chat carries thinking."),
    ] = "both"


Settings = TypeVar("Settings", EngineSettings, ServerSettings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Check settings given by name. None asks for the default."""
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    checked = {}
    for name, value in values.items():
        if name not in fields:
            hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, fields, 1))
            raise StartupError(f"There is no setting {name}{hint or '.'}")
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and fields[name].default == ():
            value = (value,)
        try:
            checked[name] = msgspec.convert(value, fields[name].type)
        except msgspec.ValidationError as error:
            reason = re.sub(r" - at .*", "", str(error))
            shown = "its value" if name == "api_key" else repr(value)
            raise StartupError(f"{flag(name)} cannot be {shown}: {reason}.") from None
    return kind(**checked)
