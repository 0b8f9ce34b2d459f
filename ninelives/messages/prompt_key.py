"""The identity of a prompt, for the prefix index, the router's affinity and the quarantine alike."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256

import msgspec

from ninelives.messages.base import Record
from ninelives.messages.media import MediaSpan

ROOT_DIGEST = bytes(32)  # the parent of a first page; its fixed length keeps a digest's input unambiguous


class PromptKey(Record, frozen=True):
    """A log's tokens, and all else that decides whether two logs may share KV or count as duplicates.

    A field that is declared here, and set in each `Job`, separates keys from position 0 on. If it applies
    only from a later position, leave it out of `scope` and list it in `extra_keys`, so that the pages before
    that position are still shared.
    """

    tokens: tuple[int, ...]
    salt: str = ""  # the call's `cache_salt`
    tenant: str = ""  # left empty under --share-prefix-cache
    weights: int = 0  # the number of their version, which the quarantine leaves out
    media: tuple[MediaSpan, ...] = ()  # in order; all pictures have the same pad token
    adapter: str = ""  # the digest of its LoRA adapter

    def scope(self) -> bytes:
        """All that applies to the whole log. Keys of different scopes share nothing."""
        return msgspec.msgpack.encode(msgspec.structs.replace(self, tokens=(), media=()))

    def extra_keys(self) -> list[tuple[int, bytes]]:
        """What counts besides the tokens, each with the position in `tokens` from which it applies."""
        return [(0, self.scope()), *((span.start, span.digest) for span in self.media)]

    def scoped_media(self) -> tuple[MediaSpan, ...]:
        """The spans, with digests that also cover the scope. Encodings are cached under those."""
        scope, replace = self.scope(), msgspec.structs.replace
        return tuple(replace(span, digest=sha256(scope + span.digest).digest()) for span in self.media)

    def prefix(self, length: int) -> "PromptKey":
        """The key of the first tokens. `length` must cover the prompt, as only the tokens are cut."""
        return msgspec.structs.replace(self, tokens=self.tokens[:length])

    def page_digests(self, page_size: int) -> Iterator[bytes]:
        """A SHA-256 for each whole page, which covers everything up to the end of that page."""
        return self.chain_digests(ROOT_DIGEST, 0, self.tokens, page_size)

    def chain_digests(
        self, parent: bytes, start: int, tokens: Sequence[int], page_size: int
    ) -> Iterator[bytes]:
        """Go on from the page that ends at `start`, whose digest is `parent`. `tokens` may include output."""
        extras = self._extras_by_page(page_size) if start < len(self.tokens) else None
        for end in range(page_size, len(tokens) + 1, page_size):
            data = parent + array("I", tokens[end - page_size : end])
            if extras and start + end in extras:
                data += extras[start + end]
            parent = sha256(data).digest()
            yield parent

    def tail_digest(self, parent: bytes, tokens: Sequence[int], request: int) -> bytes:
        """For an unfinished page, which only its own request may take and go on writing."""
        return sha256(msgspec.msgpack.encode((parent, tokens, request, self.extra_keys()))).digest()

    def page_hashes(self, page_size: int) -> list[int]:
        """Like `page_digests`, but cheap, for where a collision does no harm. They hold in one process."""
        extra, tokens, chain = self._extras_by_page(page_size).get, self.tokens, 0
        return [
            chain := hash((chain, tokens[end - page_size : end], extra(end)))
            for end in range(page_size, len(tokens) + 1, page_size)
        ]

    def _extras_by_page(self, page_size: int) -> dict[int, bytes]:
        """The extra keys, encoded, by the end of the page in which they begin."""
        extras: dict[int, bytes] = {}
        for position, value in self.extra_keys():
            end = (position // page_size + 1) * page_size
            extras[end] = extras.get(end, b"") + msgspec.msgpack.encode((position, value))
        return extras
