"""The messages between the host and a grammar sandbox."""

from typing import Literal

import msgspec

from ninelives.messages.grammar import Channels, Thinking
from ninelives.parsers.base import ToolCall

MAX_MEMORY_BYTES = 512 << 20


class Answer(msgspec.Struct, frozen=True):
    text: str
    calls: list[ToolCall]


class Output(msgspec.Struct, frozen=True):
    """What a record says that a choice has made so far, with no stop token."""

    tokens: list[int]
    thinking: Thinking | None
    channels: Channels | None = None


Subject = Answer | list[Output]  # to be held to a grammar, in place of trying the grammar itself


class CheckRequest(msgspec.Struct, frozen=True):
    spec: str
    cpu_s: float
    answer: Subject | None = None


class CheckResult(msgspec.Struct, frozen=True):
    outcome: Literal["valid", "invalid", "timeout"]
    reason: str = ""
    compile_s: float = 0.0  # of processor time, which a worker spends again on each choice
    needs_validation: bool = False  # the grammar allows answers that its schemas do not
