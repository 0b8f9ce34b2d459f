"""From a model's name to a supervision tree that is ready to start, and back to no process at all."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
from msgspec.structs import replace

from ninelives.config import files
from ninelives.config.backend import expected_memory, is_on_cuda, useful_sizes
from ninelives.config.memory import Memory
from ninelives.config.resolve import Deployment, resolve
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.gpu.launcher import Launcher, open_launcher
from ninelives.gpu.probe.examiner import Verdict, examine
from ninelives.gpu.probe.remote import examine_there
from ninelives.gpu.ray.cluster import Cluster
from ninelives.observe.log import log
from ninelives.observe.watch import open_watch
from ninelives.specs.device import CUDA_BACKENDS
from ninelives.text.loading import load_text
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree

Resolve = Callable[[EngineSettings, Memory], Deployment]

_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


class Prepared(NamedTuple):
    deployment: Deployment
    tokenizer: Tokenizer
    generation: dict[str, Any]


@asynccontextmanager
async def start_tree(
    model: str, settings: EngineSettings, worker_command: Sequence[str]
) -> AsyncIterator[tuple[Tree, Prepared]]:
    async with open_watch(settings) as watch, open_launcher(settings, worker_command) as launch:
        prepared = await _prepare(model, settings, launch)
        for notice in prepared.deployment.notices:
            log.warning(notice)
        tree = Tree(prepared.deployment, prepared.tokenizer, launch)
        try:
            watch(tree.recorder, tree.status)
            yield tree, prepared
        finally:
            tree.close()


async def _prepare(model: str, settings: EngineSettings, launch: Launcher) -> Prepared:
    """The weights come last, so that whatever can be refused is refused before a long download."""
    folder, draft, generation = await _in_thread(_read_config, model, settings)
    checking = asyncio.create_task(
        _checked(draft, partial(resolve, model, folder, draft.worker.model), launch)
    )
    try:
        notices: list[str] = []
        text = await _in_thread(load_text, folder, replace(draft, notices=notices))
        deployment = await checking
    finally:
        checking.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(checking, return_exceptions=True)  # its probe must be gone
    generation["eos_token_id"].append(text.end_of_text)
    everything = files.SMALL_FILES + files.WEIGHT_FILES
    if (
        settings.load_format != "dummy"
        and await _in_thread(files.fetch, model, settings, everything) != folder
    ):
        raise StartupError(f"{model} changed on the hub while it was being fetched; start again.")
    worker = replace(deployment.worker, vocabulary=text.vocabulary)
    return Prepared(
        replace(deployment, worker=worker, notices=deployment.notices + notices), text.tokenizer, generation
    )


def _read_config(model: str, settings: EngineSettings) -> tuple[Path, Deployment, dict[str, Any]]:
    folder = files.fetch(model, settings, files.SMALL_FILES)
    spec, generation = files.read_model(folder, settings)
    return folder, resolve(model, folder, spec, settings, expected_memory(settings)), generation


async def _checked(draft: Deployment, resolve: Resolve, launch: Launcher) -> Deployment:
    """Keep only kernels that pass the self-check, and size a card's pools by what was measured on it."""
    settings, is_named = draft.settings, draft.worker.device.is_named
    while True:
        worker = replace(draft.worker, device=replace(draft.worker.device, is_named=is_named))
        if is_on_cuda(worker.kernels):
            log.info("checking the kernels; a first start compiles them", kernels=worker.kernels)
        if isinstance(launch, Cluster):
            verdict = await examine_there(launch.run, worker)
        else:
            verdict = await examine(worker, settings.tensor_parallel_size * settings.data_parallel_size)
        for notice in verdict.notices:
            log.warning(notice)
        if verdict.kernels == worker.kernels:
            return _settled(draft, verdict, resolve)
        settings = replace(settings, kernels=verdict.kernels)
        draft = resolve(settings, expected_memory(settings))


def _settled(draft: Deployment, verdict: Verdict, resolve: Resolve) -> Deployment:
    device, memory = verdict.device, verdict.memory
    if memory is None:
        return replace(draft, worker=replace(draft.worker, device=device))
    if any(device.replaced.get(pool, "triton") not in CUDA_BACKENDS for pool in ("attention", "recurrence")):
        # That pool lies in the host's memory, which the other workers share.
        room = verdict.host_bytes // 2 // draft.worker.neighbours
        most = draft.sizes.weight_bytes + (memory.reserved_bytes or 0) + room
        memory = replace(memory, available_bytes=min(memory.available_bytes, most))
    final = resolve(draft.settings, memory)
    worker, sizes = final.worker, final.sizes
    rows = min(worker.device.max_rows, final.max_running)
    weights = sizes.weight_bytes + min(memory.reserved_bytes or 0, 0)  # less those that the host holds
    device = replace(
        device,
        max_rows=rows,
        graph_sizes=useful_sizes(device.graph_sizes, worker, rows),
        planned_bytes=weights + sizes.cache_bytes(worker.num_pages, worker.num_slots),
    )
    return replace(final, worker=replace(worker, device=device))
