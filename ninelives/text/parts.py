"""The parts that an answer is split into."""

import msgspec


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    """A call, or a piece of one. Only the first piece has the name, and the arguments add up to JSON."""

    index: int
    name: str = ""
    arguments: str = ""
