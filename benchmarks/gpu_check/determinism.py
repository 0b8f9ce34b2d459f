"""Under `--deterministic` a request gets the same bits whatever befalls it. And what that costs."""

import asyncio
import itertools
import json
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Checks, Figures, Options, Skipped, require
from benchmarks.gpu_check.report import COST, FULL_LOAD, ONE_STREAM, START
from benchmarks.gpu_check.server import Served
from benchmarks.gpu_check.speed import NO_COMPILING, measure
from ninelives.bench.client import Client
from ninelives.bench.workloads import Workload, sample_requests

OUTPUT_TOKENS = 400  # enough to outlast a kill
COST_TUNING_SHARE = 0.5  # of the time limit, since that stage has two starts

Scores = list[tuple[str, float, dict[str, float]]]  # each token, its logprob and its alternatives


def checks(options: Options, stage: str, model: str) -> Checks:
    """A step holds a part of the prompt, so the rows beside it move the ends of its chunks."""
    step_tokens = 32 if options.is_tiny else 512
    flags = {"max_num_batched_tokens": step_tokens, "enable_prompt_tokens_details": True}
    served = Served(stage, model, options, deterministic=True, return_tokens_as_token_ids=True, **flags)
    request = _Request(served, 5 * step_tokens // 2)
    return {
        START: served.start,
        "the same bits alone": partial(served.run, request.alone),
        "the same bits after a cache hit": partial(served.run, request.after_a_cache_hit),
        "the same bits under load": partial(served.run, request.under_load),
        "the same bits after a killed worker": partial(served.run, request.after_a_kill),
        NO_COMPILING: served.stop,
    }


def cost_checks(options: Options) -> Checks:
    speeds: dict[bool, Figures] = {}

    def time(is_deterministic: bool) -> Figures:
        label = f"deterministic-cost-{'on' if is_deterministic else 'off'}"
        flags = {"deterministic": is_deterministic, "tuning_time_limit": COST_TUNING_SHARE * options.tuning_s}
        served = Served(label, models.DENSE, options, warm_spare=False, **flags)
        served.start()
        try:
            found = {name: measure(served, name)["tokens_per_s"] for name in (ONE_STREAM, FULL_LOAD)}
            speeds[is_deterministic] = found
        finally:
            served.stop()
        return found

    def ratios() -> Figures:
        if len(speeds) < 2:
            raise Skipped("it needs both speeds")
        return {name: round(speeds[True][name] / plain, 3) for name, plain in speeds[False].items()}

    return {"with the flag": partial(time, True), "without it": partial(time, False), COST: ratios}


class _Request:
    """One seeded request, sent again and again. A new salt keeps it from the prefix cache."""

    def __init__(self, served: Served, prompt_tokens: int) -> None:
        self._served = served
        self._prompt = random.Random(0).choices(served.settings.token_ids, k=prompt_tokens)
        self._expected: Scores = []

    async def alone(self) -> Figures:
        return await self._compare("alone")

    async def after_a_cache_hit(self) -> Figures:
        await self._send("cache")
        return await self._compare("cache", is_cached=True)

    async def under_load(self) -> Figures:
        await self._learn_expected()
        async with _load(self._served):
            figures = await self._compare("load")
        await self._served.require_kills(0)
        return figures

    async def after_a_kill(self) -> Figures:
        served = self._served
        figures = await self._compare("kill", partial(served.kill_worker, await served.await_standby()))
        await served.require_kills(1)
        require((await served.server.status()).requests_resumed, "the stream had ended before the worker did")
        return figures

    async def _learn_expected(self) -> None:
        self._expected = self._expected or (await self._send("expected"))[0]

    async def _compare(
        self, salt: str, on_output: Callable[[], None] | None = None, *, is_cached: bool = False
    ) -> Figures:
        await self._learn_expected()
        scores, cached = await self._send(salt, on_output)
        require(bool(cached) == is_cached, f"{cached} tokens of the prompt came from the cache")
        require_same_bits(scores, self._expected)
        return {"tokens": len(scores), "cached_tokens": cached}

    async def _send(self, salt: str, on_output: Callable[[], None] | None = None) -> tuple[Scores, int]:
        """Also return how much of the prompt was cached. `on_output` is called at the first token."""
        body = {"prompt": self._prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "cache_salt": salt}
        body |= {"seed": 1, "logprobs": 5, "stream": True, "stream_options": {"include_usage": True}}
        scores: Scores = []
        usage: dict[str, Any] = {}
        async with self._served.server.session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                raise AssertionError(f"the server answered {response.status}: {await response.text()}")
            async for line in response.content:
                frame = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
                require("error" not in frame, f"the stream failed: {frame.get('error')}")
                usage = frame.get("usage") or usage
                for one in (choice["logprobs"] for choice in frame.get("choices", ())):
                    scores += zip(one["tokens"], one["token_logprobs"], one["top_logprobs"], strict=True)
                if scores and on_output:
                    on_output()
                    on_output = None
        require(len(scores) == OUTPUT_TOKENS, f"the stream ended after {len(scores)} tokens")
        return scores, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def require_same_bits(scores: Scores, expected: Scores) -> None:
    """JSON carries a float exactly."""
    for place, (one, other) in enumerate(zip(scores, expected, strict=True)):
        require(one == other, f"token {place} is {one} in place of {other}")


@asynccontextmanager
async def _load(served: Served) -> AsyncIterator[None]:
    """Streams of unequal lengths, each followed by another, so that the batch keeps changing."""
    count, begun = 4 if served.options.is_tiny else 48, asyncio.Semaphore(0)

    async def send(client: Client, stream: int) -> None:
        workload = Workload("load", requests=1, concurrency=1, prompt=9 + 7 * stream, output=40 + 3 * stream)
        for turn in itertools.count():
            (request,), _ = sample_requests(workload, served.settings.token_ids, f"{stream} {turn}")
            await client.stream(request, client.encode(request), None if turn else begun.release)

    try:
        async with Client(served.target, served.settings) as client, asyncio.TaskGroup() as group:
            tasks = [group.create_task(send(client, stream)) for stream in range(count)]
            for _ in tasks:
                await begun.acquire()
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
