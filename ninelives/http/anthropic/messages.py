"""POST /v1/messages and /v1/messages/count_tokens"""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web

from ninelives import Delta, Stream
from ninelives.http.anthropic.request import CountBody, MessagesBody
from ninelives.http.anthropic.signatures import PLAIN_SIGNATURE, signature_of
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.pieces import Piece, pieces
from ninelives.http.replies import encode, named_frame, send_events, send_json

_ERROR_TYPES = {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_type(error: HttpError) -> str:
    """Anthropic's name for an error of this status."""
    return _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")


def error_body(error: HttpError) -> bytes:
    fields = {"type": error_type(error), "message": error.message}
    return json.dumps({"type": "error", "error": fields}).encode()


@endpoint(MessagesBody, error_body)
async def create(call: Call, body: MessagesBody, passed: Json) -> Answer:
    """Answer a conversation in Anthropic's form."""
    async with _chat(call, body, passed) as (messages, options):
        stream = await call.enter(call.engine.stream_chat(messages, **options))
    reply = MessageReply(call, stream, hides_thinking=body.hides_thinking)
    return reply.send_events if body.stream else reply.send_whole


@endpoint(CountBody, error_body)
async def count_tokens(call: Call, body: CountBody, passed: Json) -> Answer:
    """Count the tokens of a conversation in Anthropic's form."""
    async with _chat(call, body, passed) as (messages, options):
        return call.answer({"input_tokens": len(await call.engine.tokenize_chat(messages, **options))})


@asynccontextmanager
async def _chat(call: Call, body: CountBody, passed: Json) -> AsyncIterator[tuple[list[Json], Json]]:
    """The engine's messages and options. A signature decodes to a few times its size."""
    with call.account.charge() as charge:
        size_bytes = 4 * (call.body_bytes - call.image_bytes) + call.image_bytes
        yield await call.translate(partial(body.chat, passed), charge, size_bytes)


class MessageReply:
    """Writes a reply.

    A tool call is sent once it has ended, as only then is it known to be one that a client can run.
    """

    def __init__(self, call: Call, stream: Stream, *, hides_thinking: bool) -> None:
        self._call = call
        self._stream = stream
        self._id = call.reply_id("msg_", stream)
        self._hides_thinking = hides_thinking
        self._is_started = bool(call.heartbeats)
        self._first: Piece | None = None  # of the open block
        self._unsent: list[str] = []  # of its text
        self._index = -1
        self._has_calls = False

    async def send_whole(self) -> web.StreamResponse:
        blocks: list[list[Piece]] = []
        async for delta in self._stream:
            for piece in pieces(delta):
                if not blocks or not piece.continues(blocks[-1][0].kind):
                    blocks.append([])
                blocks[-1].append(piece)
        wholes = [own[0]._replace(text="".join(piece.text for piece in own)) for own in blocks]
        is_cut = delta.finish_reason == "length"
        content = [
            self._block(self._checked(whole, is_cut=is_cut and whole is wholes[-1]), index)
            for index, whole in enumerate(wholes)
        ]
        return await send_json(self._call.request, encode(self._message(content) | self._ending(delta)))

    async def send_events(self) -> web.StreamResponse:
        return await send_events(
            self._call.request,
            self._frames(),
            heartbeat=lambda: self._start() + named_frame("ping"),
            failure=lambda error: b"event: error\ndata: " + error_body(error) + b"\n\n",
        )

    async def _frames(self) -> AsyncGenerator[bytes]:
        async for delta in self._stream:
            yield self._start() + b"".join(self._events(delta))

    def _start(self) -> bytes:
        """The event `message_start`, once.

        It waits for the first token or ping, since only a running request knows its cached tokens.
        """
        if self._is_started:
            return b""
        self._is_started = True
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        return named_frame("message_start", message=message)

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for piece in pieces(delta):
            if not piece.continues(self._first.kind if self._first else None):
                yield from self._close_block(is_cut=False)
                self._first, self._index = piece, self._index + 1
                if piece.kind != "call":
                    yield self._block_start(piece)
            if piece.kind == "call" or (piece.kind == "reasoning" and self._hides_thinking):
                self._unsent.append(piece.text)
            else:
                yield self._block_delta(*_DELTAS[piece.kind], piece.text)
        if delta.finish_reason:
            yield from self._close_block(is_cut=delta.finish_reason == "length")
            yield named_frame("message_delta", delta=self._ending(delta), usage=self._usage())
            yield named_frame("message_stop")

    def _close_block(self, *, is_cut: bool) -> Iterator[bytes]:
        if self._first is None:
            return
        unsent, self._unsent = self._first._replace(text="".join(self._unsent)), []
        if unsent.kind == "reasoning":
            yield self._block_delta("signature_delta", "signature", self._signature(unsent.text))
        elif unsent.kind == "call":
            whole = self._checked(unsent, is_cut=is_cut)
            yield self._block_start(whole)
            yield self._block_delta(*_DELTAS[whole.kind], whole.text)
        yield named_frame("content_block_stop", index=self._index)

    def _checked(self, whole: Piece, *, is_cut: bool) -> Piece:
        """A call whose arguments are no JSON object becomes text, or a client would run it without them.

        One that `max_tokens` cut stays a call with no input, as Anthropic's does, and the ending says so.
        """
        if whole.kind != "call":
            return whole
        if _arguments(whole) is None:
            return whole._replace(text="{}") if is_cut else Piece("text", f"{whole.name}({whole.text})")
        self._has_calls = True
        return whole

    def _block(self, piece: Piece, index: int) -> Json:
        if piece.kind == "reasoning":
            shown = "" if self._hides_thinking else piece.text
            signature = self._signature(piece.text) if piece.text else ""
            return {"type": "thinking", "thinking": shown, "signature": signature}
        if piece.kind == "text":
            return {"type": "text", "text": piece.text}
        call_id = "toolu_" + self._call.derive_id(f"block {index}")
        return {"type": "tool_use", "id": call_id, "name": piece.name, "input": _arguments(piece) or {}}

    def _signature(self, reasoning: str) -> str:
        return signature_of(reasoning) if self._hides_thinking else PLAIN_SIGNATURE

    def _ending(self, delta: Delta) -> Json:
        if isinstance(delta.stop_reason, str) and delta.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
        reasons = {"length": "max_tokens", "tool_calls": "tool_use" if self._has_calls else "end_turn"}
        return {"stop_reason": reasons.get(delta.finish_reason or "", "end_turn"), "stop_sequence": None}

    def _block_start(self, piece: Piece) -> bytes:
        block = self._block(piece._replace(text=""), self._index)
        return named_frame("content_block_start", index=self._index, content_block=block)

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return named_frame("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._call.model,
            "weight_version": self._stream.weight_version,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self._stream.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _arguments(call: Piece) -> dict[str, msgspec.Raw] | None:
    try:
        return msgspec.json.decode(call.text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return None
