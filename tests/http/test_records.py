"""A record that comes over HTTP is untrusted."""

import re

import msgspec
import pytest
from msgspec.structs import replace

from ninelives import DeltaRecord, RequestRecord
from ninelives.http import wire
from ninelives.http.ids import CallIds
from ninelives.http.record import Progress, entry, opening
from tests.http.local import KEYS, open_site
from tests.support.engines import open_engine

BODY = b'{"input": "Hello", "max_output_tokens": 4}'


async def send(site, name, record, body=BODY, **headers):
    own = {"Content-Type": "application/json", "x-api-key": KEYS.get(name, name), wire.RELAY: wire.VERSION}
    own[wire.RECORD_BYTES] = headers.get("size", str(len(record)))
    async with site.session.post("/v1/responses", data=record + body, headers=own) as reply:
        return reply.status, await reply.read()


def framed(value):
    return len(encoded := msgspec.msgpack.encode(value)).to_bytes(4, "little") + encoded


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_forged_or_oversized_record_gets_a_400(tiny):
    async with open_engine(tiny, host_memory_budget=64 << 20) as engine, open_site(engine) as site:
        record = RequestRecord(fingerprint=engine.fingerprint, seeds=(1,))
        start = opening(record, CallIds())
        good = start + entry(Progress(0, 0, DeltaRecord(0, (7,))))
        assert (await send(site, "ann", good))[0] == 200
        assert (await send(site, "wrong", good))[0] == 401
        for forged in (
            b"junk",
            good[:-1],
            good + b"\0",
            good + framed([-1]),
            good + framed([0, 0, [0, ["7"]]]),
            good + b"\0\0\1\0" + b"\x91" * (1 << 16),
            start + entry(Progress(0, 0, DeltaRecord(0, (7,) * 5))),
            start + entry(Progress(0, 0, DeltaRecord(0, (2**63,)))),
            opening(replace(record, fingerprint="other"), CallIds()),
            opening(replace(record, version=2), CallIds()),
            opening(record, CallIds(nonce="a" * 33)),
            *(opening(record, CallIds(), history) for history in (b"{", b"[7]", b"[" * 99 + b"]" * 99)),
            start + entry(Progress()) * (1 << 19),
        ):
            status, body = await send(site, "ann", forged)
            assert (status, msgspec.json.decode(body)["error"]["param"]) == (400, "record"), forged[:200]
        for size in ("0", "-1", "many", str(wire.MAX_RECORD_BYTES + 1), "100000"):
            assert (await send(site, "ann", good, size=size))[0] == 400
        assert (await send(site, "ann", good, BODY.replace(b"{", b'{"background": true,')))[0] == 400


async def test_another_tenants_record_does_not_give_its_response(tiny):
    async with open_engine(tiny) as engine, open_site(engine) as site:
        record = opening(RequestRecord(fingerprint=engine.fingerprint, seeds=(1,)), CallIds())
        (anns,) = set(re.findall(rb"resp_\w+", (await send(site, "ann", record))[1]))
        _, stored = await site.ask("ann", f"/v1/responses/{anns.decode()}")
        (bobs,) = set(re.findall(rb"resp_\w+", (await send(site, "bob", record, b'{"input": "Mine"}'))[1]))
        assert anns != bobs
        assert await site.ask("ann", f"/v1/responses/{anns.decode()}") == (200, stored)
        assert (await site.ask("bob", f"/v1/responses/{anns.decode()}"))[0] == 404
