"""The way from deltas to a reply made of choices, plain or streamed."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator

import msgspec
from aiohttp import web

from ninelives import Choice, Delta, InvalidRequest, Result, Stream, Usage
from ninelives.http.endpoint import Call
from ninelives.http.fields import Body, Json, StreamFlag
from ninelives.http.replies import DONE, encode, frame, send_events, send_json, send_json_parts

# A plain reply with more of either is made in threads, and sent as it is made.
INLINE_LOGPROBS = 256
INLINE_TOKENS = 1 << 15  # over all choices, each with its prompt
ENTRY_BYTES = 800  # one logprob as JSON, and as the objects that it is encoded from
WRITTEN_TOKEN_BYTES = 64


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StreamedBody(Body, kw_only=True):
    stream: StreamFlag = False
    stream_options: StreamOptions | None = None

    def check_streaming(self, options: Json) -> None:
        if options.get("prompt_logprobs") is not None and self.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed.", "prompt_logprobs")


class ChoicesReply(ABC):
    """A protocol says how to write a choice, and what stands around the choices."""

    def __init__(self, call: Call, body: StreamedBody, stream: Stream) -> None:
        self.call = call
        self.stream = stream
        self._is_streamed = body.stream
        call.keeps_body = getattr(body, "echo", False)
        asked = body.stream_options or StreamOptions()
        self._ends_with_usage = asked.include_usage or call.settings.enable_force_include_usage
        self._has_running_usage = asked.continuous_usage_stats

    @abstractmethod
    def head(self, *, is_chunk: bool) -> Json: ...

    @abstractmethod
    def full_choice(self, choice: Choice) -> Json:
        """A choice of a plain reply."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterator[tuple[Json, Json]]:
        """For each chunk that a delta makes: its choice, and any fields for the chunk itself."""

    def extra_fields(self, result: Result) -> Json:
        return {}

    async def send(self) -> web.StreamResponse:
        request = self.call.request
        if self._is_streamed:
            return await send_events(request, self._chunks())
        result = await self.stream.result()
        if _is_small(result) and not (self.call.keeps_body and self.call.body_bytes > INLINE_TOKENS):
            await self.call.hold(sum(map(_entry_bytes, result.choices)))
            return await send_json(request, b"".join(self._plain_body(result)))
        return await send_json_parts(request, self._plain_body(result), self._part_bytes(result))

    def _part_bytes(self, result: Result) -> int:
        echo_bytes = 3 * self.call.body_bytes if self.call.keeps_body else 0
        return echo_bytes + max(
            _entry_bytes(one) + WRITTEN_TOKEN_BYTES * (len(one.token_ids) + len(one.prompt_token_ids))
            for one in result.choices
        )

    def _usage(self, usage: Usage) -> Json:
        shows_cached = self.call.settings.enable_prompt_tokens_details
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens} if shows_cached else None,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _plain_body(self, result: Result) -> Iterator[bytes]:
        """One JSON object, a choice at a time. Each choice may repeat a long prompt."""
        yield encode(self.head(is_chunk=False)).removesuffix(b"}") + b',"choices":['
        for choice in result.choices:
            yield (b"," if choice.index else b"") + encode(self.full_choice(choice))
        rest = {"usage": self._usage(result.usage), "kv_transfer_params": None} | self.extra_fields(result)
        rest["weight_version"] = result.weight_version
        yield b"]," + encode(rest).removeprefix(b"{")

    async def _chunks(self) -> AsyncGenerator[bytes]:
        head, stream = self.head(is_chunk=True), self.stream
        entries = await self.call.hold(0)
        async for delta in stream:
            head["weight_version"] = delta.weight_version
            if delta.logprobs or delta.prompt_logprobs:
                entries.resize(_entry_bytes(delta))
            for choice, extra in self.chunk_choices(delta):
                chunk = {**head, "choices": [choice], **extra}
                if self._ends_with_usage:
                    chunk["usage"] = self._usage(stream.usage) if self._has_running_usage else None
                yield frame(chunk)
        if self._ends_with_usage:
            yield frame({**head, "choices": [], "usage": self._usage(stream.usage)})
        yield DONE


def _entry_bytes(delta: Delta) -> int:
    kinds = (delta.logprobs, delta.prompt_logprobs)
    return ENTRY_BYTES * sum(len(scores) * (1 + len(scores[0].top)) for scores in kinds if scores)


def _is_small(result: Result) -> bool:
    logprobs = sum(len(choice.logprobs) + len(choice.prompt_logprobs) for choice in result.choices)
    tokens = sum(len(choice.token_ids) + len(choice.prompt_token_ids) for choice in result.choices)
    return logprobs <= INLINE_LOGPROBS and tokens <= INLINE_TOKENS
