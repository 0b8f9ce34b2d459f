"""Splits an output into reasoning, text and tool calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ninelives.messages.grammar import Thinking
from ninelives.parsers.base import ToolCall, ToolCallConfig, ToolParser, merge_call_deltas
from ninelives.parsers.markdown import CodeTracker
from ninelives.parsers.registry import tool_parser_class
from ninelives.text.thinking import ThinkingTracker


class SplitterConfig(NamedTuple):
    """What an output may hold beside text."""

    thinking: Thinking | None  # None if the output starts after the thinking; `is_open` if it starts inside
    shows_reasoning: bool
    tool_config: ToolCallConfig | None
    size_chars: int  # of the tools
    thinking_markers: tuple[int, int] | None = None  # the opener and closer, unless a grammar may ask for one
    prefill: str = ""  # the start of the answer, if the prompt has it


class SplitOutput(msgspec.Struct, gc=False):
    reasoning: str
    text: str
    calls: Sequence[ToolCall]


class TokenCounts(NamedTuple):
    """Of the tokens of one delta."""

    reasoning: int
    hidden: int  # its first, which add nothing to the text or the calls


class Splitter:
    """Tokens decide what is thinking. For each, call `expect`, apply the stop strings, and call `split`.

    A model may call a tool before it closes its thinking, so the thinking has a tool parser of its own.
    Its calls wait for the end of the thinking, since reasoning never comes after a call.
    """

    def __init__(self, config: SplitterConfig) -> None:
        self._reasoning_tokens = 0  # they are the output's first
        self.has_calls = False
        self.is_done = False  # the one call that was allowed has been made
        self._thought = ThinkingTracker(config.thinking) if config.thinking else None
        self._closer = config.thinking and config.thinking.closer
        self._shows_reasoning = config.shows_reasoning
        self._part: Literal["reasoning", "markup", "answer"] = "answer"  # of the latest token
        self._is_closed = False  # by the closer
        self._is_in_gap = False  # among the line breaks that follow the closer
        self._parser: ToolParser | None = None
        self._thinking_parser: ToolParser | None = None
        if tools := config.tool_config:
            parser_class = tool_parser_class(tools.parser)
            self._parser = parser_class(tools, prefill=config.prefill)
            if config.thinking and parser_class.opener:
                self._thinking_parser = parser_class(replace(tools, other_content="text"), is_thinking=True)
        self._early_calls: list[ToolCall] = []  # from the thinking
        self._late_calls: list[ToolCall] = []  # these two are of the answer, if there are early calls
        self._late_texts: list[str] = []
        self._markers = config.thinking_markers
        self._code = CodeTracker()  # of the answer
        self._code.push(config.prefill if self._markers else "")
        self._has_opener = False  # the answer has one that no closer has matched
        self._label = config.thinking.label.decode() if config.thinking else ""
        self._stray_label = ""  # what is left of it, after an opener in the answer

    @property
    def trailing_text(self) -> str:
        """The text between and after the calls, which `split` never gives."""
        if self._thinking_parser and self._early_calls:  # the answer ended with its thinking unclosed
            return self._thinking_parser.trailing_text
        text = self._parser.trailing_text if self._parser else ""
        return ("".join(self._late_texts) + text).strip() if self._early_calls else text

    def delta_end(self, start: int, end: int) -> int:
        """Where a delta that has these tokens must end, to keep reasoning, text and calls in order."""
        return end

    def counts(self, start: int, end: int) -> TokenCounts:
        thought = max(0, min(end, self._reasoning_tokens) - start)
        return TokenCounts(thought, thought)

    def expect(self, token: int, piece: bytes, text: str, *, is_last: bool) -> tuple[str, str]:
        """Note a new token. Of the text that it adds, return what is safe from stop strings, and the rest."""
        if (thought := self._thought) is None:
            return "", self._without_stray_markup(token, text)
        was_thinking = thought.phase == "thinking"
        is_in_call = self._thinking_parser is not None and self._thinking_parser.is_in_call
        self._part = thought.take(token, piece)
        self._reasoning_tokens += self._part != "answer"
        if thought.is_unclosed and not self._is_closed:
            self._is_closed = self._is_in_gap = token == self._closer and not is_in_call
            self._part = "markup" if self._is_closed else "reasoning"
        elif was_thinking and thought.phase == "over":
            self._is_closed = self._is_in_gap = True
        if self._part == "markup":
            return "", ""
        if self._part == "reasoning":
            return ("", text) if is_in_call else (text, "")
        text = self._without_stray_markup(token, text)
        rest = text.lstrip("\n") if self._is_in_gap else text
        self._is_in_gap &= not rest
        return text[: len(text) - len(rest)], rest

    @property
    def is_stoppable(self) -> bool:
        """Whether text that the stop strings hold back may still become one."""
        parser = self._thinking_parser
        return self._part == "answer" or (self._part == "reasoning" and bool(parser and parser.is_in_call))

    def split(self, text: str, *, is_last: bool, is_whole: bool) -> SplitOutput:
        """Take the text that has been released."""
        reasoning = ""
        calls: list[ToolCall] = []
        if self._part != "answer":
            reasoning, calls = self._split_thinking(text, is_last=is_last, is_whole=is_whole)
            text = ""
        if self._parser and (self._part == "answer" or is_last):
            text, later = self._parser.finish(text, is_whole=is_whole) if is_last else self._parser.push(text)
            if self._early_calls:
                self._late_texts.append(text)
                self._late_calls += later
                text, later = "", self._new_calls() if is_last or self._parser.is_done else []
            calls += later
            self.is_done |= self._parser.is_done
        self.has_calls |= bool(calls)
        return SplitOutput(reasoning if self._shows_reasoning else "", text, calls or ())

    def _without_stray_markup(self, token: int, text: str) -> str:
        """A model may close its thinking again, as it often does after a budget has forced the closer.

        If it opens another, whose markers are skipped as special, the label goes with them.
        """
        if self._markers is None or (self._parser and self._parser.is_in_markup):
            return text
        opener, closer = self._markers
        label, self._stray_label = self._stray_label, self._label if token == opener and not text else ""
        if text and label.startswith(text):
            self._stray_label = label[len(text) :]
            return ""
        if token == closer and not self._has_opener and self._code.is_at_bare_line_start:
            return ""
        self._has_opener = token == opener or (self._has_opener and token != closer)
        self._code.push(text)
        return text

    def _split_thinking(self, text: str, *, is_last: bool, is_whole: bool) -> tuple[str, list[ToolCall]]:
        parser = self._thinking_parser
        if parser is None or self._thought is None:
            return text, []
        if parser.config.is_enforced and not self._thought.is_unclosed:
            return text, []  # no grammar has held it, so it is no call
        if self._is_closed or (is_last and not is_whole):
            reasoning, calls = parser.finish(text, is_whole=False)
            reasoning += parser.trailing_text
            self._thinking_parser = None
        else:
            reasoning, calls = parser.finish(text, is_whole=True) if is_last else parser.push(text)
        self._early_calls += calls
        self.is_done = parser is self._thinking_parser and parser.is_done
        is_over = self._is_closed or is_last or parser.is_done
        return reasoning, merge_call_deltas(self._early_calls) if is_over else []

    def _new_calls(self) -> list[ToolCall]:
        """The answer's calls, less those that the thinking has made already, which must not run twice."""
        early = merge_call_deltas(self._early_calls)
        made = {(call.name, call.arguments) for call in early}
        new = [
            call for call in merge_call_deltas(self._late_calls) if (call.name, call.arguments) not in made
        ]
        return [replace(call, index=index) for index, call in enumerate(new, len(early))]
