"""Gets the file behind a URL, from the network or from the allowed folder, within its limits."""

import asyncio
from functools import partial

from yarl import URL

from ninelives.actors.memory import Charge
from ninelives.actors.sandbox import FairQueue
from ninelives.actors.threads import Threads
from ninelives.media.downloads import Downloader, parse_url
from ninelives.media.files import find_file, read_file
from ninelives.media.protocol import Refused, file_too_large
from ninelives.specs.media import KindLimits, MediaSpec

MAX_URL_CHARS = 8192
MAX_FETCHES, MAX_TENANT_FETCHES = 24, 8  # at once
MAX_WAITING = 1024  # of one tenant
QUEUE_TIMEOUT_S = 60.0

_NO_URL = "is not a valid URL; give one that starts with https:, http:, data: or file:"


class Fetcher:
    def __init__(self, spec: MediaSpec) -> None:
        self._folder = spec.allowed_folder
        self._downloader = Downloader(spec, MAX_FETCHES)
        self._queue = FairQueue(MAX_FETCHES, MAX_TENANT_FETCHES)
        self._threads = Threads(4)

    async def fetch(self, text: str, limits: KindLimits, charge: Charge) -> bytes:
        """`charge` grows by the file's size. Raises Refused, or as `charge` does."""
        url, account = _parse(text), charge.account
        async with self._queue.turn(account.tenant, "URL", "fetched", MAX_WAITING, QUEUE_TIMEOUT_S):
            with account.charge() as meanwhile:
                try:
                    async with asyncio.timeout(limits.fetch_s):
                        get = self._read if url.scheme == "file" else self._downloader.download
                        data = await get(url, limits.file_bytes, meanwhile)
                except TimeoutError:
                    raise Refused(
                        f"was not fetched within {limits.fetch_s:g} s; send the file as a data URL"
                    ) from None
        charge.grow(len(data))
        return data

    def close(self) -> None:
        self._downloader.close()

    async def _read(self, url: URL, max_bytes: int, charge: Charge) -> bytes:
        if self._folder is None:
            raise Refused("names a file, and the server has no --allowed-local-media-path; send a data URL")
        path, size = await self._threads.run(partial(find_file, url, self._folder), charge.account, 0)
        if size > max_bytes:
            raise file_too_large(max_bytes)
        return await self._threads.run(partial(read_file, path, size), charge.account, size)


def _parse(text: str) -> URL:
    """Parse a URL. Parsers disagree on what a backslash or a control character means, so both are refused."""
    if len(text) > MAX_URL_CHARS:
        raise Refused(
            f"is no data URL, and has more than the {MAX_URL_CHARS} characters that another may have"
        )
    try:
        url = parse_url(text := text.strip())
        if url.scheme in ("http", "https", "file") and text.isprintable() and "\\" not in text:
            return url
    except ValueError:
        pass
    raise Refused(_NO_URL)
