"""POST /v1/messages and /v1/messages/count_tokens"""

import json
import secrets
from collections.abc import AsyncGenerator, Iterator

import msgspec
from aiohttp import web

from ninelives import Delta, Stream
from ninelives.http.anthropic.request import CountBody, MessagesBody
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.pieces import Kind, Piece, pieces
from ninelives.http.replies import encode, named_frame, send_events, send_json

SIGNATURE = "unsigned"  # clients need one to send thinking back, and nothing checks it
ERROR_TYPES = {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: HttpError) -> bytes:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return json.dumps({"type": "error", "error": {"type": kind, "message": error.message}}).encode()


@endpoint(MessagesBody, error_body)
async def create(call: Call, body: MessagesBody, passed: Json) -> Answer:
    """Answer a conversation in Anthropic's form."""
    messages, options = body.chat(passed)
    reply = MessageReply(call, await call.enter(call.engine.stream_chat(messages, **options)))
    return reply.send_events if body.stream else reply.send_whole


@endpoint(CountBody, error_body)
async def count_tokens(call: Call, body: CountBody, passed: Json) -> Answer:
    """Count the tokens of a conversation in Anthropic's form."""
    messages, options = body.chat(passed)
    return call.answer({"input_tokens": len(await call.engine.tokenize_chat(messages, **options))})


class MessageReply:
    def __init__(self, call: Call, stream: Stream) -> None:
        self._call = call
        self._stream = stream
        self._is_started = False
        self._kind: Kind | None = None  # of the open block
        self._index = -1

    async def send_whole(self) -> web.StreamResponse:
        blocks: list[list[Piece]] = []
        ending: Json = {}
        async for delta in self._stream:
            for piece in pieces(delta):
                if not blocks or not piece.continues(blocks[-1][0].kind):
                    blocks.append([])
                blocks[-1].append(piece)
            if delta.finish_reason:
                ending = _ending(delta)
        wholes = [own[0]._replace(text="".join(piece.text for piece in own)) for own in blocks]
        if ending["stop_reason"] == "tool_use":
            wholes = list(map(_as_text_if_broken, wholes))
            if all(whole.kind != "call" for whole in wholes):
                ending["stop_reason"] = "end_turn"
        content = list(map(_block, wholes))
        return await send_json(self._call.request, encode(self._message(content) | ending))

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
        """It waits for the first token or ping, since only a running request knows its cached tokens."""
        if self._is_started:
            return b""
        self._is_started = True
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        return named_frame("message_start", message=message)

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for piece in pieces(delta):
            if not piece.continues(self._kind):
                yield from self._close_block()
                self._kind, self._index = piece.kind, self._index + 1
                block = _block(piece._replace(text=""))
                yield named_frame("content_block_start", index=self._index, content_block=block)
            if piece.text:
                yield self._block_delta(*_DELTAS[piece.kind], piece.text)
        if delta.finish_reason:
            yield from self._close_block()
            yield named_frame("message_delta", delta=_ending(delta), usage=self._usage())
            yield named_frame("message_stop")

    def _close_block(self) -> Iterator[bytes]:
        if self._kind == "reasoning":
            yield self._block_delta("signature_delta", "signature", SIGNATURE)
        if self._kind:
            yield named_frame("content_block_stop", index=self._index)

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return named_frame("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self._call.reply_id("msg_", self._stream),
            "type": "message",
            "role": "assistant",
            "model": self._call.model,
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


def _block(piece: Piece) -> Json:
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": piece.text, "signature": SIGNATURE if piece.text else ""}
    if piece.kind == "text":
        return {"type": "text", "text": piece.text}
    return {
        "type": "tool_use",
        "id": f"toolu_{secrets.token_hex(12)}",
        "name": piece.name,
        "input": _arguments(piece) or {},  # none if the call has just begun, or was cut short
    }


def _arguments(call: Piece) -> dict[str, msgspec.Raw] | None:
    try:
        return msgspec.json.decode(call.text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return None


def _as_text_if_broken(whole: Piece) -> Piece:
    """A block cannot hold arguments that are no JSON object, and a client would run the tool without them."""
    if whole.kind == "call" and _arguments(whole) is None:
        return Piece("text", f"{whole.name}({whole.text})")
    return whole


def _ending(delta: Delta) -> Json:
    if isinstance(delta.stop_reason, str) and delta.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(delta.finish_reason or "", "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}
