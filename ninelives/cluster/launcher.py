"""Chooses where workers run: on this machine, or on a Ray cluster."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

from ninelives.cluster.cluster import Cluster
from ninelives.config.backend import choose_kernels
from ninelives.config.settings import EngineSettings
from ninelives.gpu.process import Processes
from ninelives.gpu.supervisor import Worker

Launcher = Callable[[int], Worker]
"""Starts all the ranks of the replica with this number. Raises OSError."""


@asynccontextmanager
async def open_launcher(settings: EngineSettings, worker_command: Sequence[str]) -> AsyncIterator[Launcher]:
    """No worker outlives the block."""
    arguments = (*worker_command, choose_kernels(settings))
    if settings.distributed_executor_backend == "ray":
        async with aclosing(Cluster(settings, arguments, logging.getLogger("ninelives").warning)) as cluster:
            await cluster.join()
            yield cluster
    else:
        async with aclosing(Processes(*arguments)) as processes:
            processes.launch_early()
            yield lambda replica: processes.launch(settings.tensor_parallel_size)
