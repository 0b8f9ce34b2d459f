"""A thousand streams are open at once, and each gets just what it would have got alone."""

import asyncio
import os
import signal

import pytest

from ninelives.chaos.live.catalogue import CHAT, Call
from ninelives.chaos.live.client import difference, open_session, send
from ninelives.cli.limits import allow_many_sockets
from tests.support.servers import run_server

STREAMS = 1000
CALLS = [
    Call(
        str(seed),
        CHAT,
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "seed": seed,
            "max_tokens": 5 + seed,
            "ignore_eos": True,
        },
    )
    for seed in range(20)
]


@pytest.mark.slow
async def test_a_thousand_open_streams_finish_with_none_lost(tiny):
    allow_many_sockets()
    with run_server(tiny) as server:
        async with open_session(server.url) as session:
            alone = [await send(session, call, stream=False) for call in CALLS]
            worker = server.status()["workers"][0]["pid"]
            os.kill(worker, signal.SIGSTOP)  # so that none ends before the last has begun
            streams = asyncio.gather(*(send(session, CALLS[n % 20], stream=True) for n in range(STREAMS)))

            def are_all_open():
                requests = server.status()["requests"]
                return requests["queued"] + requests["running"] == STREAMS

            await asyncio.to_thread(server.wait_for, are_all_open)
            os.kill(worker, signal.SIGCONT)
            replies = await streams
    assert [reply.token_count for reply in alone] == list(range(5, 25))
    assert {reply.failure or difference(reply, alone[n % 20]) for n, reply in enumerate(replies)} == {None}
