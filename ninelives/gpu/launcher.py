"""Chooses where workers run."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from ninelives.config.backend import choose_kernels
from ninelives.config.settings import EngineSettings
from ninelives.gpu.keeper import Worker
from ninelives.gpu.process import Processes

Launch = Callable[[], Worker]


@asynccontextmanager
async def open_launcher(settings: EngineSettings, worker_command: Sequence[str]) -> AsyncIterator[Launch]:
    """No worker outlives the block."""
    processes = Processes(*worker_command, choose_kernels(settings))
    try:
        processes.launch_early()
        yield processes.launch
    finally:
        await processes.aclose()
