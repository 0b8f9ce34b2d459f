"""Checks a checkpoint that is to replace the served weights, before any worker reads it."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from ninelives.actors.threads import in_thread
from ninelives.config.files import read_model
from ninelives.config.fingerprint import all_tensors, fingerprint
from ninelives.config.settings import EngineSettings
from ninelives.errors import InvalidRequest, StartupError
from ninelives.models.manifest import is_skipped
from ninelives.models.registry import TRANSFORMERS
from ninelives.specs.model import ModelSpec
from ninelives.weights.digest import Stamp, stamp_of
from ninelives.weights.finite import first_non_finite

_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json")
_BOOKKEEPING = ("transformers_version", "_name_or_path", "use_cache")  # keys that a trainer rewrites


@dataclass(frozen=True)
class Checked:
    folder: str  # with no link in it, since a trainer may point one elsewhere
    fingerprint: str
    stamps: Mapping[Path, Stamp]  # of its files, from before they were read


class Checker(Protocol):
    """Both methods raise InvalidRequest. The simulator has one of its own."""

    async def check(self, folder: str) -> Checked: ...

    async def confirm(self, checked: Checked) -> None:
        """Check, after the workers have loaded, that the files are still those that were fingerprinted."""


@dataclass(frozen=True)
class CheckpointChecker:
    """Checks real files. Its fields are what an update must leave unchanged."""

    settings: EngineSettings
    declared: ModelSpec  # as config.json had it, before the resolver's changes
    served: ModelSpec
    generation: Mapping[str, Any]
    text_digest: bytes

    async def check(self, folder: str) -> Checked:
        """It reads all the weights, in a thread that stops if this is cancelled."""
        is_abandoned = threading.Event()
        try:
            return await in_thread(self._check, folder, is_abandoned)
        except StartupError as error:
            raise _refusal(str(error)) from None
        except (OSError, ValueError, RuntimeError) as error:
            raise _refusal(f"{folder!r:.200} cannot be read: {error}.") from None
        finally:
            is_abandoned.set()

    async def confirm(self, checked: Checked) -> None:
        try:
            is_same = await in_thread(self._stamps, Path(checked.folder)) == checked.stamps
        except OSError:
            is_same = False
        if not is_same:
            raise _refusal(f"The files in {checked.folder} changed while they were read; update again.")

    def _check(self, given: str, is_abandoned: threading.Event) -> Checked:
        if not (folder := Path(given).expanduser().resolve()).is_dir():
            raise StartupError(f"{given!r:.200} is not a folder on the server's machine.")
        stamps, pooling = self._stamps(folder), self.served.pooling
        served, found = _fields(self.declared), _fields(read_model(folder, self.settings)[0])
        if served["pooling"] != found["pooling"]:
            raise StartupError(
                f"The model in {folder} does not pool as the served one does; save the same model, and an "
                "embedder or a reranker with its sentence-transformers files."
            )
        if name := next((name for name in served | found if served.get(name) != found.get(name)), None):
            raise StartupError(
                f"config.json gives {name} as {found.get(name)!r:.100}, and the served model has "
                f"{served.get(name)!r:.100}; save a checkpoint of the same model, or start another server."
            )
        tensors = {
            name: one
            for name, one in all_tensors(folder, pooling).items()
            if not is_skipped(self.served, name)
        }
        if name := first_non_finite(tensors, is_abandoned):
            raise StartupError(f"The tensor {name} holds a NaN or an infinity.")
        settings = msgspec.structs.replace(self.settings, load_format="auto")
        return Checked(
            str(folder),
            fingerprint(folder, settings, self.generation, self.text_digest, is_abandoned, pooling),
            stamps,
        )

    def _stamps(self, folder: Path) -> dict[Path, Stamp]:
        inner = self.served.pooling.folders if self.served.pooling else ()
        folders = [folder, *(folder / one for one in inner)]
        return {path: stamp_of(path) for one in folders for pattern in _FILES for path in one.glob(pattern)}


def _fields(spec: ModelSpec) -> dict[str, object]:
    """A model that is transformers' own code is built from all of its config.json."""
    fields = msgspec.structs.asdict(spec)
    if spec.family == TRANSFORMERS:
        config = json.loads(json.loads(fields.pop("extras"))["config"])
        fields = {key: value for key, value in config.items() if key not in _BOOKKEEPING} | fields
    return fields


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The weights were not changed. {reason}", "folder")
