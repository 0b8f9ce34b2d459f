"""The root of the supervision tree. It wires the supervisors to one mailbox, and ends them in order."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from tqdm import tqdm

from ninelives.actors.mailbox import Mailbox
from ninelives.actors.report import describe
from ninelives.config.resolve import Deployment
from ninelives.core.epoch import Cast
from ninelives.core.supervisor import Core
from ninelives.errors import NinelivesError, StartupError
from ninelives.gpu.keeper import Worker, WorkerKeeper
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.requests import GaveUp
from ninelives.messages.workers import Starting, WorkerReady
from ninelives.observe.log import log
from ninelives.observe.metrics import Metrics
from ninelives.observe.recorder import Recorder
from ninelives.observe.status import ReplicaStatus, Status, WorkerStatus
from ninelives.text.tokenizer import Tokenizer


class Tree:
    def __init__(
        self,
        deployment: Deployment,
        tokenizer: Tokenizer,
        launch: Callable[[], Worker],
        cast: Cast = Cast(),  # noqa: B008 (it is frozen)
        request_actor: type[Request] = Request,
        recorder: type[Recorder] = Recorder,
    ) -> None:
        settings = deployment.settings
        self.metrics = Metrics(deployment)
        self.failure = ""
        self.ended = asyncio.Event()
        self._started = asyncio.Event()
        self._bar: tqdm[NoReturn] | None = None
        self._keeper = WorkerKeeper(
            deployment.worker,
            launch,
            self.post,
            warm_spare=settings.warm_spare,
            step_timeout_s=deployment.step_timeout_s,
        )
        limit = deployment.max_running + settings.max_num_queued_reqs
        self.requests = RequestSupervisor(tokenizer, limit, asyncio.get_running_loop().time, request_actor)
        self.core = Core(deployment, self._keeper, self.post, cast)
        self._recorder = recorder(self.metrics)
        actors = (self.requests, self.core, self._recorder)
        routes = {kind: actor.handle for actor in actors for kind in actor.accepts}
        self._mailbox = Mailbox(routes | {Starting: self._show, WorkerReady: self._ready, GaveUp: self._end})

    async def start(self) -> None:
        """Load the first worker. The keeper's deadlines bound the wait."""
        self._keeper.start()
        await self._started.wait()
        if self.failure:
            raise StartupError(self.failure)

    def close(self) -> None:
        self.post(GaveUp("The engine was closed."))

    def post(self, *messages: Message) -> None:
        try:
            for message in messages:
                for stray in self._mailbox.exchange(message):
                    log.error("message without a route", kind=type(stray).__name__)
        except Exception as error:
            # A supervisor itself has failed, and there is none above it. Nobody may be left waiting.
            self._end(GaveUp(f"A supervisor failed: {describe(error)}."))

    def submit(self, valids: Sequence[ValidRequest]) -> list[Request]:
        requests, submit = self.requests.spawn(valids)
        self.post(submit)
        return requests

    def stop(self, requests: Sequence[Request], error: NinelivesError | None) -> None:
        self.post(*self.requests.stop(requests, error))

    def status(self) -> Status:
        worker, spare = self._keeper.worker, self._keeper.spare
        core, counts = self.core, self.requests.counts()
        replica = ReplicaStatus(
            replica=0,
            state=core.state,
            epoch=core.epoch.number,
            pool=core.epoch.pool.counts(),
            slots=core.epoch.pool.slot_counts(),
            running=counts["running"],
            waiting=counts["queued"],
            worker_restarts=core.restarts["worker"],
            core_restarts=core.restarts["core"],
        )
        return Status(
            replicas=[replica],
            state=self.core.state,
            epoch=self.core.epoch.number,
            workers=[WorkerStatus(replica=0, rank=0, pid=worker.pid)] if worker else [],
            spares=[WorkerStatus(replica=0, rank=0, pid=spare.pid)] if spare else [],
            pool=self.core.epoch.pool.counts(),
            slots=self.core.epoch.pool.slot_counts(),
            requests=self.requests.counts(),
            worker_restarts=self.core.restarts["worker"],
            core_restarts=self.core.restarts["core"],
            requests_resumed=self._recorder.resumed,
            requests_quarantined=self._recorder.quarantined,
            incidents=[*self._recorder.incidents, *self.core.open_incidents()],
        )

    def _show(self, message: Message) -> list[Message]:
        if isinstance(message, Starting) and message.total_bytes and not self._started.is_set():
            if self._bar is None:
                self._bar = tqdm(
                    desc="Loading weights", total=message.total_bytes, unit="B", unit_scale=True, disable=None
                )
            self._bar.update(message.done_bytes - self._bar.n)
        return []

    def _ready(self, message: Message) -> list[Message]:
        if self._bar is not None and not self._started.is_set():
            self._bar.update((self._bar.total or 0) - self._bar.n)
            self._bar.close()
        self._started.set()
        return self.core.handle(message)

    def _end(self, message: Message) -> list[Message]:
        if isinstance(message, GaveUp):
            self.failure = self.failure or message.reason
        if self._bar is not None:
            self._bar.close()
        self.core.close()
        self._started.set()
        self.ended.set()
        return self.requests.handle(message)
