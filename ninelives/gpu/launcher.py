"""Chooses where workers run."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Protocol

import anyio

from ninelives.config.backend import choose_kernels
from ninelives.config.settings import EngineSettings
from ninelives.gpu.keeper import Worker
from ninelives.gpu.process import Processes
from ninelives.gpu.ray.cluster import Cluster


class Launch(Protocol):
    def __call__(self, replica: int = 0) -> Worker:
        """Start all the ranks of one replica. Raises OSError."""

    async def run(self, arguments: Sequence[str], data: bytes) -> tuple[int, bytes]:
        """Run a module on `data` where the first rank will run, until it ends or is cancelled.

        Return its exit code and its output.
        """


class _ThisMachine:
    def __init__(self, processes: Processes, ranks: int) -> None:
        self._processes = processes
        self._ranks = ranks

    def __call__(self, replica: int = 0) -> Worker:
        return self._processes.launch(self._ranks)

    async def run(self, arguments: Sequence[str], data: bytes) -> tuple[int, bytes]:
        command = [sys.executable, "-P", "-m", *arguments]
        ended = await anyio.run_process(
            command, input=data, stderr=None, check=False, env=child_environment()
        )
        return ended.returncode, ended.stdout


@asynccontextmanager
async def open_launcher(settings: EngineSettings, worker_command: Sequence[str]) -> AsyncIterator[Launch]:
    """No worker outlives the block."""
    arguments = (*worker_command, choose_kernels(settings))
    if settings.distributed_executor_backend == "ray":
        async with aclosing(Cluster(settings, arguments, logging.getLogger("ninelives").warning)) as cluster:
            await cluster.join()
            yield cluster
    else:
        async with aclosing(Processes(*arguments)) as processes:
            processes.launch_early()
            yield _ThisMachine(processes, settings.tensor_parallel_size)


def child_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
