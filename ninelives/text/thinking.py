"""Follows a model in and out of its thinking. The host and the worker share it, and so they agree."""

from collections.abc import Sequence
from copy import copy
from typing import Literal, Self

from ninelives.messages.grammar import Channels, Thinking
from ninelives.parsers.markdown import CodeTracker
from ninelives.text.steering import Steering

Part = Literal["reasoning", "markup", "answer"]

# The arguments of a call end in one of these. After anything else, its closer is quoted in a value.
_ARGUMENT_ENDS = (b"}", b"]", b">", b"\n")


class ThinkingTracker:
    """Tracks whether an output is in its thinking. A shallow copy is independent."""

    __slots__ = (
        "_code",
        "_has_label",
        "_has_quoted_opener",
        "_may_end_call",
        "_open_calls",
        "_pending_gap",
        "_pending_markup",
        "_thinking",
        "_used_tokens",
        "is_unclosed",
        "phase",
    )

    begun: Sequence[int] = ()  # the prompt's tokens that the grammar must take first
    excluded: Sequence[int] = ()  # tokens that may not come next
    may_stop_freely = False  # the output may end though the grammar is not satisfied

    def __init__(self, thinking: Thinking) -> None:
        self.phase: Literal["undecided", "thinking", "over"] = "thinking" if thinking.is_open else "undecided"
        self.is_unclosed = False  # a call's opener has ended the thinking, and the closer may yet come
        self._thinking = thinking
        self._code = CodeTracker()
        self._has_label = False  # the model wrote it, and may think again if it wrote no more
        self._has_quoted_opener = False  # in the code that is open, whose next closer is then quoted too
        self._used_tokens = 0
        self._open_calls: int | None = None  # a number from the first call in the thinking until the closer
        self._may_end_call = False
        self._pending_gap: tuple[int, ...] = ()
        self._pending_markup = b"" if thinking.is_open else thinking.lead  # or what is left of the label

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        for name in self.__slots__:
            setattr(other, name, getattr(self, name))
        other._code = copy(self._code)
        return other

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        budget = self._thinking.budget
        is_thinking = self.phase == "thinking" or self._open_calls == 0
        if is_thinking and budget is not None and self._used_tokens >= budget:
            return None if self._pending_markup else self._thinking.closer
        return self._pending_gap[0] if self._pending_gap else None

    @property
    def choices(self) -> Sequence[int]:
        """The only tokens that may come next, or none if the choice is open."""
        return () if (forced := self.forced) is None else (forced,)

    @property
    def is_free(self) -> bool:
        """Whether the grammar does not hold the next token."""
        return self.phase == "thinking"

    @property
    def exits(self) -> Sequence[int]:
        """Tokens that may come next, whatever the grammar says."""
        if self.phase == "over":
            return ()
        return (self._thinking.closer if self.phase == "thinking" else self._thinking.opener,)

    def for_grammar(self, token: int, piece: bytes) -> Sequence[int]:
        """Take a token, and return those that the grammar must now take."""
        return (token,) if self.take(token, piece) == "answer" else ()

    def take(self, token: int, piece: bytes = b"") -> Part:
        """Take a token, and return which part of the output it is.

        Its bytes tell whether a later marker is only quoted.
        """
        thinking = self._thinking
        if self._pending_gap[:1] == (token,):
            self._pending_gap = self._pending_gap[1:]
            return "markup"
        self._pending_gap = ()
        pending, self._pending_markup = self._pending_markup, b""
        if piece and pending.startswith(piece):
            self._pending_markup = pending[len(piece) :]
            self._has_label = self.phase == "thinking"
            return "markup"
        if self.phase == "undecided" and token == thinking.opener:
            self.phase, self._pending_markup = "thinking", thinking.label
            return "markup"
        if self.phase != "thinking":
            self.phase = "over"
            self._count_after_call(token, piece)
            return "answer"
        code = self._code
        if token in (thinking.call, thinking.opener, thinking.closer):
            code.end_run()
        if token == thinking.call and code.is_at_bare_line_start:
            self.phase, self.is_unclosed, self._open_calls = "over", True, 1
            return "answer"
        is_in_code = code.is_in_span or code.is_in_block
        is_quoted = code.is_at_span_start or (is_in_code and self._has_quoted_opener)
        if token == thinking.closer and (token == self.forced or not is_quoted):
            may_reopen = self._has_label and not self._used_tokens and token != self.forced
            self.phase, self._pending_gap = "undecided" if may_reopen else "over", thinking.gap
            return "markup"
        self._used_tokens += 1
        if token == thinking.opener and not is_in_code:
            self._pending_markup = thinking.label if self._used_tokens == 1 else b""
            return "markup"
        if token in (thinking.opener, thinking.closer) or not is_in_code:
            self._has_quoted_opener = token == thinking.opener
        code.push(piece.decode("latin-1"))
        return "reasoning"

    def _count_after_call(self, token: int, piece: bytes) -> None:
        """The model may think on after a call. That counts against the budget, which never cuts a call."""
        if self._open_calls is None:
            return
        if token == self._thinking.closer:
            self._open_calls = None
        elif token == self._thinking.call:
            self._open_calls += 1
        elif token == self._thinking.call_end and self._open_calls:
            self._open_calls -= self._may_end_call
        elif not self._open_calls:
            self._used_tokens += 1
        self._may_end_call = piece.endswith(_ARGUMENT_ENDS)


def follow(thinking: Thinking | None, channels: Channels | None) -> ThinkingTracker | Steering | None:
    """What tells a grammar's part of an output from the rest."""
    return Steering(channels) if channels else ThinkingTracker(thinking) if thinking else None
