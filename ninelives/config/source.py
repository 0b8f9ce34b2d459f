"""Where a model's files come from: a folder, the hub, or the hub's cache when the hub gives nothing."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ninelives.config.sentence_transformers import (
    CONFIGURED,
    MODEL_FILE,
    MODULES_FILE,
    TOKENIZER_FILE,
    TRANSFORMER_FILES,
    read_modules,
)
from ninelives.errors import StartupError, first_sentence

_POOLING_FILES = (MODULES_FILE, MODEL_FILE, TRANSFORMER_FILES)
CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    TOKENIZER_FILE,
    *_POOLING_FILES,
)
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
WEIGHT_FILES = ("*.safetensors",)

# With no hub, a cache may lack the other small files: they serve other programs, or repeat these.
_NEEDED_FILES = (
    "config.json", "generation_config.json", "*quant*config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "additional_chat_templates/*", "*processor_config.json", *_POOLING_FILES,
)  # fmt: skip
# Other folders hold other versions of the model. Templates are fetched from any.
_IGNORED_FILES = ("*/*.json", "*/*.txt", "*/*.model", "*/*.safetensors", "consolidated*")

_DISK_ERRORS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.EEXIST,
)


class Source:
    """A folder or a hub id. Every fetch gets the files of one commit."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        marker: str = "config.json",
    ) -> None:
        """`marker` is the file that an error message tells the user to look for."""
        self.name = name
        self._marker = marker
        self._revision = revision
        self._download_dir = download_dir
        self._commit: str | None = None
        self._hub_error: Exception | None = None  # once there is one, only the cache is used

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Return the folder, with the files that match. Raises StartupError."""
        if folder := _local_folder(self.name, self._marker):
            return folder
        if self._commit is None:
            self._hub_error = self._ask_hub()
        if self._hub_error and patterns == SMALL_FILES:
            patterns = _NEEDED_FILES
        folder = self._fetch(patterns, _IGNORED_FILES)
        # The modules of sentence-transformers are a part of the model, though each has a folder of its own.
        own, kinds = (
            ("*.safetensors", ("Dense",)) if patterns == WEIGHT_FILES else ("config.json", CONFIGURED)
        )
        if inner := [f"{module.path}/{own}" for module in read_modules(folder) if module.kind in kinds]:
            self._fetch(inner, ())
        return folder

    def _fetch(self, patterns: Sequence[str], ignored: Sequence[str]) -> Path:
        try:
            folder = self._download(patterns, ignored)
        except Exception as error:
            raise StartupError(self._explain(self._hub_error or error)) from None
        self._commit = folder.name
        return folder

    def _ask_hub(self) -> Exception | None:
        """Ask once, without the download's retries, so that a cached model is served soon when offline."""
        from huggingface_hub import constants, model_info

        try:
            model_info(self.name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            return error
        return None

    def _download(self, patterns: Sequence[str], ignored: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        with _deadlines(), _one_bar() as relay:
            folder = snapshot_download(
                self.name,
                revision=self._commit or self._revision,
                cache_dir=self._download_dir,
                local_files_only=self._hub_error is not None,
                allow_patterns=list(patterns),
                ignore_patterns=list(ignored),
                tqdm_class=relay,
            )
        return Path(folder)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import constants, errors

        name = self.name
        match error:
            case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
                return self._explain(cause)
            case errors.GatedRepoError():
                return f"{name} is gated; accept its terms on the hub and set HF_TOKEN."
            case errors.RevisionNotFoundError():
                return f"{name} has no revision {self._revision}."
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{name} is neither a folder nor a model that the hub lets you read; "
                    "check the name, or set HF_TOKEN for a private one."
                )
            case errors.HfHubHTTPError():
                status = error.response.status_code
                advice = (
                    "try again later" if status == 429 or status >= 500 else "check the name and HF_TOKEN"
                )
                return f"{name} is not a folder, and the hub refuses it with the status {status}; {advice}."
            case errors.OfflineModeIsEnabled():
                return f"{name} is neither a folder nor in the cache; unset HF_HUB_OFFLINE to download it."
            case OSError() if error.errno in _DISK_ERRORS:
                cache = self._download_dir or constants.HF_HUB_CACHE
                setting = "--download-dir" if self._download_dir else "HF_HOME"
                return (
                    f"{name} cannot be downloaded into {cache} ({error.strerror}); "
                    f"set {setting} to a folder that can take it."
                )
        return (
            f"{name} is neither a folder nor in the cache, and cannot be downloaded "
            f"({first_sentence(error)}); check the network."
        )


def _local_folder(name: str, marker: str) -> Path | None:
    """Return None for what may be a hub id. Unlike pathlib, `os.path` never raises for a forbidden path."""
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).absolute()
    if os.path.lexists(path) or name.startswith(("/", ".", "~")):
        raise StartupError(
            f"{name} is not a folder that you can read; give the folder that holds {marker}, or a hub id."
        )
    return None


@contextmanager
def _deadlines() -> Iterator[None]:
    """A download lists its files with no deadline, and would wait for ever on a silent network.

    The hub replaces its client after a refused connection, and that retry has no deadline. To reach it we
    would have to replace the process-wide client factory, which may be an embedding program's own.
    """
    from huggingface_hub import constants, get_session

    def limit(request: Any) -> None:
        given, default_s = request.extensions.get("timeout", {}), constants.HF_HUB_ETAG_TIMEOUT
        request.extensions["timeout"] = {name: limit_s or default_s for name, limit_s in given.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


@contextmanager
def _one_bar() -> Iterator[Any]:
    """A class for the hub's bars that feeds one of ours. Its own show even when nothing is fetched."""
    from tqdm import tqdm

    counters: list[Any] = []  # of bytes received and of bytes written

    class Relay(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options["disable"] = True
            super().__init__(*args, **options)
            if options.get("unit") == "B":
                counters.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if n and any(self is counter for counter in counters):
                bar.total = min((counter.total for counter in counters if counter.total), default=0)
                bar.update(min(max(counter.n for counter in counters), bar.total) - bar.n)

    with tqdm(desc="Downloading", unit="B", unit_scale=True, delay=0.5, miniters=1, disable=None) as bar:
        yield Relay
