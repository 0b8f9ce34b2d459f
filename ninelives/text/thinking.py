"""Follows a model in and out of its thinking. The host and the worker share it, and so they agree."""

from typing import Literal

from ninelives.messages.grammar import Thinking

OPENER, CLOSER, GAP = "<think>", "</think>", "\n\n"

Part = Literal["reasoning", "markup", "answer"]


class Thought:
    """Where an output stands. A shallow copy is independent."""

    __slots__ = ("_gap", "_marks", "_spent", "phase")

    def __init__(self, marks: Thinking) -> None:
        self.phase: Literal["undecided", "thinking", "over"] = "thinking" if marks.is_open else "undecided"
        self._marks = marks
        self._spent = 0
        self._gap: tuple[int, ...] = ()

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        budget = self._marks.budget
        if self.phase == "thinking" and budget is not None and self._spent >= budget:
            return self._marks.closer
        return self._gap[0] if self._gap else None

    def take(self, token: int) -> Part:
        marks = self._marks
        if self._gap:
            self._gap = self._gap[1:]
            return "markup"
        if self.phase == "undecided" and token == marks.opener:
            self.phase = "thinking"
            return "markup"
        if self.phase != "thinking" or token == marks.call:
            self.phase = "over"
            return "answer"
        if token == marks.closer:
            self.phase, self._gap = "over", marks.gap
            return "markup"
        self._spent += 1
        return "markup" if token == marks.opener else "reasoning"
