"""From a model's name to a supervision tree that is ready to start, and back to no process at all."""

import asyncio
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from ninelives.actors.threads import in_thread
from ninelives.cluster.cluster import Cluster
from ninelives.cluster.launcher import open_launcher
from ninelives.config.backend import expected_memory, useful_sizes
from ninelives.config.files import file_notices, read_model
from ninelives.config.fingerprint import fingerprint
from ninelives.config.memory import Memory, format_bytes, machine_memory
from ninelives.config.placement import place
from ninelives.config.pools import RESERVED_BYTES
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings
from ninelives.config.source import SMALL_FILES, WEIGHT_FILES, Source
from ninelives.config.update import CheckpointChecker
from ninelives.errors import StartupError
from ninelives.gpu.supervisor import Launcher
from ninelives.lifecycle.options import model_defaults
from ninelives.machine import cache_folder
from ninelives.observe.log import log
from ninelives.observe.monitoring import open_monitoring
from ninelives.selfcheck.driver import Outcome, self_check
from ninelives.selfcheck.remote import self_check_on_cluster
from ninelives.specs.model import ModelSpec
from ninelives.status import read_status
from ninelives.text.loading import load_text
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree

Resolve = Callable[[EngineSettings, Memory], Deployment]

SILENT_CHECK_S = 1.0


class Prepared(NamedTuple):
    deployment: Deployment
    tokenizer: Tokenizer
    generation: dict[str, Any]
    checker: CheckpointChecker


class _LayoutChanged(Exception):
    """The workers must be laid out otherwise than they were launched."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment


@asynccontextmanager
async def start_tree(
    model: str, settings: EngineSettings, worker_command: Sequence[str]
) -> AsyncIterator[tuple[Tree, Prepared]]:
    if settings.distributed_executor_backend != "ray":
        _check_least_memory()
    async with open_monitoring(settings) as watch, _launched(model, settings, worker_command) as both:
        launch, prepared = both
        for notice in prepared.deployment.notices:
            log.warning(notice)
        tree = Tree(prepared.deployment, prepared.tokenizer, launch, checker=prepared.checker)
        try:
            watch(tree.recorder, partial(read_status, tree))
            yield tree, prepared
        finally:
            tree.close()


@asynccontextmanager
async def _launched(
    model: str, settings: EngineSettings, worker_command: Sequence[str]
) -> AsyncIterator[tuple[Launcher, Prepared]]:
    """Open a launcher and prepare the model.

    If measuring a GPU changes the layout of the workers, start again with a new launcher.
    """
    while True:
        async with open_launcher(settings, worker_command) as launch:
            try:
                prepared = await _prepare(model, settings, launch)
            except _LayoutChanged as found:
                log.warning(found.deployment.notices[0])
                settings = found.deployment.settings
                continue
            yield launch, prepared
            return


def _resolve(
    model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, memory: Memory
) -> Deployment:
    deployment = place(model, folder, spec, settings, memory)
    if deployment.settings != settings:
        raise _LayoutChanged(deployment)
    return deployment


def _check_least_memory() -> None:
    """Refuse a machine so small that the kernel would kill the process before the resolver runs."""
    if (available := machine_memory().available_bytes) < RESERVED_BYTES:
        raise StartupError(
            f"Serving takes {format_bytes(RESERVED_BYTES)} beside the weights, but only "
            f"{format_bytes(available)} of memory is available; free some, or raise the container's limit."
        )


async def _prepare(model: str, settings: EngineSettings, launch: Launcher) -> Prepared:
    """The weights come last, so that whatever can be refused is refused before a long download."""
    source = Source(model, settings.revision, settings.download_dir)
    folder, provisional, generation = await in_thread(read_provisional, source, settings)
    checking = asyncio.create_task(
        _run_self_check(provisional, partial(_resolve, model, folder, provisional.worker.model), launch)
    )
    try:
        text = await in_thread(load_text, folder, provisional)
        deployment = await checking
    finally:
        checking.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(checking, return_exceptions=True)  # its process must be gone
    generation["eos_token_id"].append(text.end_of_text)
    if settings.load_format != "dummy":
        await in_thread(source.fetch, WEIGHT_FILES)
    log.info("chose the parsers", tool_call_parser=text.tool_parser, reasoning_parser=text.reasoning_parser)
    notices = await in_thread(file_notices, folder, deployment.worker.model, settings)
    deployment = text.complete(replace(deployment, notices=deployment.notices + notices))
    served = await _fingerprint(
        partial(fingerprint, folder, deployment.settings, generation, text.digest, pooling=text.pooling)
    )
    declared, _ = await in_thread(read_model, folder, deployment.settings)
    checker = CheckpointChecker(
        deployment.settings, declared, deployment.worker.model, generation, text.digest
    )
    return Prepared(replace(deployment, fingerprint=served), text.tokenizer, generation, checker)


async def _fingerprint(make: Callable[[threading.Event], str]) -> str:
    """Compute the model's fingerprint in threads, which stop reading if the start is cancelled."""
    explain = partial(log.info, "reading the weights for the model's fingerprint")
    timer, is_abandoned = asyncio.get_running_loop().call_later(SILENT_CHECK_S, explain), threading.Event()
    try:
        return await in_thread(make, is_abandoned)
    finally:
        timer.cancel()
        is_abandoned.set()


def read_provisional(source: Source, settings: EngineSettings) -> tuple[Path, Deployment, dict[str, Any]]:
    """The model's folder, its deployment as far as it is known before the self-check, and its defaults."""
    folder = source.fetch(SMALL_FILES)
    spec, generation = read_model(folder, settings)
    model_defaults(generation)
    return folder, _resolve(source.name, folder, spec, settings, expected_memory(settings)), generation


async def _run_self_check(provisional: Deployment, resolve: Resolve, launch: Launcher) -> Deployment:
    """Keep only kernels that pass the self-check, and size a GPU's pools by what was measured on it."""
    settings, is_named = provisional.settings, provisional.worker.device.is_named
    while True:
        worker = replace(provisional.worker, device=replace(provisional.worker.device, is_named=is_named))
        with _explaining_the_wait(worker.kernels):
            if isinstance(launch, Cluster):
                outcome = await self_check_on_cluster(launch.run, worker)
            else:
                outcome = await self_check(
                    worker, settings.tensor_parallel_size * settings.data_parallel_size
                )
        for notice in outcome.notices:
            log.warning(notice)
        if outcome.has_tuned:
            log.info("tuned the kernels", choices=len(outcome.device.choices))
        if outcome.kernels == worker.kernels:
            return _sized_by_measurement(provisional, outcome, resolve)
        settings = replace(settings, kernels=outcome.kernels)
        provisional = resolve(settings, expected_memory(settings))


@contextmanager
def _explaining_the_wait(kernels: str) -> Iterator[None]:
    """Log why the start is slow, unless the self-check has a cached outcome and so ends at once."""

    def explain() -> None:
        log.info("checking the kernels; a first start compiles them", kernels=kernels)
        if not _can_keep_kernels():
            log.warning(
                "The kernels' cache cannot be written, so every start and restart compiles them again; "
                "set NINELIVES_CACHE_DIR to a folder that you can write to."
            )

    timer = asyncio.get_running_loop().call_later(SILENT_CHECK_S, explain)
    try:
        yield
    finally:
        timer.cancel()


def _can_keep_kernels() -> bool:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()):
            return True
    except (OSError, RuntimeError):
        return False


def _sized_by_measurement(provisional: Deployment, outcome: Outcome, resolve: Resolve) -> Deployment:
    device, memory = outcome.device, outcome.memory
    if memory is None:
        return replace(provisional, worker=replace(provisional.worker, device=device))
    final = resolve(provisional.settings, memory)
    worker, sizes = final.worker, final.sizes
    rows = min(worker.device.max_rows, final.max_running)
    device = replace(
        device,
        max_rows=rows,
        max_leases=worker.device.max_leases,
        graph_sizes=useful_sizes(device.graph_sizes, worker, rows),
        planned_bytes=sizes.weight_bytes + sizes.adapter_bytes + sizes.pool_bytes(final.capacity),
    )
    return replace(final, worker=replace(worker, device=device))
