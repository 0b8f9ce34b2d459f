"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec

from ninelives import Choice, Delta, InvalidRequest, Result, Stream, ToolCall
from ninelives.config.fields import Natural
from ninelives.http.chat_format import tool_call
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.fields import Json, doc
from ninelives.http.logprobs import logprob_entry, prompt_logprob_entries
from ninelives.http.openai.common import OpenAIBody, OpenAIReply

TEMPLATE_OPTIONS = (
    "add_generation_prompt", "continue_final_message", "chat_template_kwargs", "documents", "tools",
    "tool_choice", "reasoning_effort",
)  # fmt: skip

# A template may read any key of a message, so each goes to the engine whole, and the engine checks it.
_MESSAGE = {
    "required": ["role"],
    "properties": {"role": {"type": "string"}, "content": {"type": ["string", "array", "null"]}},
}
Messages = Annotated[
    list[Annotated[Json, msgspec.Meta(extra_json_schema=_MESSAGE)]],
    msgspec.Meta(min_length=1),
    doc(
        "Each has a `role` and a `content` of text or of parts: `text`, `image_url` and `video_url`. An "
        "assistant's may have `reasoning` and `tool_calls`, and a tool's has a `tool_call_id`.",
        [{"role": "user", "content": "Hello"}],
    ),
]


class ChatBody(OpenAIBody, kw_only=True):
    passed: ClassVar = (*OpenAIBody.passed, *TEMPLATE_OPTIONS, "parallel_tool_calls", "include_reasoning")

    messages: Messages
    max_completion_tokens: Annotated[Natural | None, doc("Takes the place of `max_tokens`.")] = None
    logprobs: bool = False
    top_logprobs: Natural = 0

    def options(self, passed: Json) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = super().options(passed) | {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options

    def client_field_names(self) -> dict[str, str]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return super().client_field_names() | {"logprobs": "top_logprobs"} | limit

    def prefill_text(self) -> str:
        """The text of a final assistant message. The engine has checked its form by now."""
        last = self.messages[-1]
        content = last.get("content") if last["role"] == "assistant" else None
        parts = content if isinstance(content, list) else [content or ""]
        return "\n".join(
            part if isinstance(part, str) else part["refusal" if part["type"] == "refusal" else "text"]
            for part in parts
            if isinstance(part, str) or not part["type"].startswith(("thinking", "reasoning", "redacted"))
        )


@endpoint(ChatBody)
async def chat(call: Call, body: ChatBody, passed: Json) -> Answer:
    """Answer a conversation."""
    stream = await call.enter(call.engine.stream_chat(body.messages, **body.options(passed)))
    choice = passed.get("tool_choice")
    is_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
    return ChatReply(call, body, stream, has_named_tool=is_named).send


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: Call, body: ChatBody, stream: Stream, *, has_named_tool: bool) -> None:
        super().__init__(call, body, stream)
        names = call.settings.reasoning_fields
        self._reasoning_fields = ("reasoning", "reasoning_content") if names == "both" else (names,)
        self._echoed = body.prefill_text() if body.echo else ""
        self._has_logprobs = body.logprobs
        self._has_named_tool = has_named_tool
        self._begun: set[int] = set()

    def full_choice(self, choice: Choice) -> Json:
        text = self._echoed + choice.text
        message: Json = {
            "role": "assistant",
            "content": (text or None) if choice.tool_calls else text,
            "refusal": None,
            "tool_calls": [self._first_piece(choice, call) for call in choice.tool_calls],
            **dict.fromkeys(self._reasoning_fields, choice.reasoning or None),
        }
        return self.common_fields(choice) | {"message": message}

    def extra_fields(self, result: Result) -> Json:
        return {
            "prompt_logprobs": prompt_logprob_entries(result, self.prompt_logprobs),
            "prompt_token_ids": result.prompt_token_ids if self.shows_token_ids else None,
        }

    def chunk_choices(self, delta: Delta) -> Iterator[tuple[Json, Json]]:
        bare = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if delta.index not in self._begun:
            # The role waits for the first token, because benchmarks time the first chunk.
            shows_prompt = self.shows_token_ids and not self._begun
            self._begun.add(delta.index)
            role = {"role": "assistant", "content": self._echoed}
            extra = {"prompt_token_ids": self.stream.prompt_token_ids[0]} if shows_prompt else {}
            yield bare | {"delta": role}, extra
        changes = self._changes(delta)
        if changes or delta.finish_reason or delta.logprobs or self.shows_token_ids:
            *earlier, last = changes or [{"content": ""}]
            for change in earlier:
                yield bare | {"delta": change}, {}
            yield self.common_fields(delta) | {"delta": last}, {}

    def common_fields(self, delta: Delta) -> Json:
        fields = super().common_fields(delta)
        if self._has_named_tool and delta.finish_reason == "tool_calls":
            fields["finish_reason"] = "stop"
        fields["logprobs"] = None
        if self._has_logprobs:
            fields["logprobs"] = {
                "content": [logprob_entry(one, self.tokens_as_ids) for one in delta.logprobs]
            }
        return fields

    def _changes(self, delta: Delta) -> list[Json]:
        """A chunk holds one kind of output, since some clients read only the first kind that they find."""
        changes: list[Json] = []
        if delta.reasoning:
            changes.append(dict.fromkeys(self._reasoning_fields, delta.reasoning))
        if delta.text:
            changes.append({"content": delta.text})
        for call in delta.tool_calls:
            more = {"function": {"arguments": call.arguments}}
            piece = self._first_piece(delta, call) if call.name else more
            changes.append({"tool_calls": [{"index": call.index, **piece}]})
        return changes

    def _first_piece(self, delta: Delta, call: ToolCall) -> Json:
        own = self.call.derive_id(f"tool call {delta.index} {call.index}")
        return tool_call(f"chatcmpl-tool-{own}", call.name, call.arguments)
