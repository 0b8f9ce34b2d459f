"""What an operator or a trainer does to a serving engine, and what must hold after each operation."""

import asyncio
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from signal import SIGKILL

from ninelives.chaos.live.catalogue import FAULT_CALL, probes
from ninelives.chaos.live.client import Reply
from ninelives.chaos.live.faults import KILLED, FaultKind
from ninelives.chaos.live.fleet import Fleet, Host
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.record import ABORTING_PAUSE, Fault
from ninelives.chaos.live.server import Server, ServerLost
from ninelives.chaos.live.worker_faults import WorkerFaults

HALT_S = 1.0
VISITOR = "visitor"  # the adapter that comes and goes
_SLEEP = "/sleep?level={}&mode={}"


class Admin:
    def __init__(self, fleet: Fleet, judge: Judge, workers: WorkerFaults) -> None:
        self._fleet, self._judge, self._workers = fleet, judge, workers
        self._options = fleet.options
        self._random = Random(f"{fleet.options.seed} admin")
        self._salts = count()

    def kinds(self) -> list[FaultKind]:
        """These take their turns among the faults."""
        kinds, kill = [], partial(self._workers.signal_worker, SIGKILL)
        if self._options.new_weights:
            kinds += [
                FaultKind("update of the weights", lambda _: self.switch_weights()),
                FaultKind("update from a cut file", self._update_badly),
                FaultKind("kill during an update", self._kill_during_update, (KILLED,), 1),
            ]
        if self._options.admin:
            kinds += [
                FaultKind(ABORTING_PAUSE, self._abort),
                FaultKind("pause that waits", partial(self._halt, "/pause?mode=wait", None)),
                FaultKind("kill during a pause", partial(self._halt, "/pause?mode=keep", kill), (KILLED,), 1),
                FaultKind("sleep at level 1", partial(self._halt, _SLEEP.format(1, "keep"), None)),
                FaultKind("sleep at level 2", partial(self._halt, _SLEEP.format(2, "wait"), None)),
                FaultKind("one more replica for a while", self._scale),
            ]
        return kinds

    async def visit(self) -> None:
        """These go on beside the faults."""
        if hosts := list(self._fleet.in_service):
            with self._random.choice(hosts).visit() as server:
                if self._options.adapters:
                    await self._swap_adapter(server)
                if self._options.admin:
                    await self._reset_prefix_cache(server)

    async def switch_weights(self) -> None:
        """Give every server the weights that it does not have."""
        fleet, options = self._fleet, self._options
        fleet.weights = options.new_weights if fleet.weights == options.model else options.model
        versions = await asyncio.gather(*(self._update(host.server) for host in fleet.hosts))
        self._require(len(set(versions)) == 1, f"the same weights got the versions {versions}")

    async def catch_up(self, host: Host) -> None:
        """A server starts with the model of its command line."""
        if self._fleet.weights != self._options.model:
            await self._update(host.server)

    async def put_to_sleep(self, host: Host) -> None:
        await self._post(host.server, _SLEEP.format(1, "keep"))

    def _require(self, holds: object, complaint: str) -> None:
        self._judge.record.traffic["admin checks"] += 1
        if not holds:
            self._judge.record.add_violation("disobeyed", complaint)

    async def _post(self, server: Server, path: str, status: int = 200, **body: object) -> Reply:
        reply = await server.ask("POST", path, self._fleet.admin_key, body)
        if reply.status != status:
            raise ServerLost(f"{path} got {reply.failure or reply.status}, not {status}.")
        return reply

    async def _update(self, server: Server) -> str:
        before = (await server.status()).weight_version
        version = (await self._post(server, "/update_weights", folder=self._fleet.weights)).weight_version
        now = (await server.status()).weight_version
        self._require(before != version == now, f"an update from {before} to {version} left {now}")
        return version

    async def _update_badly(self, fault: Fault) -> None:
        server, model = self._workers.host.server, Path(self._options.model)
        before = (await server.status()).weight_version
        with tempfile.TemporaryDirectory(prefix="ninelives-chaos-") as folder:
            _write_cut_copy(model, Path(folder))
            await self._post(server, "/update_weights", 400, folder=folder)
        self._require((await server.status()).weight_version == before, "a cut file changed the weights")

    async def _kill_during_update(self, fault: Fault) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.switch_weights())
            server = self._workers.host.server
            await server.wait_for("begin an update", lambda now: now.is_updating, self._fleet.timeout_s)
            await self._workers.signal_worker(SIGKILL, fault)

    async def _halt(
        self, path: str, meanwhile: Callable[[Fault], Awaitable[None]] | None, fault: Fault
    ) -> None:
        server, is_sleep = self._workers.host.server, path.startswith("/sleep")
        await self._post(server, path)
        await asyncio.sleep(HALT_S)  # the last step's tokens may not have been counted yet
        before = await server.status()
        await (meanwhile(fault) if meanwhile else asyncio.sleep(HALT_S))
        now, (ready, _) = await server.status(), await server.get("/ready")
        made = now.tokens.output - before.tokens.output
        self._require(not made and ready == 503, f"after {path}, {made} tokens came and /ready got {ready}")
        self._require(not is_sleep or not now.workers + now.spares, f"after {path}, workers were left")
        await self._post(server, "/wake_up" if is_sleep else "/resume")

    async def _abort(self, fault: Fault) -> None:
        """Only while it lasts may an innocent call be aborted."""
        await self._halt("/pause?mode=abort", None, fault)
        await self._judge.outlast_open_calls()

    async def _scale(self, fault: Fault) -> None:
        server = self._workers.host.server
        for size in (self._options.replicas + 1, self._options.replicas):
            await self._post(server, "/scale_elastic_ep", new_data_parallel_size=size)
            replicas = len((await server.status()).replicas)
            self._require(replicas == size, f"there are {replicas} replicas, not {size}")
            await self._judge.require_answer(FAULT_CALL._replace(replica=size - 1), stream=True, to=server)

    async def _swap_adapter(self, server: Server) -> None:
        """A stream keeps the adapter that it began with, while the name is given to another and unloaded."""
        choices = list(zip(self._options.adapters, probes(self._options.adapters)[1:], strict=True))
        streams = []
        async with asyncio.TaskGroup() as group:
            for path, probe in self._random.choices(choices, k=2):
                await self._post(
                    server, "/v1/load_lora_adapter", lora_name=VISITOR, lora_path=path, load_inplace=True
                )
                call, begun = probe.with_fields(model=VISITOR), asyncio.Event()
                sending = self._judge.send(call, stream=True, to=server, on_frame=partial(_set, begun))
                streams.append((call, task := group.create_task(sending)))
                task.add_done_callback(partial(_set, begun))
                await begun.wait()
            await self._post(server, "/v1/unload_lora_adapter", lora_name=VISITOR)
        for call, task in streams:
            self._judge.require_success(call, task.result())
        late = await self._judge.send(call, stream=False, to=server)
        self._require(late.status == 404, f"an unloaded adapter got {late.failure or 'an answer'}")
        self._judge.record.traffic["adapters swapped under a stream"] += 1

    async def _reset_prefix_cache(self, server: Server) -> None:
        call = FAULT_CALL.with_fields(cache_salt=f"reset {next(self._salts)}")._replace(replica=0)
        await self._judge.require_answer(call, stream=False, to=server)
        await self._post(server, "/reset_prefix_cache?reset_running_requests=true")
        hits = (await self._judge.require_answer(call, stream=False, to=server)).cached_tokens
        self._require(not hits, f"{hits} tokens were found in a prefix cache that had been reset")
        self._judge.record.traffic["prefix caches reset"] += 1


def _set(event: asyncio.Event, _: object) -> None:
    event.set()


def _write_cut_copy(model: Path, folder: Path) -> None:
    for path in model.glob("*.json"):
        shutil.copy(path, folder)
    for path in model.glob("*.safetensors"):
        with path.open("rb") as whole:
            (folder / path.name).write_bytes(whole.read(min(path.stat().st_size // 2, 1 << 20)))
