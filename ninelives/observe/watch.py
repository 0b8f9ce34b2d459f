"""What watches a live engine beside its metrics: the throughput line, the request log and the traces."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio.to_thread

from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.observe.log import log
from ninelives.observe.metrics import Metrics, cache_usage
from ninelives.observe.recorder import Recorder
from ninelives.observe.status import Status

if TYPE_CHECKING:
    from ninelives.observe.traces import Tracer

THROUGHPUT_INTERVAL_S = 10.0

Watch = Callable[[Recorder, Callable[[], Status]], None]


@asynccontextmanager
async def open_watch(settings: EngineSettings) -> AsyncIterator[Watch]:
    """Open it before anything loads, so that it refuses early. Call what it yields once the tree exists."""
    endpoint, tasks = settings.otlp_traces_endpoint, []
    tracer = await anyio.to_thread.run_sync(_open_tracer, endpoint) if endpoint else None

    def watch(recorder: Recorder, status: Callable[[], Status]) -> None:
        recorder.logs_requests = settings.enable_log_requests
        recorder.trace = tracer.record if tracer else None
        if not settings.disable_log_stats:
            tasks.append(asyncio.create_task(_log_throughput(recorder.metrics, status)))

    try:
        yield watch
    finally:
        for task in tasks:
            task.cancel()
        if tracer:
            with anyio.CancelScope(shield=True):
                await tracer.close()


def _open_tracer(endpoint: str) -> "Tracer":
    try:
        from ninelives.observe.traces import Tracer

        return Tracer(endpoint)
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs OpenTelemetry; install ninelives[otlp].") from None


async def _log_throughput(metrics: Metrics, status: Callable[[], Status]) -> None:
    """One line for each replica that is not idle."""
    clock = asyncio.get_running_loop().time

    def counts() -> list[tuple[int, int, int]]:
        return [(one.prompt_tokens, one.cached_tokens, one.output_tokens) for one in metrics.replicas]

    while True:
        began, before = clock(), counts()
        await asyncio.sleep(THROUGHPUT_INTERVAL_S)
        elapsed_s, after = clock() - began, counts()
        for one in status().replicas:
            pairs = zip(after[one.replica], before[one.replica], strict=True)
            prompt, cached, output = (new - old for new, old in pairs)
            if prompt or output or one.running or one.waiting:
                log.info(
                    "throughput",
                    replica=one.replica,
                    prompt_tokens_per_s=round((prompt - cached) / elapsed_s, 1),
                    output_tokens_per_s=round(output / elapsed_s, 1),
                    running=one.running,
                    waiting=one.waiting,
                    kv_cache_usage=round(cache_usage(one), 3),
                    prefix_hit_rate=round(cached / prompt, 3) if prompt else None,
                )
