"""Runs a list or an iterable of any length, as a call for each item and a window of those at a time."""

from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from ninelives.actors.window import as_finished
from ninelives.errors import EngineFailed, InvalidRequest, NinelivesError
from ninelives.lifecycle.presets import Presets
from ninelives.lifecycle.prompts import PROMPT_TYPES, is_list_of
from ninelives.lifecycle.results import Result, Usage
from ninelives.lifecycle.sampling import sample_seed

Outcome = tuple[int, Result | NinelivesError]


class Item(NamedTuple):
    """One prompt or one conversation."""

    prompt: object
    options: Mapping[str, Any]
    is_chat: bool
    stands_alone: bool = False  # the scheduler gives a call one tenant and one priority, and it has its own


def read_item(given: object, options: Mapping[str, Any]) -> Item:
    """An item of `map`. Its own options beat the shared ones. Raises InvalidRequest."""
    if not isinstance(given, Mapping):
        return Item(given, options, is_chat=is_list_of(given, (Mapping,)))
    own = dict(given)
    if ("prompt" in own) == (is_chat := "messages" in own) or set(map(type, own)) != {str}:
        raise InvalidRequest(
            "An item that is a mapping needs prompt or messages, and options by name.", "items"
        )
    prompt = own.pop("messages" if is_chat else "prompt")
    return Item(prompt, {**options, **own}, is_chat, "tenant" in own or "priority" in own)


def list_items(given: object, options: Mapping[str, Any], *, is_chat: bool) -> list[Item]:
    """The items of a list of prompts or conversations, or none if it is one prompt or conversation."""
    if not is_list_of(given, (list, tuple) if is_chat else PROMPT_TYPES):
        return []
    return [Item(one, options, is_chat) for one in given]


@dataclass(slots=True)
class ListRun:
    """One use of `map`, or one list. To the scheduler its items are one call."""

    complete: Callable[[Item, Presets], Awaitable[Result]]
    check: Callable[[Item, Presets], Awaitable[object]]
    window: int
    shared: Presets

    def map(
        self, items: Iterable[object] | AsyncIterable[object], options: Mapping[str, Any]
    ) -> AsyncGenerator[Outcome]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable | AsyncIterable):
            kind = type(items).__name__
            raise InvalidRequest(f"items must be a list or another iterable of items, not {kind}.", "items")

        async def run(index: int, given: object) -> Outcome:
            try:
                return index, await self._run(index, read_item(given, options))
            except EngineFailed:
                raise
            except NinelivesError as error:
                return index, _named(error, index)

        return as_finished(items, run, self.window)

    async def gather(self, items: Sequence[Item]) -> Result:
        """The first error ends all. A bad item far down the list is found before anything runs."""

        async def check(index: int, item: Item) -> None:
            _check_single(item)
            await self.check(item, self._presets(index, item))

        if len(items) > self.window:
            await self._all(items, check)
        return _joined(await self._all(items, self._run))

    async def _all(self, items: Sequence[Item], work: Callable[[int, Item], Awaitable[Any]]) -> list[Any]:
        results: list[Any] = [None] * len(items)

        async def run(index: int, item: Item) -> None:
            try:
                results[index] = await work(index, item)
            except EngineFailed:
                raise
            except NinelivesError as error:
                raise _named(error, index) from None

        async with aclosing(as_finished(items, run, self.window)) as finished:
            async for _ in finished:
                pass
        return results

    async def _run(self, index: int, item: Item) -> Result:
        _check_single(item)
        return await self.complete(item, self._presets(index, item))

    def _presets(self, index: int, item: Item) -> Presets:
        shared = self.shared
        group = 0 if item.stands_alone else shared.group
        return replace(shared, seed=sample_seed(shared.seed or 0, index), group=group)


def _check_single(item: Item) -> None:
    if not item.is_chat and is_list_of(item.prompt, PROMPT_TYPES):
        raise InvalidRequest(
            "prompt must be one text or one list of token ids, and not a list of those.", "prompt"
        )


def _named(error: NinelivesError, index: int) -> NinelivesError:
    """A copy, which has no traceback to keep the call's frames."""
    named = copy(error)
    named.args, named.index = (f"Item {index}: {error}",), index
    return named


def _joined(results: Sequence[Result]) -> Result:
    choices = [choice for result in results for choice in result.choices]
    for index, choice in enumerate(choices):
        choice.index = index
    counts = zip(*(msgspec.structs.astuple(result.usage) for result in results), strict=True)
    return msgspec.structs.replace(results[0], choices=choices, usage=Usage(*map(sum, counts)))
