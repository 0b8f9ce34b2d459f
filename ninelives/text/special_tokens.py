"""Keeps a client's text from becoming special tokens. Only the chat template makes those.

A chat is rendered twice: as it is, and with the characters that begin special tokens masked in all that the
client sent. Masking keeps every length, so the special tokens left in the second text are the template's own,
and stand at the same places in the first. This also holds where a template joins or edits a client's texts.
Where masking does move them, as when two keys become one, a chat that spells a special token is refused.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from ninelives.errors import InvalidRequest
from ninelives.parsers import harmony
from ninelives.parsers.registry import REASONING_PARSERS
from ninelives.text.chat import ChatTemplate
from ninelives.text.harmony.template import HarmonyTemplate
from ninelives.text.history import Message
from ninelives.text.tokenizer import Tokenizer

_TAG = re.compile(r"</?\w+>")
_BARS = "|\uff5c"  # a template may put a client's word between angle brackets
# Both are printable ASCII, so JSON and `repr` leave them as they are.
_BRACKET_MASK, _MASK = "~", "^"


class SpecialToken(NamedTuple):
    """A special token that the template wrote."""

    start: int
    text: str
    gap_hash: int  # of the text since the one before, and the same whether or not that is masked


def special_token_pattern(backend: tokenizers.Tokenizer) -> re.Pattern[str]:
    """Matches the text of any special token, the longest first."""
    texts = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatTokenizer(Tokenizer):
    """A tokenizer that has a chat template."""

    def __init__(
        self, backend: tokenizers.Tokenizer, tool_parser: str | None, template: ChatTemplate | HarmonyTemplate
    ) -> None:
        super().__init__(backend, tool_parser)
        self.chat_template = template
        added = backend.get_added_tokens_decoder()
        self._specials = {token.content: index for index, token in added.items() if token.special}
        self._special_ids = frozenset(self._specials.values())
        self._pattern = special_token_pattern(backend)
        starts = {text if text[0].isalnum() or text[0].isspace() else text[0] for text in self._specials}
        self._masked = sorted({*starts, *_BARS, _BRACKET_MASK} - {"<"})
        # A template may look for these in a message, and must find them in both renderings.
        self._tags = sorted(set(_TAG.findall(template.source)) - self._specials.keys())
        markers = (marker for one in REASONING_PARSERS.values() for marker in (one.opener, one.closer))
        self._assistant_tags = sorted({*self._tags, *markers}.difference(harmony.MARKERS))
        self._around = self._added_around()

    def mask(self, value: object) -> Any:
        """A copy of what a client sent, in which no text holds a special token or a part of one."""
        return self._mask(value, self._tags)

    def mask_messages(self, messages: list[Message]) -> list[Message]:
        """An assistant's content keeps the markers of its thinking, which are the model's own words."""
        masked = []
        for message in messages:
            tags = self._assistant_tags if message["role"] == "assistant" else self._tags
            content = self._mask(message["content"], tags)
            masked.append(self.mask(message | {"content": []}) | {"content": content})
        return masked

    def special_tokens_in(self, masked: str) -> list[SpecialToken]:
        own, end = [], 0
        for found in self._pattern.finditer(masked):
            own.append(SpecialToken(found.start(), found[0], self._hash_gap(masked[end : found.start()])))
            end = found.end()
        return own

    def has_only(self, own: Sequence[SpecialToken], token_ids: Sequence[int], *, are_added: bool) -> bool:
        """Whether a prompt's special tokens are the template's, and those that the tokenizer adds."""
        before, after = self._around if are_added else ((), ())
        inner = token_ids[len(before) : len(token_ids) - len(after)]
        found = list(filter(self._special_ids.__contains__, inner))
        return found == [self._specials[token.text] for token in own]

    @cached_property
    def literal(self) -> "LiteralTokenizer":
        """The tokenizer for a chat that spells a special token. It is built late, as few servers need it."""
        return LiteralTokenizer(self._backend, self._around, self._hash_gap)

    def _hash_gap(self, text: str) -> int:
        return hash(self._mask(text, ()).replace(_BRACKET_MASK, _MASK))

    def _mask(self, value: object, tags: Sequence[str]) -> Any:
        if isinstance(value, str):
            for start in self._masked:
                value = value.replace(start, _MASK + start[1:])
            if "<" in value:
                value = value.replace("<", _BRACKET_MASK)
                for tag in tags:
                    value = value.replace(_BRACKET_MASK + tag[1:], tag)
            return value
        if isinstance(value, Mapping):
            return {self._mask(key, tags): self._mask(item, tags) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._mask(item, tags) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value


class LiteralTokenizer(Tokenizer):
    """Encodes the spelling of a special token as ordinary characters. The real token has a secret spelling.

    It shares the vocabulary with the model's tokenizer, and gives that one's ids.
    """

    def __init__(
        self,
        original: tokenizers.Tokenizer,
        around: tuple[list[int], list[int]],
        hash_gap: Callable[[str], int],
    ) -> None:
        backend = tokenizers.Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added, secret = original.get_added_tokens_decoder(), secrets.token_hex(8)
        self._spellings = {one.content: f"<{secret}:{i}>" for i, one in added.items() if one.special}
        copies = {
            index: tokenizers.AddedToken(
                self._spellings.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for index, token in added.items()
        }
        backend.add_tokens(list(copies.values()))
        self._original_ids = {backend.token_to_id(token.content): index for index, token in copies.items()}
        self._around = around
        self._hash_gap = hash_gap
        super().__init__(backend)

    def spell(self, text: str, own: Sequence[SpecialToken]) -> str:
        """The text to encode, in which only `own` are special. Raises InvalidRequest."""
        parts: list[str] = []
        end = 0
        for token in own:
            gap = text[end : token.start]
            if not text.startswith(token.text, token.start) or self._hash_gap(gap) != token.gap_hash:
                raise InvalidRequest(
                    "messages or tools spell out a special token that cannot be told from the chat "
                    "template's own; remove it.",
                    "messages",
                )
            parts += (gap, self._spellings[token.text])
            end = token.start + len(token.text)
        return "".join([*parts, text[end:]])

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        before, after = self._around if add_special_tokens else ((), ())
        ids = super().encode(text, add_special_tokens=False)
        return [*before, *map(self._original_ids.get, ids, ids), *after]
