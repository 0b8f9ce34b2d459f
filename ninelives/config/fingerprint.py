"""The fingerprint of what a deployment serves. A call goes on only where it is the same.

It is made from the model's files and from the settings that change what tokens mean, and from no path, time
or library version. Sizes, kernels and ranks are not in it, so a restart may change them.
"""

import hashlib
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ninelives.config.files import read_config
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.specs.pooling import PoolingSpec
from ninelives.weights.checkpoint import Found, find_inner_tensors, find_tensors
from ninelives.weights.digest import digest

_SETTINGS = (
    "hf_overrides", "chat_template_content_format", "default_chat_template_kwargs", "tool_call_parser",
    "reasoning_parser",
)  # fmt: skip


def fingerprint(
    folder: Path,
    settings: EngineSettings,
    generation: Mapping[str, Any],
    text: bytes,
    is_abandoned: threading.Event,
    pooling: PoolingSpec | None = None,
) -> str:
    """`text` is the digest of the tokenizer and the chat template. It may read all the weights."""
    try:
        is_dummy = settings.load_format == "dummy"
        weights = b"" if is_dummy else digest(all_tensors(folder, pooling), is_abandoned)
    except (StartupError, OSError):
        # The worker says what is wrong with the files. If it reads them after all, no other will match.
        weights = secrets.token_bytes()
    config = read_config(folder)
    rounded_to = None if config.get("quantization_config") else settings.quantization
    parts: list[object] = [config, generation, rounded_to, weights, text]
    parts += [getattr(settings, name) for name in _SETTINGS]
    if settings.logprobs_mode != "raw_logprobs":  # a record holds logprobs
        parts.append(settings.logprobs_mode)
    if pooling:
        parts.append(pooling)
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]


def all_tensors(folder: Path, pooling: PoolingSpec | None) -> dict[str, Found]:
    """A pooling model's head may have files of its own. Raises StartupError."""
    return find_tensors(folder) | find_inner_tensors(folder, pooling.folders if pooling else ())
