"""Changes which replicas serve: it tries again one that gave up, and adds or removes some on demand."""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio

from ninelives.actors.deadline import Deadline
from ninelives.core.router import Router
from ninelives.core.supervisor import Core
from ninelives.errors import EngineBusy, EngineFailed, RequestFailed
from ninelives.gpu.supervisor import Launcher
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import CoreFailed, Submit

FIRST_RETRY_S = 10.0
MAX_RETRY_S = 600.0  # a replica that has then served for so long starts from the first again
POLL_S = 0.05
SUSPENDED_POLL_S = 1.0


class Replicas:
    """A core is *on trial* until it has loaded and passed a health check. No request waits for it."""

    def __init__(
        self,
        router: Router,
        launcher: Launcher,
        make_core: Callable[[int], Core],
        post: Callable[..., None],
    ) -> None:
        self.on_trial: dict[int, Core] = {}
        self.is_scaling = False
        self._router = router
        self._launcher = launcher
        self._make_core = make_core
        self._post = post
        self._clock = asyncio.get_running_loop().time
        self._retries: dict[int, Deadline] = {}
        self._retry_s: dict[int, float] = {}
        self._joined_at: dict[int, float] = {}
        self._failure = ""  # of a replica that is being added
        self._is_closed = self._is_suspended = False

    def on_give_up(self, failure: Message) -> list[Message]:
        if isinstance(failure, CoreFailed):
            if self._clock() - self._joined_at.get(failure.replica, 0.0) > MAX_RETRY_S:
                self._retry_s.pop(failure.replica, None)
            self._retry_later(failure.replica)
        return self._router.handle(failure)

    def on_trial_message(self, core: Core, message: Message) -> list[Message]:
        effects, is_retry = core.handle(message), core.replica < len(self._router.cores)
        for failure in [effect for effect in effects if isinstance(effect, CoreFailed)]:
            effects.remove(failure)
            if is_retry:
                del self.on_trial[core.replica]
                self._retry_later(core.replica)
                effects.append(Incident("replica gave up", failure.reason, [], replica=core.replica))
            else:
                self._failure = failure.reason
        return effects + self._admit(core) if is_retry and _has_passed(core) else effects

    async def scale(self, count: int, drain_timeout_s: float) -> None:
        """If it raises, nothing has changed."""
        if self.is_scaling:
            raise EngineBusy("The number of replicas is being changed already; try again when that is done.")
        self.is_scaling = True
        try:
            if count > len(self._router.cores):
                await self._grow(count)
            elif count < len(self._router.cores):
                await self._shrink(count, drain_timeout_s)
        finally:
            self.is_scaling = False

    def suspend(self) -> None:
        """Try no replica until `resume`, since the weights are being changed or the engine sleeps."""
        self._is_suspended = True
        for replica in list(self.on_trial):
            self._stop_trying(replica)
            self._retry_in(replica, SUSPENDED_POLL_S)

    def resume(self) -> None:
        self._is_suspended = False

    def close(self) -> None:
        self._is_closed = True
        for replica in {*self._retries, *self.on_trial}:
            self._stop_trying(replica)

    async def _grow(self, count: int) -> None:
        """The worker supervisors' deadlines bound the wait."""
        self._failure, numbers = "", range(len(self._router.cores), count)
        try:
            cores = [self._try(replica) for replica in numbers]
            await self._until(lambda: bool(self._failure) or all(map(_has_passed, cores)))
            if self._failure:
                raise RequestFailed(f"No replica was added. {self._failure}")
        except BaseException:
            for replica in numbers:
                self._stop_trying(replica)
                self._launcher.remove(replica)
            raise
        for core in cores:
            self._post(*self._admit(core))

    async def _shrink(self, count: int, drain_timeout_s: float) -> None:
        """The last ones leave, as soon as all their requests may move and another replica can take them."""
        cores = self._router.cores

        def may_leave() -> bool:
            records = (record for core in cores[count:] for record in core.isolator.records.values())
            return any(core.is_accepting for core in cores[:count]) and not any(
                one.is_pinned for one in records
            )

        if not may_leave():
            with anyio.fail_after(drain_timeout_s):
                await self._until(may_leave)
        recalls = [effect for core in cores[count:] for effect in core.leave()]
        self._post(*recalls, Submit([]))  # after which the router moves all that those hold
        while len(cores) > count:
            self._stop_trying(replica := len(cores) - 1)
            self._retry_s.pop(replica, None)
            self._router.remove_last()
            self._launcher.remove(replica)

    async def _until(self, is_done: Callable[[], bool]) -> None:
        while not (self._is_closed or is_done()):  # noqa: ASYNC110 (any of many messages may bring it about)
            await asyncio.sleep(POLL_S)
        if self._is_closed:
            raise EngineFailed("The engine ended while the number of replicas was being changed.")

    def _retry_later(self, replica: int) -> None:
        """Its memory goes meanwhile, so that an operator can reset its device."""
        self._launcher.drop_memory(replica)
        retry_s = self._retry_s.get(replica, FIRST_RETRY_S)
        self._retry_s[replica] = min(2 * retry_s, MAX_RETRY_S)
        self._retry_in(replica, retry_s)

    def _retry_in(self, replica: int, delay_s: float) -> None:
        self._retries[replica] = Deadline(partial(self._retry, replica))
        self._retries[replica].set(delay_s)

    def _retry(self, replica: int) -> None:
        del self._retries[replica]
        if self._is_suspended:
            self._retry_in(replica, SUSPENDED_POLL_S)
        else:
            self._try(replica)

    def _try(self, replica: int) -> Core:
        core = self.on_trial[replica] = self._make_core(replica)
        core.put_on_trial(next(iter(self._router.cores[replica:]), None))
        core.worker_supervisor.start()
        return core

    def _admit(self, core: Core) -> list[Message]:
        del self.on_trial[core.replica]
        self._joined_at[core.replica] = self._clock()
        return self._router.add(core)

    def _stop_trying(self, replica: int) -> None:
        if retry := self._retries.pop(replica, None):
            retry.clear()
        if core := self.on_trial.pop(replica, None):
            core.close()


def _has_passed(core: Core) -> bool:
    return core.is_accepting and not core.restarts_in_a_row
