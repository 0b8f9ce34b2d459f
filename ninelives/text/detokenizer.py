"""Turns a request's tokens into text, one token at a time."""

import codecs

from ninelives.text.tokenizer import Tokenizer


class Detokenizer:
    """A character split over tokens appears with its last byte. Bytes that are not UTF-8 become U+FFFD."""

    __slots__ = ("_partial", "_piece", "_skipped", "_texts")

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._piece = tokenizer.piece
        self._texts = tokenizer.texts
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._partial = b""

    def push(self, token_id: int) -> str:
        if not self._partial and (text := self._texts.get(token_id)):
            return text
        if token_id in self._skipped:
            return ""
        data = self._partial + self._piece(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
