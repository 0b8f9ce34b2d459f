"""The kinds of message."""

import msgspec


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Whatever a mailbox or a worker's socket carries."""


class CoreMessage(Message, frozen=True):
    """A message within one core. It is dropped if its epoch has passed."""

    epoch: int
