"""Fetches a file over HTTP, only from addresses that a client may make the server call.

Each URL is parsed once and its host resolved once, and the connection goes to the checked addresses.
"""

import asyncio
import io
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import quote, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from ninelives.actors.memory import Charge
from ninelives.config.media import host_of
from ninelives.errors import NinelivesError
from ninelives.media.addresses import is_public
from ninelives.media.protocol import Refused, file_too_large
from ninelives.specs.media import MediaSpec

MAX_REDIRECTS = 5
BUFFER_BYTES = 1 << 20  # what a connection and its decompressor hold

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "ninelives", "Accept-Encoding": "identity"}
_UNFIT = re.compile(r"[^\w.~!$&'()*+,;=:@/?\[\]%-]|%(?![0-9A-Fa-f]{2})", re.ASCII)  # for a path or a query

Address = IPv4Address | IPv6Address


def parse_url(text: str) -> URL:
    """The path and the query keep their spelling, as a signature may cover it. Raises ValueError."""
    url, given = URL(text), urlsplit(text)
    path, query = (
        _UNFIT.sub(lambda unfit: quote(unfit[0], errors="surrogateescape"), part)
        for part in (given.path, given.query)
    )
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


class _Checked(AbstractResolver):
    """Answers with the addresses that were checked, so a name cannot change its meaning in between."""

    def __init__(self, addresses: list[Address]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


class Downloader:
    def __init__(self, spec: MediaSpec, threads: int) -> None:
        self._spec = spec
        self._pool = ThreadPoolExecutor(threads)  # a name server that is slow must not fill the loop's own

    async def download(self, url: URL, max_bytes: int, charge: Charge) -> bytes:
        """`charge` grows with the file. The caller sets the deadline. Raises Refused, or as `charge` does."""
        subject = "has a URL"
        with charge.account.charge(BUFFER_BYTES):
            for _ in range(1 + MAX_REDIRECTS):
                addresses = await self._check(url, subject)
                if isinstance(answer := await _get(url, addresses, max_bytes, charge), bytes):
                    return answer
                if not self._spec.follows_redirects:
                    raise Refused("has a URL that redirects, and this server follows none; give the last URL")
                url, subject = answer, "redirects to a URL"
        raise Refused(f"redirects more than {MAX_REDIRECTS} times; give the last URL")

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def _check(self, url: URL, subject: str) -> list[Address]:
        """Return the addresses that may be called for this URL.

        An internal name gets the same answer as one that does not exist, so no client can list them.
        """
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise Refused(f"{subject} that is not http or https with a host")
        is_named = host_of(url) in self._spec.allowed_domains
        if self._spec.allowed_domains and not is_named:
            raise Refused(
                f"{subject} whose host is not in --allowed-media-domains; send the file as a data URL"
            )
        try:
            addresses = [ip_address(url.raw_host)]
        except ValueError:
            addresses = await self._resolve(url.raw_host)
        if is_named and not addresses:
            raise Refused(f"{subject} whose host cannot be found")
        if not addresses or not (is_named or all(map(is_public, addresses))):
            raise Refused(
                f"{subject} whose host is unknown or has an address that is not public; send the file as a "
                "data URL, or name the host in --allowed-media-domains"
            )
        # Each address that is tried takes a socket, so only the first of each family is.
        return [addresses[0], *[one for one in addresses if one.version != addresses[0].version][:1]]

    async def _resolve(self, host: str) -> list[Address]:
        look_up = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._pool, look_up)
            return list(dict.fromkeys(ip_address(address[0]) for *_, address in found))
        except (OSError, ValueError):
            return []


async def _get(url: URL, addresses: list[Address], max_bytes: int, charge: Charge) -> bytes | URL:
    """The file, or where it has moved. A session lasts for one hop, so no cookie or connection is shared."""
    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(resolver=_Checked(addresses), force_close=True),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=_HEADERS,
                trust_env=False,
            ) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return url.join(parse_url(response.headers["Location"]))
            if response.status != 200:
                status = f" (status {response.status})" if all(map(is_public, addresses)) else ""
                raise Refused(f"cannot be fetched, as its host did not give the file{status}")
            return await _read(response, max_bytes, charge)
    except NinelivesError:
        raise
    except aiohttp.ClientSSLError:
        raise Refused("cannot be fetched, as its host's certificate or TLS was not accepted") from None
    except aiohttp.ClientConnectorError:
        raise Refused("cannot be fetched, as its host cannot be reached") from None
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError):
        raise Refused(
            "cannot be fetched, as its URL or its host's answer is cut short or malformed"
        ) from None


async def _read(response: aiohttp.ClientResponse, max_bytes: int, charge: Charge) -> bytes:
    """Read the body. The limit applies to its size after any decompression."""
    if (response.content_length or 0) > max_bytes:
        raise file_too_large(max_bytes)
    file = io.BytesIO()
    async for part in response.content.iter_chunked(1 << 16):
        if file.tell() + len(part) > max_bytes:
            raise file_too_large(max_bytes)
        charge.grow(len(part) * 9 // 8)  # the buffer keeps an eighth in reserve
        file.write(part)
        await asyncio.sleep(0)
    return file.getvalue()
