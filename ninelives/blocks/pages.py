"""Which pages are free, in use or cached, and what the cached ones contain."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from ninelives.errors import InvariantError


class Pages:
    """Every page is in exactly one of three sets: free, in use, or cached (unused, but in the index)."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.ref_counts: dict[int, int] = {}  # how many leases hold each page in use
        self._free = list(range(total - 1, -1, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            self.remove_from_index(page)
        self.ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._cached.pop(page, None)
        self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def deallocate(self, page: int, *, is_expendable: bool = False) -> None:
        """If it stays cached, it is the last in line for eviction, or if it is expendable the first."""
        if self.ref_counts[page] > 1:
            self.ref_counts[page] -= 1
            return
        del self.ref_counts[page]
        if page in self._digest_of:
            self._cached[page] = None
            if is_expendable:
                self._cached.move_to_end(page, last=False)
        else:
            self._free.append(page)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages with these contents, up to the first that is not indexed."""
        return [self._page_of[digest] for digest in takewhile(self._page_of.__contains__, digests)]

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def digest_of(self, page: int) -> bytes | None:
        return self._digest_of.get(page)

    def returning(self, pages: Iterable[int]) -> int:
        """How many come back when each of these uses has ended."""
        return sum(self.ref_counts.get(page) == count for page, count in Counter(pages).items())

    def add_to_index(self, page: int, digest: bytes) -> None:
        """Index a page in use. It replaces an idle copy, which could be evicted from under what follows."""
        copy = self._page_of.get(digest)
        if copy is not None:
            if copy in self.ref_counts:
                return
            self.discard(digest)
        self._page_of[digest] = page
        self._digest_of[page] = digest

    def discard(self, digest: bytes) -> None:
        """Take these contents out of the index, if they are in it. An idle page becomes free."""
        if (page := self._page_of.pop(digest, None)) is not None:
            del self._digest_of[page]
            if page not in self.ref_counts:
                del self._cached[page]
                self._free.append(page)

    def remove_from_index(self, page: int) -> None:
        if (digest := self._digest_of.pop(page, None)) is not None:
            del self._page_of[digest]

    def check(self) -> None:
        """The cheap check, for every step."""
        if self.available + len(self.ref_counts) != self.total:
            raise InvariantError(
                f"{self.free} free, {self.cached} cached and {len(self.ref_counts)} used are not {self.total}"
            )

    def audit(self, leased: Iterable[int]) -> None:
        """The full check, against the pages that the leases say they hold."""
        self.check()
        if self.ref_counts != dict(Counter(leased)):
            raise InvariantError("the pages in use are not those that the leases hold")
        if len({*self._free, *self._cached, *self.ref_counts}) != self.total:
            raise InvariantError("a page is in two places")
        indexed = self._digest_of.keys()
        if not (self._cached.keys() <= indexed and indexed.isdisjoint(self._free)):
            raise InvariantError("the prefix index and the cached pages disagree")
        if len(self._page_of) != len(indexed):
            raise InvariantError("the two sides of the prefix index disagree")
