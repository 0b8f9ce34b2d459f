"""What chat and completions share: their common fields, and the head of their replies."""

from typing import Annotated, ClassVar, Literal

import msgspec

from ninelives import Delta, InvalidRequest, Stream
from ninelives.config.fields import Natural
from ninelives.http.chat_format import add_format, json_format
from ninelives.http.endpoint import Call
from ninelives.http.fields import SHARED_OPTIONS, Json, doc
from ninelives.http.openai.choices import ChoicesReply, StreamedBody

# The fields that came before `structured_outputs`, and the key that each stands for.
GUIDED_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    # A structural tag has these two, or the third.
    structures: list[Json] | None = None
    triggers: list[str] | None = None
    format: Json | None = None

    def structured_outputs(self) -> Json:
        if self.type == "structural_tag":
            return {"structural_tag": msgspec.to_builtins(self)}
        return json_format(
            self.type, self.json_schema.schema if self.json_schema else None, "response_format"
        )


class OpenAIBody(StreamedBody, kw_only=True):
    passed: ClassVar[tuple[str, ...]] = (*SHARED_OPTIONS, "max_tokens", "n", "stop", "add_special_tokens")

    echo: Annotated[bool, doc("Put the prompt first, or in a chat a final assistant message.")] = False
    prompt_logprobs: Annotated[Natural | None, doc("Score the prompt, with this many alternatives.")] = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: Annotated[bool, doc("Write tokens in logprobs as `token_id:N`.")] = False
    best_of: Annotated[int, doc("1, or the same as `n`.")] = 1
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structural_tag: Json | str | None = None

    def options(self, passed: Json) -> Json:
        options = passed | {"prompt_logprobs": self.prompt_logprobs}
        self.check_streaming(options)
        if self.best_of not in (1, options.get("n")):
            raise InvalidRequest("best_of is not supported; leave it out, or make it equal to n.", "best_of")
        for field, asked in self._formats().items():
            add_format(options, asked, field)
        return options

    def client_field_names(self) -> dict[str, str]:
        asked = [field for field in GUIDED_FIELDS if getattr(self, field) is not None]
        if self.response_format and self.response_format.type != "text":
            asked.append("response_format")
        return {"structured_outputs": asked[0]} if asked else {}

    def _formats(self) -> dict[str, Json]:
        """The `structured_outputs` that each field given stands for."""
        given = {field: getattr(self, field) for field in GUIDED_FIELDS}
        formats = {
            field: {GUIDED_FIELDS[field]: value} for field, value in given.items() if value is not None
        }
        if self.response_format:
            formats["response_format"] = self.response_format.structured_outputs()
        return formats


class OpenAIReply(ChoicesReply):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, body: OpenAIBody, stream: Stream) -> None:
        super().__init__(call, body, stream)
        self.id = call.reply_id(self.id_prefix, stream)
        self.shows_token_ids = body.return_token_ids
        self.tokens_as_ids = body.return_tokens_as_token_ids
        self.prompt_logprobs = body.prompt_logprobs
        self._created = call.ids.created_at

    def head(self, *, is_chunk: bool) -> Json:
        kind = self.chunk_object if is_chunk else self.reply_object
        return {"id": self.id, "object": kind, "created": self._created, "model": self.call.model}

    def common_fields(self, delta: Delta) -> Json:
        """The fields that a choice has in both protocols, plain or streamed."""
        return {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.shows_token_ids else None,
        }
