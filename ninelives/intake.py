"""Takes a call from its unchecked input to requests in the tree, and charges what it holds on the way."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Callable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ninelives.actors.memory import Account, Charge
from ninelives.actors.threads import Lanes
from ninelives.config.fields import read_field
from ninelives.config.resolve import Deployment
from ninelives.lifecycle.costs import MAX_WEIGHED_ITEMS, held_bytes, weigh
from ninelives.lifecycle.grammars import GrammarChecker
from ninelives.lifecycle.media import ChatMedia, MediaReader, count_parts, take_media
from ninelives.lifecycle.options import LARGE_OPTIONS, MAX_BATCH_SIZE, MAX_TOKENIZED
from ninelives.lifecycle.presets import Presets
from ninelives.lifecycle.record import RequestRecord
from ninelives.lifecycle.replay import check_origin, replay, replaying_bytes
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.validation import Validator, ValidRequest
from ninelives.lifecycle.waiting import WaitingLine
from ninelives.media.items import MediaSource
from ninelives.media.loader import MediaLoader
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree

Validate = Callable[[], list[ValidRequest]]
T = TypeVar("T")

INLINE_SIZE = 2048  # characters or token ids; a larger input is prepared in a thread
INLINE_ITEMS = 1 << 13  # texts, lists and mappings; more are weighed in a thread
# This is charged for each item that is weighed, which also sends a long weighing to the threads for large
# work.
WEIGHING_BYTES = 10


class UncheckedCall(NamedTuple):
    """A call as its caller made it. Nothing in it has been checked."""

    prompt: object  # or the messages
    options: Mapping[str, Any]
    charge: Charge  # grows by what its requests hold
    is_chat: bool
    presets: Presets


class Intake:
    """Validates an engine's calls and submits their requests. It runs on the engine's event loop."""

    def __init__(
        self, deployment: Deployment, tokenizer: Tokenizer, generation: Mapping[str, Any], tree: Tree
    ) -> None:
        self.validator = Validator(deployment, tokenizer, generation)
        self.validator.adapters.in_use = tree.requests.adapters
        self.grammars = GrammarChecker(deployment.worker.vocabulary)
        self.media_loader = MediaLoader(deployment)
        self.media_kinds = deployment.media.kinds if deployment.media else ()
        self.line = WaitingLine(
            tree.requests, tree.budget, deployment.settings.queue_timeout, tree.gate.paused_s
        )
        self.deployment = deployment
        self.tokenizer = tokenizer
        self.tree = tree
        self._max_length = deployment.worker.max_length
        self._media = MediaReader(self.media_loader, self.validator.too_long)
        self._threads = Lanes(tree.is_using_the_cpu)
        self._loop = asyncio.get_running_loop()

    async def submit(self, call: UncheckedCall, record: RequestRecord | None) -> list[Request]:
        """Validate a call and queue its requests. With a record, they go on from where that ends."""
        account = call.charge.account
        self._check_origin(record)
        valids = await self.check(call, will_run=True, record=record)
        with self.validator.adapters.holding(valids[0].adapter):
            replayed = await self._replay(record, valids, account) if record else []
            await self._wait_to_submit(account, len(valids))
        self._check_origin(record)  # the weights may have changed meanwhile
        account.check()
        return self.tree.submit(valids, account.tenant, replayed)

    async def check(
        self, call: UncheckedCall, *, will_run: bool, record: RequestRecord | None = None
    ) -> list[ValidRequest]:
        """Validate a call, charge what its requests hold, and check its grammar in the sandbox."""
        prompt, options, charge, is_chat, presets = call
        async with self._preparing(account := charge.account):
            must_fit = options.get("truncate_prompt_tokens") is None
            validate, size_bytes = partial(self.validator.completion, prompt, options), 0
            if is_chat:
                prompt, media = await self._read_media(prompt, options, charge, must_fit, record)
                begun_s = record.local_time_s if record else presets.local_time_s
                size_bytes = media.preparing_bytes
                validate = partial(self.validator.chat, prompt, options, begun_s, media)
            size_bytes += await self._cost(prompt, options, account, is_chat=is_chat, must_fit=must_fit)
            valids = await self._prepare(validate, account, size_bytes)
            charge.grow(held_bytes(valids))
            if grammar_spec := valids[0].grammar_spec:
                await self.grammars.check(grammar_spec, len(valids), account.tenant, will_run=will_run)
        return presets.apply(valids, is_seeded=options.get("seed") is not None)

    async def tokenize(self, text: object, add_special_tokens: object, account: Account) -> list[int]:
        async with self._preparing(account):
            size_bytes = await self._cost(text, {}, account, is_chat=False, must_fit=False)
            work = partial(self.validator.tokenize, text, add_special_tokens)
            return await self._compute(work, account, size_bytes)

    async def tokenize_chat(self, messages: object, options: Mapping[str, Any], charge: Charge) -> list[int]:
        async with self._preparing(account := charge.account):
            messages, media = await self._read_media(messages, options, charge, must_fit=False)
            size_bytes = await self._cost(messages, options, account, is_chat=True, must_fit=False)
            work = partial(self.validator.tokenize_chat, messages, options, media)
            return await self._compute(work, account, size_bytes + media.preparing_bytes)

    async def fetch_images(self, urls: Sequence[str], charge: Charge) -> dict[str, bytes]:
        sources = [MediaSource("image", f"Image {n} in messages", url) for n, url in enumerate(urls, 1)]
        async with self._preparing(charge.account):
            return await self._media.fetch(sources, charge)

    def _check_origin(self, record: RequestRecord | None) -> None:
        if record:
            check_origin(record, self.tree.switchboard.weights.version.fingerprint)

    async def _wait_to_submit(self, account: Account, count: int) -> None:
        """Wait for room and an open gate at once, since a call gets its weights as it is submitted."""
        await self.line.wait_to_submit(account, count)
        while not self.tree.gate.is_open:
            async with self._preparing(account):
                await self.tree.gate.wait(self.deployment.settings.queue_timeout)
            await self.line.wait_to_submit(account, count)

    async def _replay(
        self, record: RequestRecord, valids: list[ValidRequest], account: Account
    ) -> list[Request]:
        vocab_size = self.deployment.worker.model.vocab_size
        async with self._preparing(account):
            work = partial(replay, record, valids, self.tokenizer, vocab_size)
            size_bytes = replaying_bytes(record, valids[0])
            replayed = await self._compute(work, account, size_bytes)
            with account.charge(size_bytes):  # until the stream charges for the logs
                await self.grammars.check_outputs(account.tenant, replayed)
        return replayed

    async def _read_media(
        self,
        messages: object,
        options: Mapping[str, Any],
        charge: Charge,
        must_fit: bool,
        record: RequestRecord | None = None,
    ) -> tuple[Any, ChatMedia]:
        """Return the messages with a mark in place of each image and video, and the decoded media."""
        parts, take = count_parts(messages), partial(take_media, messages, self.media_kinds)
        size_bytes = WEIGHING_BYTES * parts if parts > INLINE_ITEMS else 0
        messages, sources = await self._compute(take, charge.account, size_bytes) if parts else (messages, [])
        if not sources:
            return messages, ChatMedia()
        salt = read_field("cache_salt", options.get("cache_salt") or "", str)
        max_tokens = self._max_length if must_fit else max(MAX_TOKENIZED, self._max_length)
        files = record.files if record else None
        media = await self._media.load(sources, charge, salt=salt, max_tokens=max_tokens, recorded=files)
        return messages, media

    async def _cost(
        self, prompt: object, options: Mapping[str, Any], account: Account, *, is_chat: bool, must_fit: bool
    ) -> int:
        """The bytes that preparing an input takes, or 0 for one that is too small to count."""
        if _is_small_call(prompt, options):
            return 0
        weight = weigh(prompt, options, INLINE_ITEMS)
        for max_items in (8 * INLINE_ITEMS, MAX_WEIGHED_ITEMS // 4, MAX_WEIGHED_ITEMS):
            if not weight.is_whole:
                work = partial(weigh, prompt, options, max_items)
                weight = await self._threads.run(work, account, WEIGHING_BYTES * max_items)
        if must_fit and is_chat:
            self.validator.check_arguments(weight.arguments)
        is_one_text = is_chat or isinstance(prompt, str)
        most = self._max_length if must_fit and is_one_text else max(MAX_TOKENIZED, MAX_BATCH_SIZE)
        return weight.preparing_bytes(max(most, self._max_length), is_chat=is_chat)

    async def _prepare(self, validate: Validate, account: Account, size_bytes: int) -> list[ValidRequest]:
        """Run the validation. The simulator overrides this, since a thread would leave its virtual time."""
        return await self._compute(validate, account, size_bytes)

    async def _compute(self, work: Callable[[], T], account: Account, size_bytes: int) -> T:
        return await self._threads.run(work, account, size_bytes) if size_bytes else work()

    @asynccontextmanager
    async def _preparing(self, account: Account) -> AsyncIterator[None]:
        """Hold a place in the queue meanwhile, so that the queue's limit also bounds the work for threads."""
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "This engine was opened on another event loop; hand the call to that one, "
                "as with asyncio.run_coroutine_threadsafe."
            )
        await self.line.wait_to_prepare(account)
        self.tree.requests.begin_preparing(account.tenant)
        try:
            async with account.interruptible():
                yield
        finally:
            self.tree.requests.end_preparing(account.tenant)


def _is_small_call(prompt: object, options: Mapping[str, Any]) -> bool:
    return _is_small(prompt) and not any(_has_content(options.get(name)) for name in LARGE_OPTIONS)


def _has_content(value: object) -> bool:
    """Whether an unchecked option is set. `bool` would raise for an array."""
    return bool(value) if isinstance(value, str | list | tuple | dict) else value is not None


def _is_small(value: object, depth: int = 0) -> bool:
    """Whether preparing an input takes less time than handing it to a thread.

    That is a short text or list of token ids, or a few short prompts or plain messages.
    """
    if isinstance(value, str):
        return len(value) <= INLINE_SIZE >> depth
    if isinstance(value, Mapping) and len(value) <= 4:
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    if depth == 0 and len(value) <= INLINE_SIZE and set(map(type, value)) == {int}:
        return True
    return depth < 2 and len(value) <= 8 and all(_is_small(item, depth + 1) for item in value)
