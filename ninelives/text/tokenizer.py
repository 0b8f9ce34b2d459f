"""Text to token ids, and token ids to bytes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path

import tokenizers

from ninelives.actors.threads import checkpoint
from ninelives.parsers.registry import tool_marker_tokens
from ninelives.text.slices import SLICE_CHARS, encode_in_slices

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    visible = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return visible | {chr(0x100 + index): byte for index, byte in enumerate(hidden)}


# To Latin-1, in which a character outside the alphabet then fails to encode.
_TO_LATIN = dict.fromkeys(range(256), 0xFFFD) | {
    ord(letter): byte for letter, byte in _byte_alphabet().items()
}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, tool_parser: str | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = {index: token.content for index, token in backend.get_added_tokens_decoder().items()}
        markers = tool_marker_tokens(tool_parser, self._added.values())
        self.special_ids = frozenset(
            index
            for index, token in backend.get_added_tokens_decoder().items()
            if token.special and token.content not in markers
        )
        self._is_byte_level = backend.decoder is not None and b"ByteLevel" in backend.decoder.__getstate__()
        self._longest_token = max(map(len, backend.get_vocab()))
        self._pieces: dict[int, bytes] = {}
        self.texts: dict[int, str] = {}  # of the ordinary tokens seen so far that are whole characters

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > SLICE_CHARS:
            before, after = self._added_around() if add_special_tokens else ([], [])
            parts = encode_in_slices(self._backend, text, self._longest_token)
            return [*before, *chain.from_iterable(parts), *after]
        # The batch call is the one that releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether a text is sure to have more than `limit` tokens.

        The cost follows the limit, not the text.
        """
        if len(text) > limit * self._longest_token:
            return True
        most_tokens = len(text) * (1 if text.isascii() else 4)  # a token has at least one byte
        if most_tokens <= max(limit, 8 * SLICE_CHARS):
            return False
        tokens = 0
        for start in range(0, len(text), SLICE_CHARS):
            checkpoint()
            part = text[start : start + SLICE_CHARS]
            # A cut can turn one token into many, but into no more than it has characters.
            tokens += len(self.encode(part, add_special_tokens=False)) - 2 * self._longest_token
            if tokens > limit:
                return True
        return False

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def token_ids_of(self, vocab_size: int, *names: str) -> list[int]:
        """The ids of these tokens, or none unless the model has them all."""
        found = map(self._backend.token_to_id, names)
        ids = [index for index in found if index is not None and index < vocab_size]
        return ids if len(ids) == len(names) else []

    def id_to_token(self, token_id: int) -> str:
        """The token's string in the vocabulary."""
        return self._backend.id_to_token(token_id) or ""

    def pieces(self, count: int) -> list[bytes]:
        return [self._token_bytes(token_id) for token_id in range(count)]

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. A padding row of the embedding adds none."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self._token_bytes(token_id)
            if token_id not in self.special_ids:
                with suppress(UnicodeDecodeError):
                    self.texts[token_id] = piece.decode()
        return piece

    def _added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that come before every text, and after it."""
        encoding = self._backend.encode("a")
        marks = encoding.special_tokens_mask
        before, after = (len(list(takewhile(bool, side))) for side in (marks, marks[::-1]))
        return encoding.ids[:before], encoding.ids[len(marks) - after :]

    def _token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._is_byte_level:
            try:
                return token.translate(_TO_LATIN).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        if self._backend.decoder is None:
            return f" {token}".encode()
        return str(self._backend.decoder.decode(["a", token]))[1:].encode()


def byte_tokenizer() -> Tokenizer:
    """For a model that has none of its own: the ids 0 to 255 are the bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    return Tokenizer(backend)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
