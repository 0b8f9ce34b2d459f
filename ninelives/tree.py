"""The root of the supervision tree. It wires the supervisors to one mailbox, and ends them in order."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ninelives.actors.mailbox import Mailbox
from ninelives.actors.memory import MemoryBudget
from ninelives.actors.report import describe
from ninelives.config.ranks import count_neighbours
from ninelives.config.resolve import Deployment
from ninelives.config.update import Checker
from ninelives.core.epoch import ActorClasses
from ninelives.core.gate import Gate
from ninelives.core.quarantine import Quarantine
from ninelives.core.replicas import Replicas
from ninelives.core.router import Router
from ninelives.core.supervisor import Core
from ninelives.core.switchboard import Switchboard
from ninelives.core.versions import Weights
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest, NinelivesError, StartupError
from ninelives.gpu.first_load import FirstLoad
from ninelives.gpu.supervisor import Launcher, WorkerSupervisor
from ninelives.gpu.vault import FIRST_MEMORY
from ninelives.lifecycle.reports import arrival
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.validation import ValidRequest
from ninelives.machine import default_host_budget_bytes
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import CoreFailed, GaveUp
from ninelives.messages.weights import weight_version
from ninelives.messages.workers import Starting, WorkerReady
from ninelives.observe.loading import LoadingBar
from ninelives.observe.log import log
from ninelives.observe.metrics import Metrics
from ninelives.observe.recorder import Recorder
from ninelives.specs.device import is_on_cuda
from ninelives.text.tokenizer import Tokenizer


class Tree:
    """An engine's actors. The simulator runs it too, and hands in its own workers and actors."""

    def __init__(
        self,
        deployment: Deployment,
        tokenizer: Tokenizer,
        launcher: Launcher,
        actor_classes: ActorClasses = ActorClasses(),  # noqa: B008 (it is frozen)
        request_actor: type[Request] = Request,
        recorder: type[Recorder] = Recorder,
        checker: Checker | None = None,
    ) -> None:
        settings, clock = deployment.settings, asyncio.get_running_loop().time
        replicas = range(settings.data_parallel_size)
        self._deployment, self._launcher, self._actor_classes = deployment, launcher, actor_classes
        self._quarantine = Quarantine()
        self.gate = Gate()
        weights = Weights(
            weight_version(0, deployment.fingerprint),
            deployment.worker,
            FirstLoad(deployment.worker),
            FIRST_MEMORY,
        )
        self._neighbours = deployment.worker.neighbours
        self.metrics = Metrics(deployment)
        self.budget = MemoryBudget(settings.host_memory_budget or default_host_budget_bytes())
        self._is_on_the_cpu = not is_on_cuda(deployment.worker.kernels)
        self.model = deployment.names[0]
        self._clock, self._began = clock, clock()
        self.failure = ""  # why it ended, once it has
        self.ended = asyncio.Event()
        self._started = asyncio.Event()
        self._loading = set(replicas)  # the replicas whose first worker is not yet ready
        self._bar = LoadingBar(len(replicas))
        cores = [self._make_core(one, weights) for one in replicas]
        self._router = Router(deployment, cores, self._quarantine, clock)
        self.cores = self._router.cores
        self.replicas = Replicas(self._router, launcher, self._make_core, self.post)
        self.requests = RequestSupervisor(
            tokenizer, self._places(), clock, request_actor, shares_prefixes=settings.share_prefix_cache
        )
        self.switchboard = Switchboard(
            deployment,
            weights,
            self.gate,
            self._router,
            self.replicas,
            self.requests,
            launcher,
            self._make_worker_supervisor,
            self.post,
            checker,
        )
        self.recorder = recorder(self.metrics)
        actors = (self.requests, self._router, self.recorder)
        routes = {kind: actor.handle for actor in actors for kind in actor.accepts}
        self._mailbox = Mailbox(routes | {CoreFailed: self.replicas.on_give_up, GaveUp: self._end})

    @property
    def uptime_s(self) -> float:
        return self._clock() - self._began

    async def start(self) -> None:
        """Load every replica. The worker supervisors' deadlines bound the wait."""
        for core in self.cores:
            core.worker_supervisor.start()
        await self._started.wait()
        if self.failure:
            raise StartupError(self.failure)

    def close(self) -> None:
        self.post(GaveUp("The engine was closed."))

    def post(self, *messages: Message) -> None:
        """Deliver these and all that follows from them. It never raises."""
        try:
            for stray in self._mailbox.exchange(*messages):
                log.error("message without a route", kind=type(stray).__name__)
        except Exception as error:
            self._on_supervisor_error(error)

    def submit(
        self, valids: Sequence[ValidRequest], tenant: str, replayed: Sequence[Request]
    ) -> list[Request]:
        self.post(*self.requests.make_room(tenant, len(valids)))
        if self.failure:
            raise EngineFailed(self.failure)
        requests, submit = self.requests.spawn(valids, tenant, replayed)
        if submit.jobs:
            self.post(*(arrival(one, tenant) for one in requests if not one.finish_reason), submit)
        return requests

    def stop(self, requests: Sequence[Request], error: NinelivesError | None) -> None:
        self.post(*self.requests.stop(requests, error))

    async def scale(self, count: int, drain_timeout_s: float) -> None:
        if count > (most := self._deployment.max_replicas):
            raise InvalidRequest(
                f"There is room for {most} replicas with caches of this size; to have more, start the server "
                "with a smaller --kv-cache-memory-bytes.",
                "new_data_parallel_size",
            )
        if self.switchboard.is_busy or self.switchboard.sleep_level:
            raise EngineBusy(
                "The engine is asleep, or is changing its state or its weights; scale it afterwards."
            )
        self.metrics.add_replicas(count)
        await self.replicas.scale(count, drain_timeout_s)
        self.requests.limit_places(self._places())
        self._neighbours = count_neighbours(replace(self._deployment.settings, data_parallel_size=count))
        for core in (*self.cores, *self.replicas.on_trial.values()):
            core.worker_supervisor.set_neighbours(self._neighbours)

    def is_using_the_cpu(self) -> bool:
        """Whether a worker computes on the host's own cores now. Any thread may ask."""
        return self._is_on_the_cpu and any(core.running for core in self.cores)

    def _places(self) -> int:
        return self._deployment.max_running * len(self.cores) + self._deployment.settings.max_num_queued_reqs

    def _make_core(self, replica: int, weights: Weights | None = None) -> Core:
        def post(message: Message) -> None:
            self._on_message(core, message)

        supervisor = self._make_worker_supervisor(replica, weights or self.switchboard.weights, post, False)
        core = Core(
            replica, self._deployment, supervisor, self._quarantine, post, self._actor_classes, self.gate
        )
        return core

    def _make_worker_supervisor(
        self, replica: int, weights: Weights, post: Callable[[Message], None], is_on_trial: bool
    ) -> WorkerSupervisor:
        return WorkerSupervisor(
            replica,
            replace(weights.spec, device_index=replica * weights.spec.ranks, neighbours=self._neighbours),
            self._launcher,
            post,
            weights.first_load,
            warm_spare=self._deployment.settings.warm_spare,
            step_timeout_s=self._deployment.step_timeout_s,
            memory=weights.memory,
            is_on_trial=is_on_trial,
        )

    def _on_message(self, core: Core, message: Message) -> None:
        """Worker supervisors and watchdogs call this from the event loop, never during an exchange."""
        replica = core.replica
        try:
            match message:
                case Starting():
                    if replica in self._loading:
                        self._bar.show(replica, message)
                case Incident():
                    self.post(replace(message, replica=replica))
                case _ if self.replicas.on_trial.get(replica) is core:
                    self.post(*self.replicas.on_trial_message(core, message))
                case _:
                    if self._loading and isinstance(message, WorkerReady):
                        self._note_loaded(replica)
                    self.post(*self._router.on_core_message(core, message))
        except Exception as error:
            self._on_supervisor_error(error)

    def _note_loaded(self, replica: int) -> None:
        self._loading.discard(replica)
        if not self._loading:
            self._bar.close(is_loaded=True)
            self._started.set()

    def _on_supervisor_error(self, error: Exception) -> None:
        """A supervisor itself has failed, and there is none above it. Nobody may be left waiting.

        Only the recorder gets what remains to be delivered, since any other actor may be the one that failed.
        """
        dropped, self._mailbox.dropped = self._mailbox.dropped, []
        for message in (*dropped, *self._end(GaveUp(f"A supervisor failed: {describe(error)}."))):
            if isinstance(message, self.recorder.accepts):
                self.recorder.handle(message)

    def _end(self, message: Message) -> list[Message]:
        if isinstance(message, GaveUp):
            self.failure = self.failure or message.reason
        self._loading.clear()
        self._bar.close(is_loaded=False)
        self.switchboard.close()
        self.replicas.close()
        for core in self.cores:
            core.close()
        self._started.set()
        self.ended.set()
        return self.requests.handle(message)
