"""Reads a body's fields by their declared types. /openapi.json is generated from the same declarations."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

import msgspec

from ninelives import InvalidRequest, Options
from ninelives.config.fields import read_field
from ninelives.http.spelling import refuse_typos

Json = dict[str, Any]

# Options that a protocol lists or translates by itself, or that no protocol's body takes.
_PROTOCOL_OPTIONS = (
    "max_tokens", "n", "stop", "logprobs", "prompt_logprobs", "add_special_tokens", "add_generation_prompt",
    "continue_final_message", "chat_template_kwargs", "documents", "tools", "tool_choice",
    "parallel_tool_calls", "reasoning_effort", "include_reasoning", "parse_reasoning", "trace_headers",
    "data_parallel_rank", "adapter",
)  # fmt: skip
# Every protocol takes all the others under the engine's own names, so a new option needs no line here.
SHARED_OPTIONS = tuple(name for name in Options.__struct_fields__ if name not in _PROTOCOL_OPTIONS)
# Fields that would change the answer, and so are refused rather than ignored.
REFUSED_FIELDS = (
    "chat_template", "functions", "suffix", "use_beam_search", "prompt_embeds", "kv_transfer_params", "audio",
    "guided_whitespace_pattern", "logits_processors", "vllm_xargs", "features", "logprob_token_ids",
    "repetition_detection", "mm_processor_kwargs", "media_io_kwargs",
)  # fmt: skip
ALL_FIELDS = frozenset((*Options.__struct_fields__, *REFUSED_FIELDS))


def doc(text: str, *examples: object) -> msgspec.Meta:
    return msgspec.Meta(description=text, examples=list(examples) or None)


StreamFlag = Annotated[bool, doc("Answer in server-sent events.")]


class Body(msgspec.Struct, kw_only=True):
    """The fields that a protocol reads itself."""

    passed: ClassVar[tuple[str, ...]] = ()  # fields that go to the engine as they are; Options decodes them
    refused: ClassVar[tuple[str, ...]] = REFUSED_FIELDS

    model: Annotated[str, doc("One of the served names, or an adapter's.")] = ""

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        refuse(fields, cls.refused)
        refuse_typos(fields, _known(cls), ALL_FIELDS)
        values = {}
        for field in _declared(cls):
            if field.name in fields:
                values[field.name] = read_field(field.name, fields[field.name], field.type)
                _refuse_inner_typos(fields[field.name], values[field.name])
            elif field.required:
                raise InvalidRequest(f"{field.name} is required.", field.name)
        return cls(**values)

    def image_bytes(self) -> int:
        """The size of the body's images, which are ASCII.

        They are never joined with text, so no wide character widens them.
        """
        return 0

    def client_field_names(self) -> dict[str, str]:
        """The field that the client sent, for each option that the engine knows by another name."""
        return {}


def refuse(fields: Mapping[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if fields.get(name):
            raise InvalidRequest(f"{name} is not supported.", name)


def unsupported_part(kind: str, field: str) -> InvalidRequest:
    return InvalidRequest(
        f"{field} holds a part of type {kind!r:.40}, which is not supported there. A user's turn or a tool's "
        "result may hold text and images.",
        field,
    )


def renamed(error: InvalidRequest, names: Mapping[str, str]) -> InvalidRequest:
    """The same error, naming the field that the client sent in place of the engine's option."""
    if error.param is None or error.param not in names:
        return error
    own, message = names[error.param], str(error)
    return InvalidRequest(
        message.replace(error.param, own, 1) if error.param in message else f"Invalid {own}: {message}", own
    )


def _refuse_inner_typos(given: object, read: object) -> None:
    if isinstance(read, msgspec.Struct) and isinstance(given, dict):
        refuse_typos(given, read.__struct_fields__)
        for name in given.keys() & read.__struct_fields__:
            _refuse_inner_typos(given[name], getattr(read, name))


@cache
def _known(kind: type[Body]) -> frozenset[str]:
    return frozenset((*kind.__struct_fields__, *kind.passed, *kind.refused))


@cache
def _declared(kind: type[Body]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)
