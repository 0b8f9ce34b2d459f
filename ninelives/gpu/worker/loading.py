"""Loads one rank's weights into a backend."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError, UnreadableWeights
from ninelives.kernels.interface import Kernels
from ninelives.models.dummy import dummy_checkpoint
from ninelives.models.interface import Model
from ninelives.models.loader import Journal, Loader, Peers
from ninelives.models.lora import LoraLayers
from ninelives.models.manifest import is_skipped
from ninelives.models.pooling import build_model
from ninelives.models.registry import open_checkpoint
from ninelives.specs.model import DTYPE_BYTES
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.formats import load_time_format

FIRST_STORAGE_PAUSE_S = 0.25
MAX_STORAGE_PAUSE_S = 15.0


def load_model(
    spec: WorkerSpec,
    kernels: Kernels[Any],
    on_progress: Callable[[int, int], None],
    free_bytes: int,
    *,
    alone: bool = False,
    journal: Journal | None = None,
    fingerprints: dict[str, int] | None = None,
    lora: LoraLayers[Any] | None = None,
) -> Model[Any]:
    """A rank that is `alone` computes on its own shapes, to be checked or measured, and talks to nobody."""
    is_dummy = spec.load_format == "dummy"
    checkpoint = dummy_checkpoint(spec.model) if is_dummy else _await_checkpoint(spec)
    pooling = spec.model.pooling
    if spec.model.tie_embeddings and (not pooling or pooling.label_tokens):  # otherwise no logit is read
        _check_tie(checkpoint)
    checkpoint.skip(lambda name: is_skipped(spec.model, name))
    size_bytes = checkpoint.left_bytes // spec.ranks
    if at_load := load_time_format(spec.model):
        size_bytes = size_bytes * at_load.bits // (8 * DTYPE_BYTES[spec.model.stored_dtype])
    shortage = f"There is too little memory for {format_bytes(size_bytes)} of weights"
    if size_bytes > free_bytes:
        raise StartupError(
            f"{shortage}, with {format_bytes(free_bytes)} available; free some or use a smaller model."
        )
    try:
        with kernels.guard(), _readers(0 if is_dummy else spec.load_threads) as readers:
            loader = Loader(
                checkpoint,
                spec.model,
                kernels,
                on_progress,
                dtype=spec.dtype,
                shares=spec.shares,
                rank=spec.rank,
                peers=_peers(spec, kernels, alone),
                readers=readers,
                journal=journal,
                fingerprints=None if is_dummy else fingerprints,
                lora=lora,
            )
            model = build_model(spec.model, loader)
    except MemoryError:
        raise StartupError(f"{shortage}; free some or use a smaller model.") from None
    checkpoint.check_all_taken()
    return model


def inherit_model(
    spec: WorkerSpec, kernels: Kernels[Any], journal: Journal, lora: LoraLayers[Any] | None = None
) -> Model[Any]:
    """Build the model over the weights that an earlier worker loaded."""
    with kernels.guard():
        loader = Loader(
            Checkpoint({}),
            spec.model,
            kernels,
            lambda done, total: None,
            dtype=spec.dtype,
            shares=spec.shares,
            rank=spec.rank,
            peers=_peers(spec, kernels, alone=False),
            readers=None,
            journal=journal,
            lora=lora,
        )
        return build_model(spec.model, loader)


def warm_up_collectives(spec: WorkerSpec, kernels: Kernels[Any]) -> None:
    """NCCL loads its kernels at the first collective. Loading a model runs none."""
    with kernels.guard():
        if peers := _peers(spec, kernels, alone=False):
            peers.sum(kernels.upload(np.zeros((1, 1), np.float32)), None)


def _await_checkpoint(spec: WorkerSpec) -> Checkpoint:
    due, pause_s = time.monotonic() + spec.storage_wait_s, FIRST_STORAGE_PAUSE_S
    while True:
        try:
            return open_checkpoint(spec.model, Path(spec.folder))
        except UnreadableWeights as error:
            if (left_s := due - time.monotonic()) <= 0:
                raise
            if pause_s == FIRST_STORAGE_PAUSE_S:
                logging.getLogger("ninelives").warning("%s It is waited for, up to %.0f s.", error, left_s)
        time.sleep(min(pause_s, left_s))
        pause_s = min(2 * pause_s, MAX_STORAGE_PAUSE_S)


def _peers(spec: WorkerSpec, kernels: Kernels[Any], alone: bool) -> Peers[Any] | None:
    if spec.ranks == 1:
        return None
    from ninelives.gpu.worker.peers import AbsentPeers, TorchPeers  # they import torch

    kind = AbsentPeers if alone else TorchPeers
    return kind(kernels, spec.ranks, is_deterministic=spec.device.is_deterministic)


@contextmanager
def _readers(threads: int) -> Iterator[Executor | None]:
    if not threads:
        yield None
        return
    readers = ThreadPoolExecutor(threads, "reading")
    try:
        yield readers
    finally:
        readers.shutdown(cancel_futures=True)


def _check_tie(checkpoint: Checkpoint) -> None:
    """A fine-tune may have trained its head and kept its base's config."""
    heads = [name for name in checkpoint.names() if name.removeprefix("language_model.") == "lm_head.weight"]
    for name in checkpoint.names():
        if name.endswith("embed_tokens.weight") and any(checkpoint.differs(head, name) for head in heads):
            raise StartupError(
                "config.json ties the head to the embedding, but the checkpoint has another lm_head.weight; "
                """to use it, give --hf-overrides '{"tie_word_embeddings": false}'."""
            )
