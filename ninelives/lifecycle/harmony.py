"""Finds where a prompt in Harmony ends, and lists the messages that the worker may steer its output into."""

from typing import Literal, NamedTuple

from ninelives.errors import InvalidRequest
from ninelives.lifecycle.prompts import Tokens
from ninelives.messages.grammar import Channels, MessageHeader
from ninelives.parsers.base import ToolCallConfig
from ninelives.parsers.harmony import (
    ANALYSIS,
    CALL,
    END,
    FINAL,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    PREAMBLE,
    RETURN,
    START,
    call_header,
    read_header,
)
from ninelives.text.harmony.splitter import MAX_HEADER_CHARS
from ninelives.text.harmony.template import NO_THINKING
from ninelives.text.tokenizer import Tokenizer


class Position(NamedTuple):
    """Where a prompt ends. One that is not in Harmony ends in the text of an answer."""

    start: Literal["header", "reasoning", "text"]
    header: Tokens = ()  # as much as the prompt has of an unfinished one
    skips_thinking: bool = False  # an empty thinking comes just before that


class Harmony:
    """`ids` are those of the markers, in their order."""

    def __init__(self, tokenizer: Tokenizer, ids: list[int]) -> None:
        self.markers = dict(zip(ids, MARKERS, strict=True))
        self._ids = dict(zip(MARKERS, ids, strict=True))
        self.stops = frozenset({self._ids[CALL], self._ids[RETURN]})
        self._tokenizer = tokenizer
        self._no_thinking = self._encode(NO_THINKING)

    def position_after(self, prompt: Tokens) -> Position:
        if self.markers.get(prompt[-1]) in (END, CALL, RETURN):
            return Position("header")
        if self._ids[START] not in prompt:
            return Position("text")
        start = len(prompt) - 1 - prompt[::-1].index(self._ids[START])
        head = prompt[start : start + MAX_HEADER_CHARS]
        if self._ids[MESSAGE] in head:
            header = read_header(self._tokenizer.decode(head[: head.index(self._ids[MESSAGE])]), ())
            return Position("reasoning" if header.channel == "analysis" else "text")
        if len(head) == MAX_HEADER_CHARS:
            return Position("text")
        return Position(
            "header", head, prompt[max(0, start - len(self._no_thinking)) : start] == self._no_thinking
        )

    def headers(self, tools: ToolCallConfig | None, *, has_grammar: bool) -> tuple[MessageHeader, ...]:
        """Those that the answer may have. The thinking's is the first, and any answer's the last."""
        end, call, stop = self._ids[END], self._ids[CALL], self._ids[RETURN]
        headers = [MessageHeader(self._encode(ANALYSIS), "thinking", end)]
        other = tools.other_content if tools else "format" if has_grammar else "text"
        if tools and other == "text":
            headers.append(MessageHeader(self._encode(PREAMBLE), "preamble", end))
        for name in tools.tools if tools else ():
            tokens = self._encode(call_header(FUNCTIONS + name))
            headers.append(MessageHeader(tokens, "grammar" if has_grammar else "free", call, has_grammar))
        if other == "format":
            headers.append(MessageHeader(self._encode(FINAL), "grammar", stop, is_in_grammar=bool(tools)))
        elif other == "text":
            headers.append(MessageHeader(self._encode(FINAL), "free", stop))
        return tuple(headers)

    def channels(
        self, position: Position, headers: tuple[MessageHeader, ...], budget: int | None
    ) -> Channels:
        """Raises InvalidRequest."""
        has_answer = headers[-1].closer == self._ids[RETURN]
        answer = headers[-1].tokens if has_answer else ()
        begun = {"header": position.header, "reasoning": headers[0].tokens, "text": answer}[position.start]
        if not any(header.tokens[: len(begun)] == begun for header in headers):
            raise InvalidRequest(
                "prompt ends in a header from which the tools, the format or the thinking budget cannot go "
                "on; end it after the assistant's role.",
                "prompt",
            )
        return Channels(
            headers,
            self._ids[END],
            tuple(self.markers),
            begun,
            must_end=position.start == "text" and not has_answer,
            budget=0 if position.skips_thinking else budget,
        )

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))
