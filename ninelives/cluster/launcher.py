"""Chooses where workers run: on this machine, or on a Ray cluster."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from ninelives.cluster.cluster import Cluster
from ninelives.config.backend import choose_kernels
from ninelives.config.settings import EngineSettings
from ninelives.gpu.process import Processes
from ninelives.gpu.supervisor import Launcher
from ninelives.specs.device import is_on_cuda


@asynccontextmanager
async def open_launcher(settings: EngineSettings, worker_command: Sequence[str]) -> AsyncIterator[Launcher]:
    """No worker outlives the block."""
    arguments = (*worker_command, choose_kernels(settings))
    if settings.distributed_executor_backend == "ray":
        async with aclosing(Cluster(settings, arguments, logging.getLogger("ninelives").warning)) as cluster:
            await cluster.join()
            yield cluster
    else:
        ranks = settings.tensor_parallel_size
        is_on_one_cpu = not is_on_cuda(choose_kernels(settings))
        async with aclosing(Processes(*arguments, ranks=ranks, shares_weights=is_on_one_cpu)) as processes:
            processes.launch_early()
            yield processes
