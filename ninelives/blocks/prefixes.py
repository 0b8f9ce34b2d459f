"""The hashes under which pages are cached.

A page's digest covers the salt and every token up to the end of that page.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256


def root_digest(salt: str) -> bytes:
    return sha256(b"\x00" + salt.encode()).digest()


def page_digests(parent: bytes, tokens: Sequence[int], page_size: int) -> Iterator[bytes]:
    """Yield a digest for each whole page of `tokens`, which follow the page named `parent`."""
    for end in range(page_size, len(tokens) + 1, page_size):
        parent = sha256(b"\x01" + parent + array("I", tokens[end - page_size : end]).tobytes()).digest()
        yield parent


def decrement(counts: Counter[bytes], digests: Iterable[bytes]) -> None:
    """Undo `counts.update(digests)`. Unlike `Counter.subtract`, it leaves no key with a count of zero."""
    for digest in digests:
        counts[digest] -= 1
        if not counts[digest]:
            del counts[digest]
