"""Pauses an engine, puts it to sleep, and changes its weights, one such operation at a time.

New weights get new workers, new memory and an empty cache. The requests stay with their cores, which take
those workers as they would after a crash. So a request could mix two versions only by being open across the
switch, and the switch ends each call that is bound to the old one.

- On a CPU the new workers load beside the old ones, which serve meanwhile. Then the bound calls drain.
- A GPU has room for one set. The calls drain first, and the old weights wait in the host's memory, from where
  they come back if the new ones fail. The old folder may hold the new checkpoint by then.
"""

import asyncio
import dataclasses
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Literal, TypeVar

import anyio
from msgspec.structs import replace

from ninelives.config.resolve import Deployment
from ninelives.config.update import Checked, Checker
from ninelives.core.gate import Gate
from ninelives.core.replicas import POLL_S, Replicas
from ninelives.core.router import Router
from ninelives.core.supervisor import Core
from ninelives.core.versions import MakeSupervisor, Trial, Weights, without_cache
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest, RequestAborted, RequestFailed
from ninelives.gpu.first_load import FirstLoad
from ninelives.gpu.supervisor import Launcher
from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.messages.base import Message
from ninelives.messages.requests import ClearCache, GateMoved
from ninelives.messages.weights import WeightVersion, weight_version
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import MAX_START_S

PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]
T = TypeVar("T")

MAX_OPERATIONS = 16  # that run or wait


class Switchboard:
    """An operation that has been accepted runs to its end, also if its caller is cancelled."""

    def __init__(
        self,
        deployment: Deployment,
        weights: Weights,
        gate: Gate,
        router: Router,
        replicas: Replicas,
        requests: RequestSupervisor,
        launcher: Launcher,
        make_supervisor: MakeSupervisor,
        post: Callable[..., None],
        checker: Checker | None,
    ) -> None:
        self.weights, requests.weights = weights, weights.version
        self.is_paused = self.is_updating = False
        self.sleep_level: int | None = None
        self.updates = Counter(done=0, failed=0)
        self.has_room_for_two = not is_on_cuda(deployment.worker.kernels)
        self._deployment, self._gate, self._router, self._replicas = deployment, gate, router, replicas
        self._requests, self._launcher, self._make_supervisor = requests, launcher, make_supervisor
        self._post, self._checker = post, checker
        self._sleeping: set[WakeTag] = set()
        self._numbers = count(1 + max(FIRST_MEMORY))
        self._lock = asyncio.Lock()
        self._operations: dict[asyncio.Task[object], None] = {}
        self._trial: Trial | None = None
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._operations)

    async def update(
        self, folder: str, name: str | None, drain_timeout_s: float, load_timeout_s: float
    ) -> WeightVersion:
        return await self._perform(partial(self._update, folder, name, drain_timeout_s, load_timeout_s))

    async def pause(self, mode: PauseMode, drain_timeout_s: float, *, clears_cache: bool) -> None:
        async def pause() -> None:
            await self._halt(mode, drain_timeout_s)
            self.is_paused = True
            if clears_cache and mode != "keep":
                self._tell_cores(ClearCache())

        await self._perform(pause)

    async def resume(self) -> None:
        async def resume() -> None:
            self.is_paused = False

        await self._perform(resume)

    async def sleep(self, level: int, mode: PauseMode, drain_timeout_s: float) -> None:
        if level and not self._deployment.settings.enable_sleep_mode:
            raise InvalidRequest(f"A sleep at level {level} needs --enable-sleep-mode.", "level")
        if level == 1 and not self.weights.spec.device.outlives:
            raise InvalidRequest("Memory cannot outlive a worker on this machine; use level 2.", "level")
        await self._perform(partial(self._sleep, level, mode, drain_timeout_s))

    async def wake_up(self, tags: Set[WakeTag]) -> None:
        await self._perform(partial(self._wake_up, tags))

    def reset_prefix_cache(self, *, recalls: bool) -> bool:
        if not recalls and any(core.running for core in self._cores):
            return False
        self._tell_cores(ClearCache())
        return True

    def close(self) -> None:
        self._is_closed = True
        self._gate.open()  # the calls that wait before it are then refused
        if self._trial:
            self._trial.close()
        for operation in self._operations:
            operation.cancel()

    # One operation at a time

    async def _perform(self, operation: Callable[[], Awaitable[T]]) -> T:
        if len(self._operations) >= MAX_OPERATIONS:
            raise EngineBusy(
                f"{MAX_OPERATIONS} updates, pauses and sleeps are waiting already; try again later."
            )
        if not self._is_closed:
            task = asyncio.create_task(self._in_turn(operation))
            self._operations[task] = None
            task.add_done_callback(self._forget)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise EngineFailed("The engine has ended.")

    def _forget(self, operation: asyncio.Task[object]) -> None:
        del self._operations[operation]
        if not operation.cancelled():
            operation.exception()  # its caller may have left

    async def _in_turn(self, operation: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            await self._until(lambda: not self._replicas.is_scaling)
            try:
                return await operation()
            finally:
                self._settle()

    def _settle(self) -> None:
        """However an operation has ended, the gate and the replicas follow the state that it has left."""
        if self._is_closed:
            return
        if not self.sleep_level:
            self._replicas.resume()
        if self.is_paused or self.sleep_level is not None:
            self._gate.shut()
        else:
            self._gate.open()
        self._tell_cores(GateMoved())

    # The operations

    async def _update(
        self, folder: str, name: str | None, drain_timeout_s: float, load_timeout_s: float
    ) -> WeightVersion:
        self.is_updating, old, outcome = True, self.weights, "failed"
        memory = MemoryIds(*(next(self._numbers) for _ in MemoryIds._fields))
        try:
            checked = await self._check(folder, load_timeout_s)
            spec = replace(old.spec, folder=checked.folder, load_format="safetensors")
            version = weight_version(old.version.number + 1, checked.fingerprint, name)
            self._replicas.suspend()
            switch = self._switch_beside if self.has_room_for_two else self._switch_in_place
            new = Weights(version, spec, FirstLoad(spec), memory)
            await (self._switch_asleep if self.sleep_level else switch)(
                new, checked, drain_timeout_s, load_timeout_s
            )
            outcome = "done"
            return version
        except RequestFailed as error:
            raise RequestFailed(f"The weights were not changed. {error}") from None
        finally:
            self.is_updating = False
            self.updates[outcome] += 1
            self._launcher.release(*(memory if self.weights is old else old.memory))

    async def _switch_beside(
        self, new: Weights, checked: Checked, drain_timeout_s: float, load_timeout_s: float
    ) -> None:
        async with self._trying(new) as trial:
            await self._await_load(trial, load_timeout_s, checked)
            await self._drain(drain_timeout_s, unless=lambda: bool(trial.failure))
            await self._await_load(trial, load_timeout_s)  # one may have been lost meanwhile
            self._gate.shut()
            self._stop_workers()
            self._commit(new)
            self._serve_with(trial)

    async def _switch_in_place(
        self, new: Weights, checked: Checked, drain_timeout_s: float, load_timeout_s: float
    ) -> None:
        if not new.spec.device.outlives:
            raise RequestFailed(
                "Memory cannot outlive a worker on this machine, so a failed update could not be undone; "
                "sleep at level 2, update, and wake up."
            )
        await self._halt("wait", drain_timeout_s)
        try:
            await self._give_up_pools()
            await self._offload(self.weights)
            async with self._trying(new) as trial:
                await self._await_load(trial, load_timeout_s, checked)
                self._commit(new)
                self._serve_with(trial)
        finally:
            self._restart_sleepers()

    async def _switch_asleep(
        self, new: Weights, checked: Checked, drain_timeout_s: float, load_timeout_s: float
    ) -> None:
        """The weights are read now, since their folder may be gone by the time that the engine wakes."""
        await self._offload(self.weights)
        offloads = "weights" in self._sleeping and not self.has_room_for_two
        await self._fill_vaults(new, load_timeout_s, checked, offloads=offloads)
        self._commit(new)
        self.sleep_level = 1 if new.spec.device.outlives else 2

    async def _sleep(self, level: int, mode: PauseMode, drain_timeout_s: float) -> None:
        await self._halt(mode, drain_timeout_s)
        if level:
            self._replicas.suspend()
            await self._give_up_pools()
        if level == 1:
            try:
                await self._offload(self.weights)
            except RequestFailed:
                if not self.sleep_level:
                    self._restart_sleepers()
                raise
        elif level == 2:
            self._release(self.weights, "weights", "offloaded")
            self.weights.is_on_device = False
        self.sleep_level = max(level, self.sleep_level or 0)
        self._sleeping |= {"weights", "kv_cache"} if level else {"scheduling"}
        self._sleeping -= {"scheduling"} if self.sleep_level else set()

    async def _wake_up(self, tags: Set[WakeTag]) -> None:
        """No memory is taken until every tag is awake, so an update in between finds the device free."""
        if self.sleep_level and self._sleeping <= tags:
            try:
                async with self._trying(self.weights) as trial:
                    await self._await_load(trial, MAX_START_S)
                    self._serve_with(trial)
            except RequestFailed as error:
                self._forget_failed_wake()
                raise RequestFailed(f"The engine is still asleep. {error}") from None
        self._sleeping -= tags
        if not self._sleeping:
            self.sleep_level = None

    # Their parts

    @property
    def _cores(self) -> list[Core]:
        """One that has given up is tried again later, with the weights of that time."""
        return [core for core in self._router.cores if not core.has_failed]

    def _tell_cores(self, message: Message) -> None:
        for core in self._cores:
            core.post(message)

    async def _until(self, is_done: Callable[[], bool], timeout_s: float = math.inf) -> bool:
        """Without a timeout, the deadlines of the cores or of the worker supervisors bound the wait."""
        due = anyio.current_time() + timeout_s
        while not is_done():
            if anyio.current_time() >= due:
                return False
            await asyncio.sleep(POLL_S)
        return True

    async def _check(self, folder: str, timeout_s: float) -> Checked:
        if self._checker is None:
            raise RequestFailed("This engine reads no checkpoints.")
        return await _read_within(timeout_s, self._checker.check(folder))

    async def _drain(self, timeout_s: float, unless: Callable[[], bool] = lambda: False) -> None:
        """Let only the bound calls run, until they have ended. A pause lets none."""

        def is_drained() -> bool:
            bound = {request for call in self._requests.calls() if call.is_bound for request in call.live}
            self._gate.drain(bound)
            self._tell_cores(GateMoved())
            return unless() or not any(call.is_bound for call in self._requests.calls())

        if not self.is_paused and self.sleep_level is None:
            await self._until(is_drained, timeout_s)

    async def _halt(self, mode: PauseMode, drain_timeout_s: float) -> None:
        """When it returns, no step is in flight, and the requests that are left are held."""
        if mode == "wait":
            await self._drain(drain_timeout_s)
        self._gate.shut()
        if mode == "abort":
            requests = [request for call in self._requests.calls() for request in call.live.values()]
            self._post(
                *self._requests.stop(requests, RequestAborted("A pause of the engine aborted this request."))
            )
        self._tell_cores(GateMoved())
        await self._until(lambda: not any(core.epoch.gpu.unretired for core in self._cores))

    @asynccontextmanager
    async def _trying(self, weights: Weights) -> AsyncIterator[Trial]:
        """The workers that no core has taken are gone when the block ends."""
        trial = self._trial = Trial(self._make_supervisor, weights, [core.replica for core in self._cores])
        try:
            yield trial
        finally:
            trial.close()
            if not self._is_closed:
                await self._until(lambda: not any(one.has_processes for one in trial.supervisors.values()))

    async def _await_load(self, trial: Trial, timeout_s: float, checked: Checked | None = None) -> None:
        if not await self._until(lambda: trial.is_ready or bool(trial.failure), timeout_s):
            raise RequestFailed(f"A worker did not load them within {timeout_s:g} s; raise load_timeout.")
        if checked and self._checker:
            await _read_within(timeout_s, self._checker.confirm(checked))
        if trial.failure:
            raise RequestFailed(trial.failure)

    async def _fill_vaults(
        self, weights: Weights, timeout_s: float, checked: Checked | None = None, *, offloads: bool
    ) -> None:
        spec = without_cache(weights.spec, self._deployment.sizes.weight_bytes, offloads=offloads)
        memory = weights.memory._replace(pools=next(self._numbers))
        try:
            async with self._trying(dataclasses.replace(weights, spec=spec, memory=memory)) as trial:
                await self._await_load(trial, timeout_s, checked)
        finally:
            self._launcher.release(memory.pools)
        if offloads:
            self._release(weights, "weights")
            weights.is_on_device = False

    async def _offload(self, weights: Weights) -> None:
        """On a CPU they are in the host's memory already."""
        if weights.is_on_device and weights.spec.device.outlives and not self.has_room_for_two:
            try:
                await self._fill_vaults(weights, MAX_START_S, offloads=True)
            except RequestFailed:
                self._release(weights, "offloaded")  # nothing has vouched for it
                raise

    def _stop_workers(self) -> None:
        for core in self._cores:
            self._post(*core.sleep())

    async def _give_up_pools(self) -> None:
        self._stop_workers()
        await self._until(lambda: not any(core.worker_supervisor.has_processes for core in self._cores))
        self._release(self.weights, "pools")

    def _release(self, weights: Weights, *parts: str) -> None:
        self._launcher.release(*(getattr(weights.memory, part) for part in parts))
        weights.memory = weights.memory._replace(**{part: next(self._numbers) for part in parts})

    def _forget_failed_wake(self) -> None:
        """Weights that it may have read from other files must not be kept."""
        self._release(self.weights, "pools", *(() if self.weights.is_on_device else ("weights",)))

    def _commit(self, new: Weights) -> None:
        self.weights = new
        self._post(*self._requests.change_weights(new.version))

    def _serve_with(self, trial: Trial) -> None:
        self.weights.is_on_device = True
        for core in self._cores:
            core.wake(trial.supervisors.pop(core.replica))

    def _restart_sleepers(self) -> None:
        """They load their weights again as after a crash, with all its tries."""
        for core in self._cores:
            if core.state == "sleeping":
                self.weights.is_on_device = True
                core.wake(self._make_supervisor(core.replica, self.weights, core.post, False))


async def _read_within(timeout_s: float, reading: Awaitable[T]) -> T:
    """Storage that stops answering must not hold up the engine, or the operations that wait."""
    with anyio.move_on_after(timeout_s):
        return await reading
    raise RequestFailed(f"Their files were not read within {timeout_s:g} s; raise load_timeout.")
