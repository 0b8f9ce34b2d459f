"""What constrains a request's output."""

from typing import Literal

from ninelives.messages.base import Record


class Thinking(Record, frozen=True):
    """The tokens that set a model's thinking apart from its answer."""

    opener: int
    closer: int
    is_open: bool  # the prompt has opened it; otherwise only the first output token can
    call: int | None = None  # begins a tool call, which at the start of a line ends the thinking too
    call_end: int | None = None  # ends such a call, after which the budget counts again
    gap: tuple[int, ...] = ()  # forced after the closer, and no part of the answer
    budget: int | None = None  # the closer is forced after so many tokens
    lead: bytes = b""  # may come before the opener, and is then no part of the answer
    label: bytes = b""  # may follow the opener, and is then no part of the reasoning


class MessageHeader(Record, frozen=True):
    """The start of one kind of message. No header's tokens are the start of another's."""

    tokens: tuple[int, ...]
    body: Literal["thinking", "preamble", "free", "grammar"]  # only the last two may end the output
    closer: int
    is_in_grammar: bool = False  # the grammar spec spells this header, before the body


class Channels(Record, frozen=True):
    """The messages that an output may be made of, for a model whose thinking is one of them."""

    headers: tuple[MessageHeader, ...]
    end: int  # closes a message that another follows
    markers: tuple[int, ...]  # stand in no body
    begun: tuple[int, ...]  # the prompt's last header, or as much as it has of it
    must_end: bool = False  # the prompt ends in a message that the output may not have
    budget: int | None = None  # of tokens, in all the thinking


class Grammar(Record, frozen=True):
    """All that makes the choice of a token depend on the output before it."""

    spec: str = ""  # for the answer, as text/grammars/spec.py serializes it; empty for no grammar
    thinking: Thinking | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    stops: tuple[int, ...] = ()  # may be picked only where the grammar spec is satisfied
    # These hold off the stops for as long as the grammar spec allows another token.
    min_tokens: int = 0
    ignore_eos: bool = False
    channels: Channels | None = None  # in place of `thinking`
