"""Takes the pictures and videos out of a chat's messages, and fetches and decodes each of them once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

from ninelives.actors.memory import ID_BYTES, Charge
from ninelives.errors import InvalidRequest, TooLarge, record_mismatch
from ninelives.media.content import is_data_url
from ninelives.media.items import Media, MediaKind, MediaSource
from ninelives.media.loader import MediaLoader
from ninelives.text.history import MAX_MESSAGES
from ninelives.text.media_marks import MediaMark

# For all that one call has. Each is longer than one file can take with its wait, which has its own error.
CALL_LIMIT_S = {"fetch": 300.0, "decode": 900.0}
MAX_FETCHES = 4  # of one call, at a time

# By a part's type: its kind, and the keys that may hold its source. The forms are OpenAI's, vLLM's and
# transformers'.
_PARTS: dict[str, tuple[MediaKind, tuple[str, ...]]] = {
    "image_url": ("image", ("image_url",)),
    "input_image": ("image", ("image_url",)),
    "image_pil": ("image", ("image_pil",)),
    "image": ("image", ("image", "url")),
    "video_url": ("video", ("video_url",)),
    "video": ("video", ("video", "url")),
}
_ROLES = ("user", "tool", "function")


class ChatMedia(NamedTuple):
    items: Sequence[Media] = ()  # by the numbers of their marks
    files: tuple[bytes, ...] = ()  # what each distinct URL gave, for the request record

    @property
    def preparing_bytes(self) -> int:
        """Of the pad tokens, while the prompt is made."""
        return ID_BYTES * sum(one.length for item in self.items for one in item.inputs)


def count_parts(messages: object) -> int:
    """Of unchecked messages."""
    return sum(len(parts) for _, _, parts in _contents(messages))


def take_media(messages: object, kinds: Collection[MediaKind]) -> tuple[object, list[MediaSource]]:
    """Return unchecked messages with a mark for each part of these kinds, and those parts' sources.

    A part of another kind keeps only its type, so that its data is not weighed as if it were text.
    """
    sources: list[MediaSource] = []
    changed: dict[int, dict[str, Any]] = {}
    counts = Counter[MediaKind]()
    for index, message, parts in _contents(messages):
        for place, part in enumerate(parts):
            if not (
                isinstance(part, Mapping) and isinstance(name := part.get("type"), str) and name in _PARTS
            ):
                continue
            if index not in changed:
                changed[index] = {**message, "content": list(parts)}
            kind, stand_in = _PARTS[name][0], dict[str, Any](type=name)
            if kind in kinds:
                sources.append(_source(part, message.get("role"), counts))
            changed[index]["content"][place] = (
                MediaMark(kind, len(sources) - 1) if kind in kinds else stand_in
            )
    if not changed or not isinstance(messages, Sequence):
        return messages, sources
    return [changed.get(index, message) for index, message in enumerate(messages)], sources


class MediaReader:
    """Its methods raise what `MediaLoader` does. `too_long` refuses a prompt of at least so many tokens."""

    def __init__(self, loader: MediaLoader, too_long: Callable[[int], InvalidRequest]) -> None:
        self._loader = loader
        self._too_long = too_long

    async def load(
        self,
        sources: Sequence[MediaSource],
        charge: Charge,
        *,
        salt: str,
        max_tokens: int,
        recorded: Sequence[bytes] | None = None,
    ) -> ChatMedia:
        """`recorded` are the files of a call that was begun elsewhere. A URL may give another by now."""
        items: list[Media] = []
        loaded: dict[tuple[MediaKind, object], Media] = {}
        with _of_messages():
            self._loader.check_counts(sources)
        files, tokens = await self.fetch(sources, charge, recorded), 0
        async with _within_limits("decode"):
            for kind, field, given in sources:
                key = kind, given if isinstance(given, str | bytes) else id(given)
                if key not in loaded:
                    source = MediaSource(
                        kind, field, files.get(given, given) if isinstance(given, str) else given
                    )
                    loaded[key] = await self._loader.load(source, charge, salt=salt, max_tokens=max_tokens)
                items.append(loaded[key])
                if (tokens := tokens + sum(one.length for one in loaded[key].inputs)) > max_tokens:
                    break
        if tokens > max_tokens:
            error = self._too_long(tokens)
            raise TooLarge(str(error), error.param)
        return ChatMedia(items, tuple(files.values()))

    async def fetch(
        self, sources: Sequence[MediaSource], charge: Charge, recorded: Sequence[bytes] | None = None
    ) -> dict[str, bytes]:
        """By URL, in the order of the sources. Those that hold their own content are left out.

        They are not yet a prompt, as truncation may drop some, so only the URLs count against its limit.
        """
        linked = {url: one for one in sources if isinstance(url := one.source, str) and not is_data_url(url)}
        if recorded is not None and len(recorded) != len(linked):
            raise record_mismatch("it needs a file for each URL")
        waiting, files = iter(linked.items()), dict.fromkeys(linked, b"")

        async def fetch_in_turn() -> None:
            for url, source in waiting:
                files[url] = await self._loader.fetch(source, charge) or b""

        async with _within_limits("fetch"):
            self._loader.check_counts(list(linked.values()))
            if recorded is not None:
                return dict(zip(linked, recorded, strict=True))
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(MAX_FETCHES, len(linked))):
                        group.create_task(fetch_in_turn())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return files


@asynccontextmanager
async def _within_limits(verb: str) -> AsyncIterator[None]:
    try:
        with _of_messages():
            async with asyncio.timeout(CALL_LIMIT_S[verb]):
                yield
    except TimeoutError:
        message = f"The media in messages took over {CALL_LIMIT_S[verb]:g} s to {verb}; send less."
        raise InvalidRequest(message, "messages") from None


@contextmanager
def _of_messages() -> Iterator[None]:
    """An error's text names the picture, and its `param` the field that holds it."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(str(error), "messages") from None


def _contents(messages: object) -> list[tuple[int, Mapping[str, Any], list[object]]]:
    """Whatever is malformed is passed over here, and refused when the messages are read."""
    if not isinstance(messages, list | tuple) or len(messages) > MAX_MESSAGES:
        return []
    return [
        (index, message, parts)
        for index, message in enumerate(messages)
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list)
    ]


def _source(part: Mapping[str, Any], role: object, counts: Counter[MediaKind]) -> MediaSource:
    """It is named by its number, which is the same in every protocol's form of the chat."""
    kind, keys = _PARTS[part["type"]]
    counts[kind] += 1
    field = f"{kind.capitalize()} {counts[kind]} in messages"
    if role not in _ROLES:
        raise InvalidRequest(f"{field} is not in a user's turn or a tool's result.", "messages")
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(given, Mapping):
        given = given.get("url")
    if given is None:
        raise InvalidRequest(
            f"{field} has no URL. There is no store of files; send the {kind} as a data URL.",
            "messages",
        )
    return MediaSource(kind, field, given)
