"""The adapters that calls may name. A request takes the adapter itself, and not its name."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ninelives.actors.threads import in_thread
from ninelives.config.fields import read_field
from ninelives.config.lora import initial_adapters, max_host_adapters, name_problem
from ninelives.config.resolve import Deployment
from ninelives.config.source import Source
from ninelives.errors import EngineBusy, InvalidRequest, StartupError
from ninelives.messages.adapters import Adapter
from ninelives.models.lora import adaptable_modules
from ninelives.specs.lora import LoraSpec
from ninelives.weights.checkpoint import find_tensors
from ninelives.weights.peft import FILES, read_adapter

MAX_LOAD_S = 600.0  # with its download, and its wait for the loads before it


@dataclass(frozen=True, slots=True)
class LoraAdapter:
    """An adapter that is loaded."""

    name: str
    path: str  # its folder or hub id, as it was given
    weights: Adapter = field(repr=False)

    @property
    def digest(self) -> str:
        """Of its content."""
        return self.weights.digest


class AdapterRegistry:
    def __init__(self, deployment: Deployment) -> None:
        self.in_use: Callable[[], Iterable[LoraAdapter]] = tuple  # gives those of the open requests
        self.loaded: Mapping[str, LoraAdapter] = {}  # it is replaced whole, so any thread may read it
        self._unsubmitted: dict[object, LoraAdapter] = {}  # one for each call that waits with an adapter
        self._deployment = deployment
        self._limit = max_host_adapters(deployment.settings)
        self._reading = asyncio.Lock()  # so that one adapter at most is held beyond the limit

    def find(self, name: str) -> LoraAdapter:
        if (adapter := self.loaded.get(name)) is None:
            self._require_lora("adapter")
            raise InvalidRequest(f"No adapter named {name!r:.80} is loaded.", "adapter")
        return adapter

    @contextmanager
    def holding(self, adapter: LoraAdapter | None) -> Iterator[None]:
        """Count the adapter of a call that is valid, but has no requests yet. A pause may keep it so."""
        call = object()
        if adapter:
            self._unsubmitted[call] = adapter
        try:
            yield
        finally:
            self._unsubmitted.pop(call, None)

    async def load_initial(self) -> None:
        for name, path in initial_adapters(self._deployment.settings):
            try:
                await self.load(name, path, self._deployment.worker.folder)
            except (InvalidRequest, EngineBusy) as error:
                raise StartupError(str(error)) from None

    async def load(self, name: object, path: object, base: str, *, may_replace: bool = False) -> None:
        """`base` is the folder of the model's weights. If it raises, nothing has changed."""
        lora = self._require_lora("lora_name")
        name = read_field("lora_name", name, str)
        path = read_field("lora_path", os.fspath(path) if isinstance(path, os.PathLike) else path, str)
        self._check_room(name, may_replace=may_replace)
        try:
            async with asyncio.timeout(MAX_LOAD_S), self._reading:
                read = partial(self._read, path, lora, Path(base))
                weights = await in_thread(read)
        except StartupError as error:
            raise InvalidRequest(f"The adapter {name} cannot be loaded: {error}", "lora_path") from None
        except TimeoutError:
            raise EngineBusy(f"The adapter {name} was not read within {MAX_LOAD_S:g} s; try again.") from None
        self._check_room(name, may_replace=may_replace)  # others may have been loaded meanwhile
        self.add(LoraAdapter(name, path, weights))

    def add(self, adapter: LoraAdapter) -> None:
        self.loaded = {**self.loaded, adapter.name: adapter}

    def unload(self, name: object) -> None:
        if (name := read_field("lora_name", name, str)) not in self.loaded:
            self._require_lora("lora_name")
            raise InvalidRequest(f"No adapter named {name!r:.80} is loaded.", "lora_name")
        self.loaded = {other: adapter for other, adapter in self.loaded.items() if other != name}

    def _require_lora(self, param: str) -> LoraSpec:
        if (lora := self._deployment.worker.lora) is None:
            raise InvalidRequest("This engine takes no adapters; start it with --enable-lora.", param)
        return lora

    def _check_room(self, name: str, *, may_replace: bool) -> None:
        if problem := name_problem(name, self._deployment.names):
            raise InvalidRequest(problem, "lora_name")
        if name in self.loaded and not may_replace:
            raise InvalidRequest(
                f"An adapter named {name} is loaded already; unload it, or set load_inplace.", "lora_name"
            )
        kept = [adapter.digest for other, adapter in self.loaded.items() if other != name]
        if len(kept) >= self._limit:
            raise InvalidRequest(
                f"{len(kept)} adapters are loaded, which is the limit; unload one, or raise --max-cpu-loras.",
                "lora_name",
            )
        used = {adapter.digest for adapter in (*self.in_use(), *self._unsubmitted.values())}
        if len(kept) + len(used.difference(kept)) >= self._limit:
            raise EngineBusy(
                f"With those that open requests still use, {self._limit} adapters are held, which is the "
                "limit; try again when those end, or raise --max-cpu-loras."
            )

    def _read(self, path: str, lora: LoraSpec, base: Path) -> Adapter:
        if not path or not path.isprintable():
            raise StartupError("its path must be a folder or a hub id.")
        folder = Source(path, None, self._deployment.settings.download_dir, FILES[0]).fetch(FILES)
        modules = adaptable_modules(self._deployment.worker.model, lora)
        return read_adapter(folder, modules, lora, partial(find_tensors, base))
