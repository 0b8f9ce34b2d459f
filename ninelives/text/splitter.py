"""Splits an output into reasoning, text and tool calls."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ninelives.messages.grammar import Thinking
from ninelives.parsers.base import ToolCall, ToolCallConfig
from ninelives.parsers.registry import tool_parser_class
from ninelives.text.thinking import Part, Thought


class SplitterConfig(NamedTuple):
    """What an output may hold beside text."""

    thinking: Thinking | None  # None if the output starts after the thinking; `is_open` if it starts inside
    shows_reasoning: bool
    tool_config: ToolCallConfig | None
    size_chars: int  # of the tools


class SplitOutput(msgspec.Struct, gc=False):
    reasoning: str
    text: str
    calls: Sequence[ToolCall]


class Splitter:
    """Tokens decide what is thinking. But stop strings hold text back, so a token's text may come later."""

    def __init__(self, config: SplitterConfig) -> None:
        self.reasoning_tokens = 0  # they are the output's first
        self._thought = Thought(config.thinking) if config.thinking else None
        self._shows_reasoning = config.shows_reasoning
        tools = config.tool_config
        self._parser = tool_parser_class(tools.parser)(tools) if tools else None
        # What each token before the answer was, and how many of its characters have yet to be released.
        self._awaited: deque[tuple[Part, int]] = deque()

    @property
    def is_done(self) -> bool:
        """The one call that was allowed has been made."""
        return self._parser is not None and self._parser.is_done

    @property
    def has_calls(self) -> bool:
        return self._parser is not None and self._parser.count > 0

    @property
    def trailing_text(self) -> str:
        """The text between and after the calls, which `split` never gives."""
        return self._parser.trailing_text if self._parser else ""

    def expect(self, token: int, text: str) -> None:
        """Note a new token, and the text that it adds."""
        if self._thought is None:
            return
        was_thinking = self._thought.phase == "thinking"
        if (part := self._thought.take(token)) != "answer":
            self.reasoning_tokens += 1
            self._awaited.append((part, len(text)))
        elif was_thinking and self._parser:
            # A call's opener ends the thinking, and a broken character before it is no part of the answer.
            self._awaited.append(("markup", max(text.find(self._parser.opener), 0)))

    def split(self, text: str, *, is_last: bool, is_whole: bool) -> SplitOutput:
        """Take the text that has been released."""
        reasoning = ""
        while self._awaited and text:
            part, length = self._awaited.popleft()
            if length > len(text):
                self._awaited.appendleft((part, length - len(text)))
            if part == "reasoning" and self._shows_reasoning:
                reasoning += text[:length]
            text = text[length:]
        if self._parser is None:
            return SplitOutput(reasoning, text, ())
        answer = self._parser.finish(text, is_whole=is_whole) if is_last else self._parser.push(text)
        return SplitOutput(reasoning, *answer)
