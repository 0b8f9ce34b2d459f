"""A grammar as a request gives it. The host checks only its shape and size, and never compiles it."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ninelives.config.fields import read_field
from ninelives.errors import InvalidRequest
from ninelives.parsers.base import ToolCallConfig

MAX_SPEC_CHARS = 1 << 20
KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


class Vocabulary(msgspec.Struct, frozen=True, array_like=True):
    pieces: list[bytes]  # one for each row of the model's head
    specials: list[int]


class StructuredOutputs(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """`structured_outputs`, with exactly one of the kinds."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False


class GrammarSpec(msgspec.Struct, frozen=True):
    format: StructuredOutputs | None
    tool_config: ToolCallConfig | None

    @property
    def has_client_grammar(self) -> bool:
        """Whether the client wrote Lark or GBNF."""
        return self.format is not None and self.format.grammar is not None


def read_structured_outputs(values: Mapping[str, Any]) -> StructuredOutputs | None:
    """Clients send every field that they know, with null or false for those that they do not use."""
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    if not given:
        return None
    read: StructuredOutputs = read_field("structured_outputs", given, StructuredOutputs)
    if len(given.keys() & KINDS) != 1:
        raise InvalidRequest(
            f"structured_outputs needs exactly one of {', '.join(KINDS)}.", "structured_outputs"
        )
    return read


def write_grammar_spec(spec: GrammarSpec) -> str:
    field = "structured_outputs" if spec.format else "tools"
    try:
        text = json.dumps(msgspec.to_builtins(spec), ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field} cannot be written as JSON: {error!s:.200}.", field) from None
    if len(text) > MAX_SPEC_CHARS:
        raise InvalidRequest(f"{field} has {len(text)} characters; the limit is {MAX_SPEC_CHARS}.", field)
    return text


def read_grammar_spec(text: str) -> GrammarSpec:
    return msgspec.json.decode(text, type=GrammarSpec)


def field_of(text: str) -> str:
    """The option that an error about this serialized spec should name."""
    return "tools" if text.startswith('{"format": null') else "structured_outputs"
