"""A pooling model's inputs as token ids: many at once, in pairs or under a template, and cut to a limit."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Literal, NamedTuple

import tokenizers

from ninelives.actors.threads import checkpoint
from ninelives.text.slices import SLICE_CHARS, encode_in_slices
from ninelives.text.special_tokens import LiteralTokenizer, SpecialToken, special_token_pattern
from ninelives.text.tokenizer import Tokenizer

Side = Literal["left", "right"]
Render = Callable[[list[dict[str, str]]], str]
Ids = list[int]

PROMPT_ROLE = "system"
ALL_TOKENS = 1 << 62
# A template must write a text as it is, and these would show any change to its spaces, case or markup.
_MARK = re.compile(r" \n<Text of the (\w+)> ")


def _mark(role: str) -> str:
    return f" \n<Text of the {role}> "


class Frame(NamedTuple):
    """What a template writes around the texts of these roles. It is rendered once, and not for each input."""

    roles: Sequence[str]  # in the order in which it writes them
    pieces: Sequence[str]  # before each, and after the last

    @classmethod
    def of(cls, render: Render, roles: Sequence[str]) -> "Frame | None":
        """Render a template into a frame, or return None unless it writes each text once."""
        try:
            parts = _MARK.split(render([{"role": role, "content": _mark(role)} for role in roles]))
        except Exception:  # a template for chats may raise anything at roles that it does not know
            return None
        return cls(parts[1::2], parts[::2]) if sorted(parts[1::2]) == sorted(roles) else None


class PoolingTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, frames: dict[bool, Frame], *, has_types: bool) -> None:
        """`frames` are by whether there is a prompt, and empty for a model that takes no template."""
        super().__init__(backend)
        self.frames = frames
        self.before, self.after = self._added_around()
        pair = backend.encode("a", "a")
        first, second = ([at for at, owner in enumerate(pair.sequence_ids) if owner == one] for one in (0, 1))
        self._around_pair = (
            pair.ids[: first[0]],
            pair.ids[first[-1] + 1 : second[0]],
            pair.ids[second[-1] + 1 :],
        )
        # How many of the tokens between the two texts have the first one's type, if the second has another
        types = pair.type_ids[first[-1] + 1 :]
        self._first_type_tokens = types.index(1) if has_types and 1 in types else None
        self._special = special_token_pattern(backend)

    @property
    def pair_tokens(self) -> int:
        """How many special tokens a pair has."""
        return sum(map(len, self._around_pair))

    def encode_all(self, texts: Sequence[str], enough: int = ALL_TOKENS) -> Iterator[Ids]:
        """Encode the texts with no special tokens added. Short ones go in batches of a slice's size.

        A long text is read no further than the slice that gives it `enough` tokens.
        """
        batch: list[str] = []
        chars = 0
        for text in texts:
            if chars + len(text) > SLICE_CHARS:
                yield from self._encode_batch(batch)
                batch, chars = [], 0
            if len(text) > SLICE_CHARS:
                parts = encode_in_slices(self._backend, text, self._longest_token)
                yield list(islice(chain.from_iterable(parts), enough))
            else:
                batch.append(text)
                chars += len(text)
        yield from self._encode_batch(batch)

    def pair(self, first: Ids, second: Ids) -> tuple[Ids, int]:
        """Return the pair with its special tokens, and its `Opening.pair_start`."""
        before, between, after = self._around_pair
        ids = [*before, *first, *between, *second, *after]
        if self._first_type_tokens is None:
            return ids, 0
        return ids, len(before) + len(first) + self._first_type_tokens

    def encode_framed(self, frame: Frame, texts: Sequence[dict[str, str]], enough: int) -> Iterator[Ids]:
        """Each input has a text for each role. Only the template's special tokens are real."""
        fills = [[*(one[role] for role in frame.roles), ""] for one in texts]
        wholes = ["".join(map(str.__add__, frame.pieces, fill)) for fill in fills]
        count = sum(len(self._special.findall(piece)) for piece in frame.pieces)
        for fill, whole, ids in zip(fills, wholes, self.encode_all(wholes, enough), strict=True):
            if len(self._special.findall(whole)) == count:
                yield ids
            else:
                spelled = self._literal.spell(whole, list(self._own_specials(frame, fill)))
                yield self._literal.encode(spelled, add_special_tokens=False)

    def _own_specials(self, frame: Frame, fill: list[str]) -> Iterator[SpecialToken]:
        start = 0
        for piece, text in zip(frame.pieces, fill, strict=True):
            yield from (SpecialToken(start + one.start(), one[0], 0) for one in self._special.finditer(piece))
            start += len(piece) + len(text)

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self._backend, ([], []), lambda gap: 0)

    def _encode_batch(self, texts: list[str]) -> list[Ids]:
        checkpoint()
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def cut(ids: Ids, count: int, side: Side) -> Ids:
    """Keep at most so many, and drop the rest from that side."""
    return ids[max(len(ids) - count, 0) :] if side == "left" else ids[:count]


def cut_pair(first: Ids, second: Ids, count: int, side: Side) -> tuple[Ids, Ids]:
    """The longer text gives way first, and an odd token stays with it, as under `longest_first`."""
    shorter = min(len(first), len(second), count // 2)
    if len(first) > len(second):
        return cut(first, count - shorter, side), cut(second, shorter, side)
    return cut(first, shorter, side), cut(second, count - shorter, side)
