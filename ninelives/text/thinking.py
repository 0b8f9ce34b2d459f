"""Follows a model in and out of its thinking. The host and the worker share it, and so they agree."""

from typing import Literal

from ninelives.messages.grammar import Thinking

Part = Literal["reasoning", "markup", "answer"]


class Thought:
    """Tracks whether an output is in its thinking. A shallow copy is independent."""

    __slots__ = ("_pending_gap", "_thinking", "_used_tokens", "phase")

    def __init__(self, thinking: Thinking) -> None:
        self.phase: Literal["undecided", "thinking", "over"] = "thinking" if thinking.is_open else "undecided"
        self._thinking = thinking
        self._used_tokens = 0
        self._pending_gap: tuple[int, ...] = ()

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        budget = self._thinking.budget
        if self.phase == "thinking" and budget is not None and self._used_tokens >= budget:
            return self._thinking.closer
        return self._pending_gap[0] if self._pending_gap else None

    def take(self, token: int) -> Part:
        thinking = self._thinking
        if self._pending_gap:
            self._pending_gap = self._pending_gap[1:]
            return "markup"
        if self.phase == "undecided" and token == thinking.opener:
            self.phase = "thinking"
            return "markup"
        if self.phase != "thinking" or token == thinking.call:
            self.phase = "over"
            return "answer"
        if token == thinking.closer:
            self.phase, self._pending_gap = "over", thinking.gap
            return "markup"
        self._used_tokens += 1
        return "markup" if token == thinking.opener else "reasoning"
