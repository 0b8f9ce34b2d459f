"""Streams over HTTP from a server whose worker is paced: how long the worker idles, and the tokens wait."""

import gc
import json
import random
import re
import selectors
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks.host.figures import Figure
from benchmarks.host.model import MARK, age_ms
from benchmarks.host.worker import PACE_S, count_steps, read_steps
from ninelives.chaos.live.server import start_server

STREAMS = 256
MANY_STREAMS = 1000
TARGET_IDLE_PERCENT = 5.0
TARGET_WAIT_MS = 100.0
FULL = 0.9  # of the most rows; the idling counts from the first such step to the last
SILENCE_S = 30.0
PROMPT = "Say what time it is, and then say it again, for as long as you may."

_TOKEN = re.compile(MARK + rb"(\d{5})")


@dataclass
class Call:
    route: str
    tokens: int
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    prompt: str = PROMPT

    def request(self) -> bytes:
        prompt = (
            {"messages": [{"role": "user", "content": self.prompt}]}
            if "chat" in self.route
            else {"prompt": self.prompt}
        )
        body = json.dumps(prompt | {"max_tokens": self.tokens, "stream": True})
        head = f"POST {self.route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    @property
    def is_whole(self) -> bool:
        reply = b"".join(data for _, data in self.reads)
        return len(_TOKEN.findall(reply)) == self.tokens and b"data: [DONE]" in reply

    def waits_ms(self) -> Iterator[float]:
        """From the end of a token's step to its arrival here, which is a little later than it was sent."""
        return (age_ms(digits, at) for at, data in self.reads for digits in _TOKEN.findall(data))


def drive(port: int, calls: Iterable[Call], at_once: int) -> None:
    """It only stores what comes, and when, so that it takes far less time than the server."""
    unsent = iter(calls)
    with selectors.DefaultSelector() as selector:
        while True:
            if len(selector.get_map()) < at_once and (call := next(unsent, None)):
                connection = socket.create_connection(("127.0.0.1", port), timeout=SILENCE_S)
                connection.sendall(call.request())
                connection.setblocking(False)
                selector.register(connection, selectors.EVENT_READ, (connection, call.reads))
                ready = selector.select(0)
            elif not selector.get_map():
                return
            elif not (ready := selector.select(SILENCE_S)):
                raise SystemExit(f"The server sent nothing for {SILENCE_S:g} s.")
            for key, _ in ready:
                connection, reads = key.data
                if data := connection.recv(1 << 16):
                    reads.append((time.monotonic(), data))
                else:
                    selector.unregister(connection)
                    connection.close()


@dataclass
class LoadedModel:
    port: int
    host: psutil.Process
    log: Path

    def run(self, name: str, calls: list[Call], at_once: int, *, has_targets: bool = True) -> list[Figure]:
        before, host_s, client_s = (
            count_steps(self.log),
            sum(self.host.cpu_times()[:2]),
            time.thread_time(),
        )
        gc.disable()
        drive(self.port, calls, at_once)
        gc.enable()
        host_s, client_s = sum(self.host.cpu_times()[:2]) - host_s, time.thread_time() - client_s
        steps = read_steps(self.log)[before:]
        span_s = steps[-1].began + PACE_S - steps[0].began
        most = max(step.rows for step in steps)
        full = [index for index, step in enumerate(steps) if step.rows >= FULL * most]
        steps = steps[full[0] : full[-1] + 1]
        gaps_s = [step.idle_s for step in steps[1:]]
        idle_s, busy_s = sum(gaps_s), PACE_S * len(steps)
        waits_ms = [wait for call in calls for wait in call.waits_ms()]
        cuts = quantiles(waits_ms, n=100)
        return [
            Figure(f"{name}: lost", sum(not call.is_whole for call in calls), "", 0, f"of {len(calls):,}"),
            Figure(
                "  missing from the fullest step",
                at_once - most,
                "",
                0 if has_targets and len(calls) == at_once else None,
            ),
            Figure(
                "  the worker idles",
                100 * idle_s / (idle_s + busy_s),
                "%",
                TARGET_IDLE_PERCENT if has_targets else None,
                f"median gap {1000 * median(gaps_s):.2f} ms; the host took {host_s / span_s:.0%} of a core "
                f"({1e6 * host_s / len(waits_ms):.0f} µs a token), the client {client_s / span_s:.0%}",
            ),
            Figure(
                "  the longest wait of a token",
                max(waits_ms),
                "ms",
                TARGET_WAIT_MS if has_targets else None,
                f"median {cuts[49]:.1f}, p99 {cuts[98]:.1f}, of {len(waits_ms):,}",
            ),
        ]


async def measure(model: str, folder: Path, tokens: int) -> list[Figure]:
    log, chat = folder / "streams", "/v1/chat/completions"
    words = [
        "benchmarks.host.server",
        model,
        "--step-log",
        str(log),
        "--load-format",
        "dummy",
        "--kernels",
        "cpu",
    ]
    words += ["--no-warm-spare", "--max-num-seqs", str(MANY_STREAMS), "--max-num-batched-tokens", "8192"]
    words += ["--num-gpu-blocks-override", "131072"]
    async with start_server(words) as server:
        port = next(one.laddr.port for one in server.host.net_connections() if one.status == "LISTEN")
        loaded, lengths = LoadedModel(port, server.host, log), random.Random(0)
        drive(port, [Call(chat, 2)], 1)  # the template is compiled at its first use
        turnover = [Call(chat, lengths.randint(tokens // 8, tokens // 2)) for _ in range(4 * STREAMS)]
        return [
            *loaded.run(
                f"{STREAMS} completions", [Call("/v1/completions", tokens) for _ in range(STREAMS)], STREAMS
            ),
            *loaded.run(f"{STREAMS} chats", [Call(chat, tokens) for _ in range(STREAMS)], STREAMS),
            *loaded.run(f"{STREAMS} chats, each replaced as it ends", turnover, STREAMS),
            *loaded.run(
                f"{MANY_STREAMS:,} chats",
                [Call(chat, tokens // 2) for _ in range(MANY_STREAMS)],
                MANY_STREAMS,
                has_targets=False,
            ),
        ]
