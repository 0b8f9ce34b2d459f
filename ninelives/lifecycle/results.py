"""What a caller receives."""

import msgspec

from ninelives.lifecycle.request import FinishReason


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token and the model's raw log probability for it, before temperature, bias and penalties."""

    token_id: int
    piece: bytes  # may be part of a character
    logprob: float
    rank: int  # the likeliest token has rank 1
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


class Delta(msgspec.Struct, kw_only=True):
    """What one choice has added since its last delta. Deltas add up to the choice."""

    index: int  # of the choice: the prompt's index times n, plus the sample's
    text: str = ""
    token_ids: list[int] = []
    logprobs: list[Logprob] = []  # one for each token, if asked for
    prompt_logprobs: list[Logprob] = []  # from the prompt's second token on; all come before any output
    finish_reason: FinishReason | None = None  # set on the choice's last delta
    stop_reason: str | int | None = None  # the request's own stop string or token, if one ended it


class Choice(Delta, kw_only=True):
    """One whole answer to one prompt."""

    prompt_token_ids: list[int] = []


class Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int  # each prompt counts once, whatever n is
    completion_tokens: int
    cached_tokens: int


class Result(Choice, kw_only=True):
    """The first choice, with all the choices beside it."""

    choices: list[Choice]
    usage: Usage
