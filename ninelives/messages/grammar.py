"""What constrains a request's output."""

from ninelives.messages.base import Record


class Grammar(Record, frozen=True):
    source: str
