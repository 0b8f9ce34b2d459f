"""URLs. Every server here is on loopback, and names are resolved by a stub.

An address that is not on loopback is tried only as a pure function, or with the connecting function replaced.
"""

import asyncio
import gzip
import os
import socket
import ssl
from contextlib import aclosing
from ipaddress import ip_address
from urllib.parse import quote

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from ninelives.actors.memory import MIB, MemoryBudget
from ninelives.errors import InvalidRequest, OverBudget, TooLarge
from ninelives.media import downloads, files
from ninelives.media.addresses import is_public
from ninelives.media.items import MediaSource
from ninelives.media.protocol import Refused
from tests.http.certificates import make_certificate
from tests.support.media import FIELD, media_loader, new_charge

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"]
INTERNAL = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.0.1 172.16.0.1 192.0.0.9
    192.0.2.1 192.88.99.1 192.168.0.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1
    ::ffff:10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:a00:1::1
    fc00::1 fe80::1 fe80::1%lo fec0::1 ff02::1 ff0e::1
""".split()  # noqa: SIM905
NOT_PUBLIC = "unknown or has an address that is not public"


async def fetch(loader, url, charge=None):
    return await loader.fetch(MediaSource("image", FIELD, url), charge or new_charge())


@pytest.fixture
def names(monkeypatch):
    """What each name resolves to. Numbers are read as the system reads them, and no name server is asked."""
    known, real = {}, socket.getaddrinfo

    def look_up(host, port, *arguments, **options):
        addresses = known.get(host, [host])
        addresses = addresses() if callable(addresses) else addresses
        options = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [entry for one in addresses for entry in real(one, port, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def hops(monkeypatch, names):
    """Takes the network's place. A URL redirects to its `to`, or else is a file."""
    made = []

    async def get(url, addresses, max_bytes, charge):
        made.append([str(one) for one in addresses])
        return URL(url.query["to"]) if "to" in url.query else b"file"

    monkeypatch.setattr(downloads, "_get", get)
    return made


@pytest.fixture
async def site(names):
    async def answer(request):
        server.calls.append(request)
        match request.path:
            case "/go":
                return web.Response(
                    status=302, headers={"Location": request.query["to"], "Set-Cookie": "a=b"}
                )
            case "/loop":
                return web.Response(status=307, headers={"Location": "loop"})
            case "/zip":
                body = gzip.compress(bytes(int(request.query["size"])))
                return web.Response(body=body, headers={"Content-Encoding": "gzip"})
            case "/file":
                return web.Response(body=bytes(int(request.query.get("size", 3))))
            case "/cut" | "/slow":
                response = web.StreamResponse(headers={"Content-Length": "9999"})
                await response.prepare(request)
                while request.path == "/slow" and request.transport:
                    await response.write(b"a")
                    await asyncio.sleep(0.02)
                request.transport and request.transport.close()
                return response
        return web.Response(status=418, text="an internal secret")

    app = web.Application()
    app.router.add_get("/{path}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        names["files.test"] = names["other.test"] = ["127.0.0.1"]
        server.calls, server.base = [], f"http://files.test:{server.port}"
        yield server


def test_only_addresses_of_the_internet_are_public():
    assert [one for one in PUBLIC + INTERNAL if is_public(ip_address(one))] == PUBLIC


async def test_every_address_of_every_hop_is_checked_before_it_is_called(tmp_path, names, hops):
    names |= {"public.test": PUBLIC, "inner.test": ["10.0.0.1"], "mixed.test": [PUBLIC[0], "10.0.0.1"]}
    hosts = ["inner.test", "mixed.test", "unknown.test", "10.0.0.1", "[::ffff:a00:1]", "public.test@10.0.0.1"]
    hosts += ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "0", "127。0。0。1"]
    async with aclosing(media_loader(tmp_path)) as loader:
        for host in hosts:
            with pytest.raises(InvalidRequest, match=f"has a URL whose host is {NOT_PUBLIC}"):
                await fetch(loader, f"http://{host}/")
            assert not hops
            with pytest.raises(InvalidRequest, match=f"redirects to a URL whose host is {NOT_PUBLIC}"):
                await fetch(loader, str(URL("https://public.test/").with_query(to=f"http://{host}/")))
            assert hops == [PUBLIC[:2]]
            hops.clear()
        assert await fetch(loader, "https://public.test/?to=http://public.test/") == b"file"
        with pytest.raises(InvalidRequest, match="redirects to a URL that is not http"):
            await fetch(loader, f"https://public.test/?to=file://{tmp_path}/config.json")


async def test_allowed_domains_shut_out_every_other_host(tmp_path, names, hops):
    names |= {"a.test": PUBLIC, "b.a.test": PUBLIC, "a.test.": PUBLIC, "inner.test": ["10.0.0.1"]}
    async with aclosing(
        media_loader(tmp_path, allowed_media_domains=["A.test", "inner.test", "::1"])
    ) as loader:
        for url in (
            "http://a.test",
            "HTTP://A.TEST.:8/",
            "http://a.test/?to=http://inner.test",
            "http://[0::1]",
        ):
            assert await fetch(loader, url) == b"file"
        for url in ("http://b.a.test", "http://a.test@b.a.test", "http://a.test/?to=http://b.a.test"):
            with pytest.raises(InvalidRequest, match="not in --allowed-media-domains"):
                await fetch(loader, url)
        for url in ("http://b.a.test\\@a.test", "http://a.\ntest", "ftp://a.test", "a.png", "http://[", ""):
            with pytest.raises(InvalidRequest, match="is not a valid URL"):
                await fetch(loader, url)
        assert await fetch(loader, "data:image/png;base64,") is await fetch(loader, b"file") is None


async def test_loopback_is_never_called_unless_it_is_named(tmp_path, site):
    async with aclosing(media_loader(tmp_path)) as loader:
        for host in ("files.test", "127.0.0.1"):
            with pytest.raises(InvalidRequest, match=NOT_PUBLIC):
                await fetch(loader, f"http://{host}:{site.port}/file")
    assert not site.calls


async def test_the_address_that_was_checked_is_the_one_that_is_called(tmp_path, site, names, monkeypatch):
    """The site passes for a public one here, and its name means something else at the second look."""
    answers = [["127.0.0.1"]]
    names["files.test"] = lambda: answers.pop() if answers else []
    monkeypatch.setattr(downloads, "is_public", lambda address: str(address) == "127.0.0.1")
    async with aclosing(media_loader(tmp_path)) as loader:
        assert await fetch(loader, f"{site.base}/file") == bytes(3)
        assert site.calls[0].host == f"files.test:{site.port}"
        with pytest.raises(InvalidRequest, match=r"\(status 418\)"):
            await fetch(loader, f"http://127.0.0.1:{site.port}/missing")


async def test_no_proxy_cookie_or_password_goes_along(tmp_path, site, monkeypatch):
    (tmp_path / "netrc").write_text("machine other.test login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{site.port}")
    url = f"http://ann:secret@files.test:{site.port}/go?to=//other.test:{site.port}/file"
    async with aclosing(media_loader(tmp_path, allowed_media_domains=["files.test", "other.test"])) as loader:
        assert await fetch(loader, url, charge := new_charge()) == bytes(3)
    assert charge.size_bytes == charge.account.budget.used_bytes == 3
    first, second = site.calls
    assert "Authorization" in first.headers
    assert not {"Authorization", "Cookie"} & set(second.headers)
    assert second._message.path == "/file"  # a proxy would get the whole URL


async def test_a_signed_url_keeps_its_spelling_also_through_a_redirect(tmp_path, site):
    signed = "/%66ile?by=a%2Fb%3Ac%7E%3d&list=1,2+3&at=[4]"
    async with aclosing(media_loader(tmp_path, allowed_media_domains=["files.test"])) as loader:
        for path in (signed, f"/go?to={quote(signed, safe='')}"):
            assert await fetch(loader, site.base + path) == bytes(3)
            assert site.calls[-1].raw_path == signed
        await fetch(loader, f"{site.base}/file?typed=é 5%#top")
        assert site.calls[-1].raw_path == "/file?typed=%C3%A9%205%25"


async def test_https_needs_a_trusted_certificate_for_the_urls_own_host(tmp_path, names, monkeypatch):
    async def send(request):
        return web.Response(body=b"file")

    names["files.test"] = ["127.0.0.1"]
    certificate, key = make_certificate(tmp_path, "site")
    (tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate, key)
    (app := web.Application()).router.add_get("/", send)
    await (server := TestServer(app, host="127.0.0.1")).start_server(ssl=tls)
    loader = media_loader(tmp_path, allowed_media_domains=["127.0.0.1", "files.test"])
    async with server, aclosing(loader):
        with pytest.raises(InvalidRequest, match="certificate"):
            await fetch(loader, f"https://127.0.0.1:{server.port}")
        monkeypatch.setenv("SSL_CERT_FILE", certificate)  # aiohttp read it as it was imported
        monkeypatch.setattr(
            aiohttp.connector, "_SSL_CONTEXT_VERIFIED", aiohttp.connector._make_ssl_context(True)
        )
        assert await fetch(loader, f"https://127.0.0.1:{server.port}") == b"file"
        with pytest.raises(InvalidRequest, match="certificate"):
            await fetch(loader, f"https://files.test:{server.port}")


async def test_a_fetch_keeps_to_its_limits_and_tells_no_secret(tmp_path, site, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "1")
    charge = new_charge()
    async with aclosing(media_loader(tmp_path, allowed_media_domains=["files.test"])) as loader:
        for path, kind, words in [
            (f"/file?size={MIB + 1}", TooLarge, "over the limit of 1,048,576 bytes"),
            (f"/zip?size={20 * MIB}", TooLarge, "over the limit of 1,048,576 bytes"),
            ("/cut?", InvalidRequest, "cut short"),
            ("/loop?", InvalidRequest, "redirects more than 5 times"),
            ("/go?to=http://[", InvalidRequest, "malformed"),
            ("/missing?", InvalidRequest, r"did not give the file\.$"),
        ]:
            with pytest.raises(kind, match=words) as caught:
                await fetch(loader, f"{site.base}{path}&key=secret", charge)
            assert "secret" not in str(caught.value)
            assert (caught.value.param, charge.account.budget.used_bytes) == (FIELD, 0)
        with pytest.raises(InvalidRequest, match="TLS"):
            await fetch(loader, f"https://files.test:{site.port}/file")
        assert await fetch(loader, f"{site.base}/zip?size={MIB}") == bytes(MIB)
        with pytest.raises(OverBudget):
            await fetch(loader, f"{site.base}/file?size={MIB}", new_charge(MemoryBudget(2 * MIB)))


async def test_vllms_variables_set_the_deadline_and_forbid_redirects(tmp_path, site, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    async with aclosing(media_loader(tmp_path, allowed_media_domains=["files.test"])) as loader:
        with pytest.raises(InvalidRequest, match="follows none"):
            await fetch(loader, f"{site.base}/go?to=/file")
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "0.2")
    async with aclosing(media_loader(tmp_path, allowed_media_domains=["files.test"])) as loader:
        with pytest.raises(InvalidRequest, match=r"not fetched within 0\.2 s"):
            await fetch(loader, f"{site.base}/slow")


async def test_only_regular_files_under_the_allowed_folder_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "1")
    (inside := tmp_path / "media").mkdir()
    (tmp_path / "media-2").write_bytes(b"outside")
    (inside / "a b.png").write_bytes(b"inside")
    (inside / "large").write_bytes(bytes(MIB + 1))
    os.mkfifo(inside / "pipe")
    for name, target in {"near": "a b.png", "far": "../media-2", "up": "..", "loop": "loop"}.items():
        (inside / name).symlink_to(target)
    (tmp_path / "link").symlink_to(inside)
    async with aclosing(media_loader(tmp_path)) as loader:
        with pytest.raises(InvalidRequest, match="has no --allowed-local-media-path"):
            await fetch(loader, f"file://{inside}/near")
    async with aclosing(media_loader(tmp_path, allowed_local_media_path=tmp_path / "link")) as loader:
        for url in (f"file://{inside}/a%20b.png", f"file://localhost{tmp_path}/link/near"):
            assert await fetch(loader, url) == b"inside"
        for name in (
            "/far",
            "/up/media-2",
            "/../media-2",
            "/%2e%2e%2fmedia-2",
            "-2",
            "/pipe",
            "/loop",
            "",
            "/%00",
        ):
            with pytest.raises(InvalidRequest, match="names no regular file"):
                await fetch(loader, f"file://{inside}{name}")
        with pytest.raises(TooLarge):
            await fetch(loader, f"file://{inside}/large")
    for name in ("far", "up/media-2", "pipe"):  # as if it had taken a file's place after the check
        with pytest.raises(Refused):
            files.read_file(inside / name, 9)
