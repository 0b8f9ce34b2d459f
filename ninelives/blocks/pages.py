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

    def deallocate(self, page: int) -> None:
        if self.ref_counts[page] > 1:
            self.ref_counts[page] -= 1
            return
        del self.ref_counts[page]
        if page in self._digest_of:
            self._cached[page] = None
        else:
            self._free.append(page)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages with these contents, up to the first that is not indexed."""
        return [self._page_of[digest] for digest in takewhile(self._page_of.__contains__, digests)]

    def add_to_index(self, page: int, digest: bytes) -> None:
        """Index a page in use. It replaces an idle copy, which could be evicted from under what follows."""
        copy = self._page_of.get(digest)
        if copy is not None:
            if copy in self.ref_counts:
                return
            del self._cached[copy], self._digest_of[copy]
            self._free.append(copy)
        self._page_of[digest] = page
        self._digest_of[page] = digest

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
