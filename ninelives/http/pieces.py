"""A delta as the protocols need it: one piece for each kind of output, and logprobs that JSON can hold."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ninelives import Delta, Logprob
from ninelives.http.fields import Json

LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Kind = Literal["reasoning", "text", "call"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, of its arguments
    name: str = ""  # set where a call begins


def pieces(delta: Delta) -> Iterator[Piece]:
    if delta.reasoning:
        yield Piece("reasoning", delta.reasoning)
    if delta.text:
        yield Piece("text", delta.text)
    for call in delta.tool_calls:
        yield Piece("call", call.arguments, call.name)


def value_of(logprob: Logprob) -> float:
    return max(logprob.logprob, LOWEST_LOGPROB)


def spell(logprob: Logprob, as_id: bool) -> str:
    return f"token_id:{logprob.token_id}" if as_id else logprob.text


def logprob_entry(logprob: Logprob, as_id: bool = False) -> Json:
    """A token with its alternatives, as chats and responses write them."""

    def one(token: Logprob) -> Json:
        return {"token": spell(token, as_id), "logprob": value_of(token), "bytes": list(token.piece)}

    return one(logprob) | {"top_logprobs": [one(other) for other in logprob.top]}
