"""What watches a live engine beside its metrics: the throughput line, the request log and the traces."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio.to_thread

from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.observe.log import log
from ninelives.observe.recorder import Recorder
from ninelives.observe.status import ReplicaStatus, Status

if TYPE_CHECKING:
    from ninelives.observe.traces import Tracer

THROUGHPUT_INTERVAL_S = 10.0

Watch = Callable[[Recorder, Callable[[], Status]], None]


@asynccontextmanager
async def open_monitoring(settings: EngineSettings) -> AsyncIterator[Watch]:
    """Open it before anything loads, so that it refuses early. Call what it yields once the tree exists."""
    endpoint, tasks = settings.otlp_traces_endpoint, []
    tracer = await anyio.to_thread.run_sync(_open_tracer, endpoint) if endpoint else None

    def watch(recorder: Recorder, status: Callable[[], Status]) -> None:
        recorder.logs_requests = settings.enable_log_requests
        recorder.trace = tracer.record if tracer else None
        if not settings.disable_log_stats:
            tasks.append(asyncio.create_task(_log_throughput(status)))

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


async def _log_throughput(status: Callable[[], Status]) -> None:
    """One line for each replica that is not idle."""
    before = status()
    while True:
        await asyncio.sleep(THROUGHPUT_INTERVAL_S)
        after = status()
        earlier = {one.replica: one for one in before.replicas}  # scaling may have added some or removed some
        for new in after.replicas:
            old = earlier.get(new.replica, new)
            if new.tokens != old.tokens or new.running or new.waiting:
                _log_replica(old, new, after.uptime_s - before.uptime_s)
        before = after


def _log_replica(old: ReplicaStatus, new: ReplicaStatus, elapsed_s: float) -> None:
    prompt, cached = new.tokens.prompt - old.tokens.prompt, new.tokens.cached - old.tokens.cached
    log.info(
        "throughput",
        replica=new.replica,
        prompt_tokens_per_s=round((new.prefilled_tokens - old.prefilled_tokens) / elapsed_s, 1),
        output_tokens_per_s=round((new.tokens.output - old.tokens.output) / elapsed_s, 1),
        running=new.running,
        waiting=new.waiting,
        kv_cache_usage=round(new.cache_usage, 3),
        prefix_hit_rate=round(cached / prompt, 3) if prompt else None,
    )
