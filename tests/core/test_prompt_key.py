"""Whatever separates two keys must separate them in the prefix index, the router and the quarantine."""

import msgspec
import pytest
from msgspec.structs import replace

from ninelives.blocks.pool import BlockPool
from ninelives.core.affinity import Affinity
from ninelives.core.quarantine import Quarantine, are_duplicates
from ninelives.messages.media import MediaSpan
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job
from ninelives.messages.scheduling import Commit, OpenLease, Release, Reserve, Retire
from ninelives.messages.steps import Sampling
from ninelives.specs.capacity import Capacity

PAGE = 16
CAPACITY = Capacity(page_size=PAGE, num_pages=32)
TOKENS = tuple(range(4 * PAGE + 1))
KEY = PromptKey(TOKENS)

# For each field: another value, and how many tokens of whole pages the two keys may then share.
OTHER_VALUES = {
    "tokens": ((*TOKENS[:40], 999, *TOKENS[41:]), 32),
    "salt": ("other", 0),
    "tenant": ("other", 0),
    "weights": (1, 0),
    "media": ((MediaSpan(49, 1, b"cat", 1, 1, 1),), 48),
    "adapter": ("other", 0),
}


class KeyWithAdapter(PromptKey, frozen=True):
    """A field that is only declared."""

    adapter: str = ""


class KeyWithImage(PromptKey, frozen=True):
    """A field that applies from a position on."""

    image: tuple[int, bytes] = (0, b"")

    def scope(self):
        return PromptKey((), self.salt).scope()

    def extra_keys(self):
        return [*super().extra_keys(), self.image]


def image(position, content):
    return KeyWithImage(TOKENS, image=(position, content))


PAIRS = {
    **{name: (KEY, replace(KEY, **{name: value}), shared) for name, (value, shared) in OTHER_VALUES.items()},
    "a new field": (KeyWithAdapter(TOKENS, adapter="a"), KeyWithAdapter(TOKENS, adapter="b"), 0),
    "an image in the first page": (image(3, b"cat"), image(3, b"dog"), 0),
    "an image at a page's end": (image(31, b"cat"), image(31, b"dog"), 16),
    "an image at a page's start": (image(32, b"cat"), image(32, b"dog"), 32),
    "an image's position": (image(33, b"cat"), image(34, b"cat"), 32),
}


def job(key, seed, output=()):
    length = len(key.tokens)
    return Job(seed, 0, replace(key, tokens=key.tokens + output), length, 99, length, Sampling(seed=seed))


def open_lease(pool, lease, key):
    (reserved,) = pool.handle(Reserve(1, [], [OpenLease(lease, key, 99, len(key.tokens) - 1)], 999))
    return reserved.rows[0]


def cached_in_pool(first, second):
    """The first is committed a page at a time, as a chunked prefill is."""
    pool = BlockPool(1, CAPACITY, prefix_caching=True)
    open_lease(pool, 1, first)
    for step, start in enumerate(range(0, 4 * PAGE, PAGE), 1):
        assert (
            pool.handle(Retire(1, step, [Commit(1, start, list(first.tokens[start : start + PAGE]))])) == []
        )
    pool.handle(Release(1, 1, last_step=4))
    return open_lease(pool, 2, second).start


def cached_for_router(first, second):
    affinity = Affinity(CAPACITY)
    affinity.note(first.page_hashes(PAGE), epoch=1)
    return affinity.cached_tokens(second.page_hashes(PAGE), epoch=1)


def is_quarantined(first, second):
    """The first had output when it crashed, and the second has another seed."""
    quarantine, poison, later = Quarantine(), job(first, 1, output=(7, 8)), job(second, 2)
    quarantine.block(poison, replica=0, now=0)
    assert quarantine.is_blocked(later, now=1) == are_duplicates(poison, later)
    return are_duplicates(poison, later)


def test_every_field_of_the_key_is_tried():
    assert list(OTHER_VALUES) == [field.name for field in msgspec.structs.fields(PromptKey)]


@pytest.mark.parametrize("difference", PAIRS)
def test_what_separates_two_keys_separates_them_for_all_three_users(difference):
    first, second, shared = PAIRS[difference]
    assert (cached_in_pool(first, second), cached_for_router(first, second)) == (shared, shared)
    assert is_quarantined(first, second) == (difference == "weights")  # poison outlasts an update


@pytest.mark.parametrize("difference", PAIRS)
def test_equal_keys_are_one_prompt_for_all_three_users(difference):
    key = PAIRS[difference][1]
    assert (cached_in_pool(key, replace(key)), cached_for_router(key, replace(key))) == (4 * PAGE, 4 * PAGE)
    assert is_quarantined(key, replace(key))


@pytest.mark.parametrize("prompt_length", [1, PAGE, PAGE + 1])
def test_pages_of_output_have_the_digests_of_a_later_prompt_that_holds_them(prompt_length):
    whole = PromptKey(TOKENS, "salt")
    first, *rest = whole.page_digests(PAGE)
    assert list(whole.prefix(prompt_length).chain_digests(first, PAGE, TOKENS[PAGE:], PAGE)) == rest
