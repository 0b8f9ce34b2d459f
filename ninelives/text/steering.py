"""Steers an output that is made of messages: each header is one of a list, and a budget ends the thinking."""

from collections.abc import Sequence

from ninelives.messages.grammar import Channels, MessageHeader


class Steering:
    """Tracks which message an output is in, with the interface of `ThinkingTracker`.

    A shallow copy is independent.
    """

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._open: MessageHeader | None = None  # of the message whose body is being written
        self._candidates: Sequence[MessageHeader] = ()  # the headers that are still possible
        self._depth = self._used_tokens = 0
        self._must_end = channels.must_end
        self._begin_header()
        self.begun = [one for token in channels.begun for one in self._take_in_header(token)]

    @property
    def choices(self) -> Sequence[int]:
        """The only tokens that may come next, or none if the choice is open."""
        if self._must_end or (self._is_spent and self._open and self._open.body == "thinking"):
            return (self._channels.end,)
        if self._open:
            return ()
        wanted = [one for one in self._candidates if not (self._is_spent and one.body == "thinking")]
        return list({one.tokens[self._depth] for one in wanted or self._candidates})

    @property
    def is_free(self) -> bool:
        """Whether the grammar does not hold the next token."""
        return self._open is None or self._open.body != "grammar"

    @property
    def may_stop_freely(self) -> bool:
        return self._open is not None and self._open.body == "free"

    @property
    def exits(self) -> Sequence[int]:
        return ()

    @property
    def excluded(self) -> Sequence[int]:
        """The markers, but for the one that ends this message."""
        closer = self._open and self._open.closer
        return [marker for marker in self._channels.markers if marker != closer]

    def for_grammar(self, token: int, piece: bytes) -> Sequence[int]:
        """Take a token, and return those that the grammar must now take."""
        if self._must_end or (self._open and token in (self._open.closer, self._channels.end)):
            self._must_end = False
            self._begin_header()
            return ()
        if self._open is None:
            return self._take_in_header(token)
        self._used_tokens += self._open.body == "thinking"
        return () if self.is_free else (token,)

    @property
    def _is_spent(self) -> bool:
        return self._channels.budget is not None and self._used_tokens >= self._channels.budget

    def _begin_header(self) -> None:
        self._open, self._candidates, self._depth = None, self._channels.headers, 0

    def _take_in_header(self, token: int) -> Sequence[int]:
        candidates = [one for one in self._candidates if one.tokens[self._depth] == token]
        if not candidates:
            return (token,)  # only a forged record has such a token, and the grammar refuses it
        self._candidates, self._depth = candidates, self._depth + 1
        if len(candidates[0].tokens) > self._depth:
            return ()
        self._open = candidates[0]
        return self._open.tokens if self._open.is_in_grammar else ()
