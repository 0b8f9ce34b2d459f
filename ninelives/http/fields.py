"""Reads a body's fields by their declared types. /openapi.json is generated from the same declarations."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

import msgspec

from ninelives import InvalidRequest
from ninelives.config.fields import read_field

Json = dict[str, Any]

# Options that every protocol takes under the engine's own names.
SHARED_OPTIONS = (
    "min_tokens", "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words", "ignore_eos", "stop_token_ids",
    "include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens", "priority",
    "cache_salt", "truncate_prompt_tokens", "truncation_side", "structured_outputs", "thinking_token_budget",
    "request_id", "session_id",
)  # fmt: skip
# Fields that would change the answer, and so are refused rather than ignored. Other unknown ones are ignored.
REFUSED_FIELDS = (
    "chat_template", "functions", "suffix", "use_beam_search", "prompt_embeds", "kv_transfer_params", "audio",
    "guided_whitespace_pattern", "logits_processors", "vllm_xargs", "features",
)  # fmt: skip


def doc(text: str, *examples: object) -> msgspec.Meta:
    return msgspec.Meta(description=text, examples=list(examples) or None)


StreamFlag = Annotated[bool, doc("Answer in server-sent events.")]


class Body(msgspec.Struct, kw_only=True):
    """The fields that a protocol reads itself."""

    passed: ClassVar[tuple[str, ...]] = ()  # fields that go to the engine as they are; Options decodes them
    refused: ClassVar[tuple[str, ...]] = REFUSED_FIELDS

    model: Annotated[str, doc("One of the served names.")] = ""

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        refuse(fields, cls.refused)
        values = {}
        for field in _declared(cls):
            if field.name in fields:
                values[field.name] = read_field(field.name, fields[field.name], field.type)
            elif field.required:
                raise InvalidRequest(f"{field.name} is required.", field.name)
        return cls(**values)

    def client_field_names(self) -> dict[str, str]:
        """The field that the client sent, for each option that the engine knows by another name."""
        return {}


def refuse(fields: Mapping[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if fields.get(name):
            raise InvalidRequest(f"{name} is not supported.", name)


def not_text(kind: str, field: str) -> InvalidRequest:
    return InvalidRequest(
        f"{field} holds a part of type {kind!r:.40}, but image, audio, video and file inputs are not "
        "supported; send text.",
        field,
    )


def renamed(error: InvalidRequest, names: Mapping[str, str]) -> InvalidRequest:
    if error.param is None or error.param not in names:
        return error
    own, message = names[error.param], str(error)
    return InvalidRequest(
        message.replace(error.param, own, 1) if error.param in message else f"Invalid {own}: {message}", own
    )


@cache
def _declared(kind: type[Body]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)
