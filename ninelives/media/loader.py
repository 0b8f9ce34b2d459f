"""Turns a client's images and videos into pixels, by way of the cache and the sandbox."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio
import msgspec

from ninelives.actors.memory import MIB, Charge
from ninelives.actors.sandbox import FairQueue, Fork, ForkFailed, Sandbox
from ninelives.actors.threads import Threads
from ninelives.config.resolve import Deployment
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest, TooLarge
from ninelives.machine import thread_count
from ninelives.media.cache import Key, MediaCache, held_bytes
from ninelives.media.content import Content, as_file, content_of, is_data_url, is_pillow_image
from ninelives.media.items import Media, MediaKind, MediaSource, TowerInput
from ninelives.media.protocol import (
    Layout,
    Refusal,
    Refused,
    Task,
    check_pixels,
    check_tokens,
    file_too_large,
)
from ninelives.specs.media import MediaSpec

if TYPE_CHECKING:
    from ninelives.media.fetching import Fetcher

SANDBOX_MODULE = "ninelives.media.sandbox"
CPU_LIMIT_S = {"image": 20.0, "video": 180.0}  # of processor time
# A fork that is frozen, or gets no core, is ended after this many times its CPU limit by the clock.
WALL_CLOCK_FACTOR = 3.0
START_TIMEOUT_S = 60.0
QUEUE_TIMEOUT_S = {"image": 60.0, "video": 300.0}
MAX_WAITING = 1024  # of one tenant, for each kind
BASE_MEMORY_BYTES = 512 * MIB  # of a fork, beside what its file and the limit on pixels add
_BYTES_PER_PIXEL = 20  # an image is held a few times over, at four bytes a pixel
_MAX_LAYOUT_BYTES = 4 * MIB


class MediaLoader:
    """Its methods raise InvalidRequest, which names the source's field, or EngineBusy or EngineFailed.

    A call that fails leaves its charge as it was.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._spec = spec = deployment.media
        self._sandbox = Sandbox(SANDBOX_MODULE, msgspec.msgpack.encode(spec and spec.processing))
        self._cache = MediaCache(spec.cache_bytes if spec else 0)
        self._fetcher: Fetcher | None = None
        self._is_closed = False

    def check_counts(self, sources: Sequence[MediaSource]) -> None:
        counts = dict.fromkeys(("image", "video"), 0)
        for source in sources:
            counts[source.kind] += 1
            if counts[source.kind] > (limit := self._spec_for(source).limits[source.kind].per_prompt):
                total = sum(one.kind == source.kind for one in sources)
                raise (TooLarge if limit else InvalidRequest)(
                    f"{source.field} is one {source.kind} too many: the prompt has {total}, and the limit is "
                    f"{limit}; send fewer, or raise --limit-mm-per-prompt.",
                    source.field,
                )

    async def fetch(self, source: MediaSource, charge: Charge) -> bytes | None:
        """The file behind a URL, by whose size `charge` grows. None if the source holds its own content."""
        spec = self._spec_for(source)
        if not isinstance(source.source, str) or is_data_url(source.source):
            return None
        if self._fetcher is None:
            from ninelives.media.fetching import Fetcher  # the library does not otherwise load aiohttp

            self._fetcher = Fetcher(spec)
        with _naming(source):
            return await self._fetcher.fetch(source.source, spec.limits[source.kind], charge)

    async def load(self, source: MediaSource, charge: Charge, *, salt: str, max_tokens: int) -> Media:
        """Decode a data URL, a file's bytes or a Pillow image. `charge` grows by what the result holds."""
        spec, account = self._spec_for(source), charge.account
        with _naming(source), account.charge() as for_file:
            content = await self._content(source, spec, for_file)
            key = Key(account.tenant, salt, source.kind, await content.digest())
            if (media := self._cache.get(key)) is None:
                media = await self._decode_in_turn(key, content, spec, for_file, max_tokens)
            check_tokens(sum(one.length for one in media.inputs), max_tokens)
        charge.grow(held_bytes([len(one.pixels) for one in media.inputs]))
        return media

    async def aclose(self) -> None:
        self._is_closed = True
        with anyio.CancelScope(shield=True):
            await self._sandbox.aclose()
        if self._fetcher:
            self._fetcher.close()
        self._cache.clear()

    @cached_property
    def _queues(self) -> dict[MediaKind, FairQueue]:
        """No video holds up an image, and one tenant's files leave as many places to the others."""
        share = min(max(thread_count() // 4, 1), 4)
        return {"image": FairQueue(2 * share, share), "video": FairQueue(2, 1)}

    @cached_property
    def _thread(self) -> Threads:
        """The one thread that saves Pillow images.

        Two calls may have the same image, which is not thread-safe.
        """
        return Threads(1)

    def _spec_for(self, source: MediaSource) -> MediaSpec:
        if self._is_closed:
            raise EngineFailed("The engine was closed.")
        if self._spec is None or source.kind not in self._spec.limits:
            what = "an image" if source.kind == "image" else "a video"
            takes = "text and images" if self._spec else "text"
            raise InvalidRequest(
                f"{source.field} is {what}, and this model, as it is served, takes only {takes}.",
                source.field,
            )
        return self._spec

    async def _content(self, source: MediaSource, spec: MediaSpec, charge: Charge) -> Content:
        if source.kind == "image" and is_pillow_image(image := source.source):
            check_pixels(*image.size, spec.processing.max_source_pixels)
            file = await self._thread.run(
                partial(as_file, image), charge.account, 5 * image.width * image.height
            )
            charge.grow(len(file))
            return content_of(file, "image")
        content = content_of(source.source, source.kind)
        if content.file_bytes > (max_bytes := spec.limits[source.kind].file_bytes):
            raise file_too_large(max_bytes)
        return content

    async def _decode_in_turn(
        self, key: Key, content: Content, spec: MediaSpec, charge: Charge, max_tokens: int
    ) -> Media:
        kind, processing = key.kind, spec.processing
        memory_bytes = BASE_MEMORY_BYTES + 4 * content.size + _BYTES_PER_PIXEL * processing.max_source_pixels
        if kind == "video" and processing.videos:
            memory_bytes += 9 * processing.videos.max_pixels  # as frames, as spans and as bytes
        task = Task(
            kind=kind,
            encoding=content.encoding,
            max_tokens=max_tokens,
            cpu_s=CPU_LIMIT_S[kind],
            memory_bytes=memory_bytes,
        )
        async with self._queues[kind].turn(key.tenant, kind, "decoded", MAX_WAITING, QUEUE_TIMEOUT_S[kind]):
            if media := self._cache.get(key):  # the one before it in line may have been the same
                return media
            media = await self._decode(task, content, processing.vision.token_size, charge)
            if not self._is_closed:
                self._cache.put(key, media, charge.account.budget)
            return media

    async def _decode(self, task: Task, content: Content, token_size: int, charge: Charge) -> Media:
        before = charge.size_bytes
        for _ in range(2):  # the process may have been killed, even long ago
            try:
                charge.resize(before)
                async with self._sandbox.fork(START_TIMEOUT_S, WALL_CLOCK_FACTOR * task.cpu_s) as fork:
                    await fork.send(msgspec.msgpack.encode(task))
                    await fork.send_parts(content.size, content.parts())
                    return await _receive(fork, task.kind, token_size, charge)
            except ForkFailed as failure:
                if (cause := failure.cause) not in ("unstarted", "killed"):
                    break
        if cause == "unstarted":
            raise EngineBusy("The process that decodes media failed to start; try again shortly.")
        if cause in ("timeout", "frozen"):
            raise Refused(f"takes more than {task.cpu_s:g} s to decode; send a smaller {task.kind}")
        raise Refused("crashed its decoder; save it again, or in another format")


async def _receive(fork: Fork, kind: MediaKind, token_size: int, charge: Charge) -> Media:
    """Read a fork's answer.

    It has decoded a client's bytes, so what it sends is checked against what it announced.
    """
    try:
        answer = msgspec.msgpack.decode(await fork.receive(_MAX_LAYOUT_BYTES), type=Layout | Refusal)
    except msgspec.DecodeError:
        raise ForkFailed("crashed") from None
    if isinstance(answer, Refusal):
        raise Refused(answer.reason, is_too_large=answer.is_too_large)
    await charge.reserve(held_bytes([span.size_bytes for span in answer.spans]))
    inputs = []
    for span in answer.spans:
        pixels = await fork.receive(span.size_bytes)
        if len(pixels) != span.size_bytes or span.height % token_size or span.width % token_size:
            raise ForkFailed("crashed")
        length = span.height * span.width // token_size**2
        inputs.append(TowerInput(length, span.digest, span.frames, span.height, span.width, pixels))
    return Media(kind, answer.placeholder, answer.text, tuple(inputs))


@contextmanager
def _naming(source: MediaSource) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        kind = TooLarge if error.refusal.is_too_large else InvalidRequest
        raise kind(f"{source.field} {error.refusal.reason}.", source.field) from None
