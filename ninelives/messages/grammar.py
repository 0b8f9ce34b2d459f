"""What constrains a request's output."""

from ninelives.messages.base import Record


class Thinking(Record, frozen=True):
    """The tokens that set a model's thinking apart from its answer."""

    opener: int
    closer: int
    is_open: bool  # the prompt has opened it; otherwise only the first output token can
    call: int | None = None  # begins a tool call, which at the start of a line ends the thinking too
    gap: tuple[int, ...] = ()  # forced after the closer, and no part of the answer
    budget: int | None = None  # the closer is forced after so many tokens


class Grammar(Record, frozen=True):
    """All that makes the choice of a token depend on the output before it."""

    spec: str = ""  # for the answer, as text/grammars/spec.py serializes it; empty for no grammar
    thinking: Thinking | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    stops: tuple[int, ...] = ()  # may be picked only where the grammar spec is satisfied
    # These hold off the stops for as long as the grammar spec allows another token.
    min_tokens: int = 0
    ignore_eos: bool = False
