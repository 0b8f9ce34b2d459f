"""How the host's time and memory grow when a prompt, a history, a tool list or an output grows tenfold.

The worker answers at once, so the model's own attention, which is quadratic, is left out. Time is the host's
CPU time. Memory is the peak of Python's allocations, in a pass of its own; the tokenizer's are bounded by its
slices, and are not seen.
"""

import gc
import random
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from benchmarks.host.figures import Figure
from benchmarks.host.model import MAX_LENGTH
from benchmarks.host.worker import command
from ninelives.chaos.live.hostile_clients import HostileClient, raw_call
from ninelives.config.declarations import read_settings
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from ninelives.http.server import listening
from ninelives.http.service import Service

Json = dict[str, Any]
USUAL = {"prompt": 8000, "history": 100, "tools": 30, "output": 1000}  # words, messages, tools and tokens
TARGET_RATIO = 12.0
ROUNDS = 5
MIB = 1 << 20

_WORDS = "the of a cat file line value returns error test and in to is that with".split()  # noqa: SIM905


def _text(words: int) -> str:
    """Each is new, so none hits the prefix cache."""
    return " ".join(random.choices(_WORDS, k=words))


def _tool(number: int) -> Json:
    properties = {name: {"type": "string", "description": _text(12)} for name in ("path", "pattern", "mode")}
    schema = {"type": "object", "properties": properties}
    return {"name": f"tool_{number}", "description": _text(60), "parameters": schema}


def _chat(messages: list[Json], tools: list[Json], output: int) -> Json:
    functions = [{"type": "function", "function": tool} for tool in tools]
    return {"messages": messages, "tools": functions, "max_tokens": output}


def _responses(messages: list[Json], tools: list[Json], output: int) -> Json:
    functions = [{"type": "function", **tool} for tool in tools]
    return {"input": messages, "tools": functions, "max_output_tokens": output}


def _messages(messages: list[Json], tools: list[Json], output: int) -> Json:
    functions = [{"input_schema": tool.pop("parameters"), **tool} for tool in tools]
    return {"messages": messages, "tools": functions, "max_tokens": output}


PROTOCOLS: dict[str, Callable[[list[Json], list[Json], int], Json]] = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _responses,
    "/v1/messages": _messages,
}


def _call(path: str, prompt: int = 80, history: int = 0, tools: int = 0, output: int = 1) -> bytes:
    messages = [{"role": ("user", "assistant")[turn % 2], "content": _text(80)} for turn in range(history)]
    messages.append({"role": "user", "content": _text(prompt)})
    body = PROTOCOLS[path](messages, [_tool(number) for number in range(tools)], output)
    return raw_call(path, "", body | {"stream": True, "ignore_eos": True}, "Connection: close")


async def _cpu_s(client: HostileClient, call: bytes) -> float:
    gc.collect()
    began = time.process_time()
    if (reply := await client.exchange(call))[9:12] != b"200" or b'"error":{' in reply:
        raise SystemExit(f"A call failed: {reply[-400:]!r}")
    return time.process_time() - began


async def _peak_bytes(client: HostileClient, call: bytes) -> int:
    tracemalloc.start()
    try:
        await _cpu_s(client, call)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def _compare(client: HostileClient, path: str, part: str, usual: int, rounds: int) -> list[Figure]:
    def calls() -> list[bytes]:
        return [_call(path, **{part: size}) for size in (usual, 10 * usual)]

    times_s = [[await _cpu_s(client, call) for call in calls()] for _ in range(rounds)]
    small_s, large_s = map(median, zip(*times_s, strict=True))
    small, large = [await _peak_bytes(client, call) / MIB for call in calls()]
    name = f"Ten times the {part}, on {path.removeprefix('/v1/')}"
    return [
        Figure(f"{name}: time", large_s / small_s, "x", TARGET_RATIO, f"{small_s:.3f} to {large_s:.3f} s"),
        Figure(f"{name}: memory", large / small, "x", TARGET_RATIO, f"{small:.2f} to {large:.2f} MiB"),
    ]


async def measure(
    model: str, folder: Path, tokenizer: str, usual: dict[str, int] = USUAL, rounds: int = ROUNDS
) -> list[Figure]:
    flags = {
        "load_format": "dummy",
        "kernels": "reference",
        "tokenizer": tokenizer,
        "max_num_batched_tokens": 8192,
        "num_gpu_blocks_override": MAX_LENGTH // 8,
    }
    service = Service(ServerSettings(host="127.0.0.1", port=0, state_dir="none"))
    opening = open_engine(model, read_settings(EngineSettings, flags), command(folder / "scaling", 0))
    async with opening as service.loaded, listening(service, 16) as url:
        client = HostileClient(urlsplit(url).port or 0)
        return [
            figure
            for part, size in usual.items()
            for path in PROTOCOLS
            for figure in await _compare(client, path, part, size, rounds)
        ]
