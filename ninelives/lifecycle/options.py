"""What a request may ask for, declared once for the library and for HTTP, with the limits of each field."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ninelives.config.fields import Natural, read_field
from ninelives.config.generation import MODEL_DEFAULTS
from ninelives.errors import InvalidRequest, StartupError

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_BATCH_SIZE = 1 << 20  # characters and token ids, over a list of several prompts
MAX_LOGPROB_VALUES = 1 << 21  # over a call of several choices; the context bounds a single one
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_STOPS_CHARS = 4096  # in all; the search for them runs on the event loop, at every token
MAX_LISTED_TOKENS = 1024  # in logit_bias and stop_token_ids
MAX_ALLOWED_TOKENS = 65_536
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256
MAX_BAD_WORDS_CHARS = 16_384  # in all
MAX_TOKENIZED = 1 << 20  # tokens of a text that need not fit the context
MAX_TOTAL_SPEC_CHARS = 1 << 23  # of a grammar, times the choices of its call
MAX_COPIED_TOKENS = 1 << 22  # that the options list, times the choices of their call
MAX_TOOLS = 1024
MAX_SALT_CHARS = 1024
MAX_LABEL_CHARS = 1024

# These only build the prompt's token ids or label one call, so a rendered call leaves them out.
_PROMPT_OPTIONS = (
    "truncate_prompt_tokens", "truncation_side", "add_special_tokens", "add_generation_prompt",
    "continue_final_message", "chat_template_kwargs", "documents", "reasoning_effort", "request_id",
    "trace_headers",
)  # fmt: skip
# These can be slow to check, so a call with one is prepared in a thread.
LARGE_OPTIONS = (
    "chat_template_kwargs", "documents", "tools", "tool_choice", "structured_outputs", "bad_words",
    "allowed_token_ids",
)  # fmt: skip

_FINITE = sys.float_info.max
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
_Word = Annotated[str, Meta(min_length=1, max_length=MAX_BAD_WORD_CHARS)]
_Label = Annotated[str, Meta(max_length=MAX_LABEL_CHARS)]
_Bias = Annotated[float, Meta(ge=-_FINITE, le=_FINITE)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The keyword arguments of a call, with their types, ranges and defaults. See docs/library.md."""

    max_tokens: Natural | None = None
    min_tokens: Natural = 0
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=_FINITE)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=_FINITE)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None = None
    bad_words: Annotated[list[_Word], Meta(max_length=MAX_BAD_WORDS)] = []
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_LISTED_TOKENS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: Natural | None = None
    prompt_logprobs: Natural | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    cache_salt: Annotated[str, Meta(max_length=MAX_SALT_CHARS)] = ""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool | None = None  # by default, for a prompt but not for a chat
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    structured_outputs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None
    include_reasoning: bool = True
    parse_reasoning: bool | None = None  # by default, for a chat but not for a prompt
    request_id: _Label = ""  # a label for logs and traces
    trace_headers: Annotated[dict[_Label, _Label], Meta(max_length=2)] = {}  # traceparent and tracestate
    session_id: _Label = ""
    data_parallel_rank: Natural | None = None
    adapter: _Label = ""  # the name of a LoRA adapter


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}


def read_options(values: Mapping[str, Any]) -> Options:
    """Check each field's type and range. None asks for the default."""
    if unknown := values.keys() - _TYPES.keys():
        raise InvalidRequest(f"There is no option {min(unknown)}.", min(unknown))
    given = {name: read_field(name, v, _TYPES[name]) for name, v in values.items() if v is not None}
    if given.get("truncate_prompt_tokens") == 0:
        raise InvalidRequest("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
    return Options(**given)


def model_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a generation config sets. Raises StartupError."""
    defaults = {name: generation.get(name) for name in MODEL_DEFAULTS}
    defaults["max_tokens"] = generation.get("max_new_tokens")
    try:
        read_options(defaults)
        suppressed_tokens(generation)
    except InvalidRequest as error:
        raise StartupError(
            f"generation_config.json or --override-generation-config cannot be used: {error}"
        ) from None
    return defaults


def suppressed_tokens(generation: Mapping[str, Any]) -> list[int]:
    """Raises InvalidRequest."""
    tokens = generation.get("suppress_tokens") or []
    if not isinstance(tokens, list) or len(tokens) > MAX_LISTED_TOKENS or set(map(type, tokens)) - {int}:
        raise InvalidRequest(f"suppress_tokens must list up to {MAX_LISTED_TOKENS} ids.", "suppress_tokens")
    return tokens


def check_combinations(options: Options) -> None:
    """The checks of a call that need no model, and that no field's type can state."""
    if options.max_tokens == 0 and options.prompt_logprobs is None:
        raise InvalidRequest("max_tokens must be at least 1, unless the prompt is scored.", "max_tokens")
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise InvalidRequest("min_tokens is more than max_tokens.", "min_tokens")
    if options.seed is not None and not -(2**63) <= options.seed < 2**64:
        raise InvalidRequest("seed must fit in 64 bits.", "seed")


def for_token_ids(options: Options) -> dict[str, Any]:
    """The keyword arguments that repeat a call from its token ids, whatever the model's defaults are."""
    defaults = msgspec.structs.asdict(Options())
    return {
        name: value
        for name, value in msgspec.structs.asdict(options).items()
        if name in MODEL_DEFAULTS or (name not in _PROMPT_OPTIONS and value != defaults[name])
    }
