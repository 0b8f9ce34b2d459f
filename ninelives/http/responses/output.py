"""A response as it grows. Its events and its final object come from one state, so they always agree."""

import hashlib
import re
import time
from collections.abc import Callable, Mapping
from typing import Literal

import msgspec

from ninelives import Delta, Usage
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.ids import CallIds
from ninelives.http.logprobs import logprob_entry
from ninelives.http.pieces import Piece, pieces
from ninelives.http.replies import encode, named_frame
from ninelives.http.responses.client_tools import CLIENT_TOOLS
from ninelives.http.responses.tools import CustomInput, Target

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]

# For each type of item: the prefix of its id, the stem of its events, and the field that holds its text.
_FORMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")


def place_of_item(item_id: str) -> tuple[str, int] | None:
    """The response and the index that an item's id holds, so that the store needs no index of items."""
    found = _ITEM_ID.fullmatch(item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else None


def last_event(status: Status, sequence_number: int, response: object) -> bytes:
    name = "incomplete" if status == "cancelled" else status
    return named_frame(f"response.{name}", sequence_number=sequence_number, response=response)


def error_json(error: HttpError) -> Json:
    """A response's `error`.

    Codex needs the code to be a string, and compacts its history on `context_length_exceeded`.
    """
    other = "invalid_prompt" if error.status < 500 else "server_error"
    code = "context_length_exceeded" if error.param == "input_tokens" else other
    return {"code": code, "message": error.message}


class _Item:
    def __init__(self, piece: Piece, target: Target, place: str) -> None:
        self.kind = piece.kind
        self.custom = CustomInput() if piece.kind == "call" and target.type == "custom" else None
        call_type = "custom_tool_call" if self.custom else "function_call"
        self.type = {"reasoning": "reasoning", "text": "message"}.get(piece.kind, call_type)
        prefix, self.stem, self.field = _FORMS[self.type]
        self.id = f"{prefix}_{place}"
        self._call_id = f"call_{hashlib.blake2b(place.encode(), digest_size=12).hexdigest()}"
        # Such an item has its arguments as objects, so nothing of it is sent until they are whole.
        self.is_held = piece.kind == "call" and target.type in CLIENT_TOOLS
        self._client_fields: Json | None = None
        self.target = target
        self.status: Status = "in_progress"
        self.texts: list[str] = []
        self.arguments: list[str] = []  # of a call, as the model wrote them
        self.logprobs: list[msgspec.Raw] = []

    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self.texts)}
        return {
            "type": "output_text",
            "text": "".join(self.texts),
            "annotations": [],
            "logprobs": self.logprobs,
        }

    def release(self) -> bool:
        """Make a held call its tool's own item. With arguments that do not fit, it stays a function's."""
        tool, self.is_held = CLIENT_TOOLS[self.target.type], False
        if fields := tool.item_fields("".join(self.arguments)):
            self.type, self.id = f"{self.target.type}_call", f"{tool.id_prefix}_{self.id.partition('_')[2]}"
            if self.type == "tool_search_call":
                fields["execution"] = "client"
            self._client_fields = fields
        return fields is not None

    def json(self) -> Json:
        head = {"id": self.id, "type": self.type, "status": self.status}
        if self._client_fields:
            return head | {"call_id": self._call_id} | self._client_fields
        if self.kind == "call":
            namespace = {"namespace": self.target.namespace} if self.target.namespace else {}
            call = {"call_id": self._call_id, "name": self.target.name, self.field: "".join(self.texts)}
            return head | call | namespace
        own: Json = {"summary": []} if self.kind == "reasoning" else {"role": "assistant"}
        return head | own | {"content": [self.part()] if self.texts else []}


class Response:
    """Each change gives its events to `emit`, if there is one, as frames."""

    def __init__(
        self, model: str, echoed: Json, targets: Mapping[str, Target], ids: CallIds, tenant: str, id: str = ""
    ) -> None:
        """`id` is that of a stored response which is continued. It is never the client's choice."""
        self.id = id or f"resp_{ids.derive(tenant, 'response', 16)}"
        self.status: Status = "queued"
        self.emit: Callable[[bytes], None] | None = None
        self._head = {"id": self.id, "object": "response", "created_at": ids.created_at, "model": model}
        self._echoed = {name: msgspec.Raw(encode(value)) for name, value in echoed.items()}
        self._targets = targets
        self._ending: Json = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
        self._items: list[_Item] = []
        self._logprobs: list[msgspec.Raw] = []  # of tokens whose text is held back
        self._events = 0

    @property
    def is_over(self) -> bool:
        return self.status not in ("queued", "in_progress")

    @property
    def echoed_bytes(self) -> int:
        return sum(map(len, self._echoed.values()))

    @property
    def size_bytes(self) -> int:
        """About what it takes as JSON, if every character is wide."""
        texts = sum(len(text) for item in self._items for text in item.texts)
        return self.echoed_bytes + 4 * texts + sum(len(one) for item in self._items for one in item.logprobs)

    def output(self) -> list[Json]:
        return [item.json() for item in self._items if not item.is_held]

    def json(self) -> Json:
        return self._head | {"status": self.status, "output": self.output()} | self._ending | self._echoed

    def note_weights(self, weight_version: str) -> None:
        self._head["weight_version"] = weight_version

    def skip_events(self, count: int) -> None:
        """Skip the sequence numbers that another server's heartbeats have taken."""
        self._events += count

    def create(self) -> None:
        self._response_event("response.created")

    def begin(self) -> None:
        self.status = "in_progress"
        self.heartbeat()

    def heartbeat(self) -> None:
        if not self.is_over:
            self._response_event("response.in_progress")

    def feed(self, delta: Delta, usage: Usage, hidden_tokens: int) -> None:
        """`usage` counts this delta too. Its first `hidden_tokens` are no part of the answer."""
        self._logprobs += [msgspec.Raw(encode(logprob_entry(one))) for one in delta.logprobs[hidden_tokens:]]
        for piece in pieces(delta):
            if not self._items or not piece.continues(self._items[-1].kind):
                self._close_item("completed")
                self._open_item(piece)
            item = self._items[-1]
            if piece.kind == "call":
                item.arguments.append(piece.text)
            if not item.is_held:
                self._add(item, item.custom.feed(piece.text) if item.custom else piece.text)
        if delta.finish_reason:
            self._finish(delta.finish_reason == "length", usage)

    def fail(self, error: HttpError) -> None:
        self._abandon("failed", error_json(error))

    def cancel(self) -> None:
        self._abandon("cancelled", None)

    def mark_unstored(self) -> None:
        self._echoed["store"] = msgspec.Raw(b"false")

    def close(self) -> None:
        """Emit the last event, once it is over and is known to be stored or not."""
        if emit := self.emit:
            self.emit = None
            emit(last_event(self.status, self._events, self.json()))

    def _abandon(self, status: Status, error: Json | None) -> None:
        """End the response early.

        An open item gets no `done` event, because a client would then run its call.
        """
        if not self.is_over:
            self.status, self._ending["error"] = status, error
            self._logprobs = []
            for item in self._items[-1:]:
                item.status = "incomplete"

    def _finish(self, is_cut: bool, usage: Usage) -> None:
        if not is_cut and all(item.kind == "reasoning" for item in self._items):
            self._close_item("completed")
            self._open_item(Piece("text", ""))  # an empty answer is still an answer
            self._items[-1].texts.append("")
        self.status = "incomplete" if is_cut else "completed"
        if self._items and self._items[-1].kind == "text":
            self._items[-1].logprobs += self._logprobs
        self._logprobs = []
        self._close_item(self.status)
        self._ending["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self._ending["completed_at"] = None if is_cut else int(time.time())
        self._ending["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _open_item(self, piece: Piece) -> None:
        place = f"{self.id.removeprefix('resp_')}_{len(self._items)}"
        item = _Item(piece, self._targets.get(piece.name) or Target(piece.name), place)
        self._items.append(item)
        if not item.is_held:
            self._output_item_event("added")
        if item.kind != "call":
            self._item_event("response.content_part.added", part=item.part())

    def _add(self, item: _Item, text: str) -> None:
        if not text:
            return
        item.texts.append(text)
        if item.kind == "text":
            item.logprobs += self._logprobs
            self._item_event(f"{item.stem}.delta", delta=text, logprobs=self._logprobs)
            self._logprobs = []
        else:
            self._item_event(f"{item.stem}.delta", delta=text)

    def _close_item(self, status: Status) -> None:
        if not self._items:
            return
        item = self._items[-1]
        if item.is_held:
            self._release(item)
            return
        if item.custom:
            self._add(item, item.custom.finish())
        item.status, item.texts = status, ["".join(item.texts)]
        if item.kind == "call" and not _is_json("".join(item.arguments)):
            item.status = "incomplete"  # it was cut short, and a client must not run it
        item.arguments = []
        if item.custom and item.status == "incomplete":
            return  # unlike cut JSON, its text would pass for a whole command
        own: Json = {"message": {"logprobs": item.logprobs}, "function_call": {"name": item.target.name}}
        self._item_event(f"{item.stem}.done", **{item.field: item.texts[0]}, **own.get(item.type, {}))
        if item.kind != "call":
            self._item_event("response.content_part.done", part=item.part())
        self._output_item_event("done")

    def _release(self, item: _Item) -> None:
        fits = item.release()
        self._output_item_event("added")
        if not fits:
            self._add(item, "".join(item.arguments))
        item.status, item.arguments = "completed" if fits else "incomplete", []
        self._output_item_event("done")

    def _output_item_event(self, stage: str) -> None:
        index = len(self._items) - 1
        self._event(f"response.output_item.{stage}", output_index=index, item=self._items[index].json())

    def _item_event(self, event: str, /, **fields: object) -> None:
        item = self._items[-1]
        content = {} if item.kind == "call" else {"content_index": 0}
        self._event(event, item_id=item.id, output_index=len(self._items) - 1, **content, **fields)

    def _response_event(self, event: str) -> None:
        """An event that carries the whole response."""
        if self.emit:
            self._event(event, response=self.json())

    def _event(self, event: str, /, **fields: object) -> None:
        if self.emit:
            self.emit(named_frame(event, sequence_number=self._events, **fields))
            self._events += 1


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return False
    return True
