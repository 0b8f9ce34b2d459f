"""What chat and completions share: the common fields, and the way from deltas to a reply."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack
from typing import Any, ClassVar

import anyio.to_thread
import msgspec
from aiohttp import web

from ninelives import Choice, Delta, Engine, InvalidRequest, Logprob, Result, Stream, Usage
from ninelives.config.fields import Natural, read_field
from ninelives.http.body import json_body
from ninelives.http.errors import HttpError
from ninelives.http.replies import encode, send_events, send_json
from ninelives.http.service import SERVICE

Json = dict[str, Any]

# Fields that mean to the engine just what they mean here. The engine validates them.
ENGINE_FIELDS = (
    "max_tokens", "min_tokens", "n", "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "ignore_eos", "stop",
    "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "prompt_logprobs", "priority",
    "cache_salt", "add_special_tokens",
)  # fmt: skip
# Fields that would change the answer, and so are refused rather than ignored. Other unknown ones are ignored.
REFUSED_FIELDS = (
    "tools", "functions", "documents", "chat_template", "thinking_token_budget", "suffix", "bad_words",
    "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "truncate_prompt_tokens", "use_beam_search", "prompt_embeds", "kv_transfer_params", "audio",
)  # fmt: skip
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
INLINE_LOGPROBS = 256  # a plain reply with more is built in a thread


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Call(ABC):
    """One HTTP request. A protocol says how to open its stream and how to write a choice."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, engine: Engine, *, cached_tokens_shown: bool) -> None:
        self.body = body
        self.engine = engine
        self._cached_tokens_shown = cached_tokens_shown
        self._refuse_unsupported()
        self.options = {name: body[name] for name in ENGINE_FIELDS if name in body}
        self.is_streamed: bool = self.field("stream", bool, False)
        self.echo: bool = self.field("echo", bool, False)
        self.shows_token_ids: bool = self.field("return_token_ids", bool, False)
        self._spells_ids: bool = self.field("return_tokens_as_token_ids", bool, False)
        self._stream_options: StreamOptions = self.field("stream_options", StreamOptions, StreamOptions())
        self.prompt_logprobs: int | None = self.field("prompt_logprobs", Natural, None)
        if "stream_options" in body and not self.is_streamed:
            raise InvalidRequest("stream_options needs stream to be true.", "stream_options")
        if self.prompt_logprobs is not None and self.is_streamed:
            raise InvalidRequest("prompt_logprobs cannot be streamed.", "prompt_logprobs")

    @classmethod
    async def handle(cls, request: web.Request) -> web.StreamResponse:
        service = request.app[SERVICE]
        with service.call() as engine:
            shown = service.settings.enable_prompt_tokens_details
            async with AsyncExitStack() as held:
                async with json_body(request) as body:
                    call = cls(body, engine, cached_tokens_shown=shown)
                    try:
                        stream = await held.enter_async_context(call.open())
                    except InvalidRequest as error:
                        raise call.in_own_terms(error) from None
                    if call.echo:
                        call.keep_echo()
                if call.is_streamed:
                    return await send_events(request, call._chunks(stream))
                result = await stream.result()
            head = call._head(stream, call.reply_object)
            if sum(len(c.logprobs) + len(c.prompt_logprobs) for c in result.choices) <= INLINE_LOGPROBS:
                return await send_json(request, call._reply(head, result))
            return await send_json(request, await anyio.to_thread.run_sync(call._reply, head, result))

    @abstractmethod
    def open(self) -> Stream: ...

    @abstractmethod
    def keep_echo(self) -> None:
        """Take what the reply repeats from the body, which is valid by now and about to be dropped."""

    @abstractmethod
    def whole(self, choice: Choice) -> Json:
        """A choice of a plain reply."""

    @abstractmethod
    def parts(self, delta: Delta, stream: Stream) -> Iterator[tuple[Json, Json]]:
        """For each chunk that a delta makes: its choice, and any fields for the chunk itself."""

    def beside_choices(self, result: Result) -> Json:
        return {}

    def in_own_terms(self, error: InvalidRequest) -> InvalidRequest:
        """Name the field that the client sent, where the engine knows it by another name."""
        return error

    def field(self, name: str, kind: Any, default: object) -> Any:
        return read_field(name, self.body[name], kind) if name in self.body else default

    def spell(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._spells_ids else logprob.text

    def ending(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.shows_token_ids else None,
        }

    def scored_prompt(self, choice: Choice) -> list[Json | None] | None:
        """vLLM's `prompt_logprobs`: by token id, for every position but the first."""
        if self.prompt_logprobs is None:
            return None
        return [None] + [
            {
                str(one.token_id): {"logprob": value_of(one), "rank": one.rank, "decoded_token": one.text}
                for one in (*entry.top[: self.prompt_logprobs], entry)
            }
            for entry in choice.prompt_logprobs
        ]

    def _refuse_unsupported(self) -> None:
        name = self.field("model", str, "")
        if name and name not in self.engine.served_model_names:
            raise HttpError(404, "NotFoundError", f"The model `{name:.200}` does not exist.", "model")
        asked = [field for field in REFUSED_FIELDS if self.body.get(field)]
        if self.body.get("response_format", {"type": "text"}) != {"type": "text"}:
            asked.append("response_format")
        if self.body.get("tool_choice", "none") not in ("none", "auto"):
            asked.append("tool_choice")
        if self.body.get("best_of", 1) not in (1, self.body.get("n")):
            asked.append("best_of")
        if asked:
            raise InvalidRequest(f"{asked[0]} is not supported.", asked[0])

    def _head(self, stream: Stream, kind: str) -> Json:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}-{stream.request_ids[0]}"
        return {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": self.engine.served_model_names[0],
        }

    def _usage(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens}
            if self._cached_tokens_shown
            else None,
        }

    def _reply(self, head: Json, result: Result) -> bytes:
        choices = [msgspec.Raw(encode(self.whole(choice))) for choice in result.choices]
        rest = {"choices": choices, "usage": self._usage(result.usage), "kv_transfer_params": None}
        return encode(head | rest | self.beside_choices(result))

    async def _chunks(self, stream: Stream) -> AsyncGenerator[Json]:
        head, options = self._head(stream, self.chunk_object), self._stream_options
        async for delta in stream:
            for choice, extra in self.parts(delta, stream):
                chunk = {**head, "choices": [choice], **extra}
                if options.include_usage:
                    chunk["usage"] = self._usage(stream.usage) if options.continuous_usage_stats else None
                yield chunk
        if options.include_usage:
            yield {**head, "choices": [], "usage": self._usage(stream.usage)}


def value_of(logprob: Logprob) -> float:
    return max(logprob.logprob, LOWEST_LOGPROB)
