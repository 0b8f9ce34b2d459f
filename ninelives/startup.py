"""From a model's name to a supervision tree that is ready to start, and back to no process at all."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import anyio.to_thread
from msgspec.structs import replace

from ninelives.config import files
from ninelives.config.memory import machine_memory
from ninelives.config.resolve import Deployment, resolve
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.gpu.launcher import open_launcher
from ninelives.observe.log import log
from ninelives.text.loading import load_text
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree


class Prepared(NamedTuple):
    deployment: Deployment
    tokenizer: Tokenizer
    generation: dict[str, Any]


@asynccontextmanager
async def start_tree(
    model: str, settings: EngineSettings, worker_command: Sequence[str]
) -> AsyncIterator[tuple[Tree, Prepared]]:
    async with open_launcher(settings, worker_command) as launch:
        prepared = await anyio.to_thread.run_sync(_read_files, model, settings, abandon_on_cancel=True)
        for notice in prepared.deployment.notices:
            log.warning(notice)
        tree = Tree(prepared.deployment, prepared.tokenizer, launch)
        try:
            yield tree, prepared
        finally:
            tree.close()


def _read_files(model: str, settings: EngineSettings) -> Prepared:
    """The weights come last, so that whatever can be refused is refused before a long download."""
    folder = files.fetch(model, settings, files.SMALL_FILES)
    spec, generation = files.read_model(folder, settings)
    deployment = resolve(model, folder, spec, settings, machine_memory())
    text = load_text(folder, deployment)
    generation["eos_token_id"].append(text.end_of_text)
    everything = files.SMALL_FILES + files.WEIGHT_FILES
    if settings.load_format != "dummy" and files.fetch(model, settings, everything) != folder:
        raise StartupError(f"{model} changed on the hub while it was being fetched; start again.")
    worker = replace(deployment.worker, vocabulary=text.vocabulary)
    return Prepared(replace(deployment, worker=worker), text.tokenizer, generation)
