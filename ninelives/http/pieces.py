"""A delta for the protocols that answer in a list of blocks or items, each with one kind of output."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ninelives import Delta

Kind = Literal["reasoning", "text", "call"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, of its arguments
    name: str = ""  # set where a call begins

    def continues(self, open_kind: Kind | None) -> bool:
        """Whether it belongs to the block that is open, and does not begin the next."""
        return self.kind == open_kind and not self.name


def pieces(delta: Delta) -> Iterator[Piece]:
    if delta.reasoning:
        yield Piece("reasoning", delta.reasoning)
    if delta.text:
        yield Piece("text", delta.text)
    for call in delta.tool_calls:
        yield Piece("call", call.arguments, call.name)
