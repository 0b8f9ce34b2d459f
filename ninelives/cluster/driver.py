"""`python -m ninelives.cluster.driver SOCKET HOST_PID`: the one process of an engine that talks to Ray.

It owns the placement groups and the actors, and none is detached, so Ray removes them all when it goes.
"""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ninelives.actors.child import EXIT_WAIT_S, attach_to_parent
from ninelives.cluster import messages, relay
from ninelives.cluster.messages import (
    ChildData,
    ChildExited,
    Connect,
    Connected,
    Drop,
    Kill,
    Placed,
    Release,
    Spawn,
    Spawned,
)
from ninelives.errors import first_line
from ninelives.gpu import oom, wire
from ninelives.gpu.worker.loop import HEARTBEAT_S
from ninelives.messages.base import Message
from ninelives.messages.workers import Exited, Starting, WorkerLost

SHARE = 0.5  # of a bundle for a relay, so that one need not wait for its exiting predecessor
ANSWER_WAIT_S = 2.0  # for a relay to confirm a kill; a silent one is taken for lost

_HEARTBEAT = wire.frame(Starting(0, 0))


class Child:
    """One process, from its placement to its end."""

    def __init__(self, spawn: Spawn, actor: Any, needs: Connect, send: Callable[[Message], None]) -> None:
        self._spawn = spawn
        self.has_lost_relay = False  # it is dead, or cannot be trusted to answer
        self._actor = actor
        self._needs = needs
        self._send = send
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()  # at most a load and the plans in flight
        self._killed = asyncio.Event()
        self._has_started = False

    def write(self, data: bytes) -> None:
        self._unsent.put_nowait(data)

    def kill(self) -> None:
        self._killed.set()

    async def run(self) -> Exited:
        tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._end_when_killed())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return (tasks[0] if tasks[0] in done else tasks[1]).result()
        except RayError as error:
            self.has_lost_relay = True
            return Exited(-signal.SIGKILL, _explain(error))
        finally:
            for task in tasks:
                task.cancel()

    async def _follow(self) -> Exited:
        child, spawn = self._spawn.child, self._spawn
        start = self._actor.start.remote(
            child, spawn.arguments, self._needs.environment, self._needs.threads, spawn.stdin, spawn.memory
        )
        starting = _future(start)
        due = asyncio.get_running_loop().time() + self._needs.timeout_s + ANSWER_WAIT_S
        while not (await asyncio.wait([starting], timeout=HEARTBEAT_S))[0]:
            if asyncio.get_running_loop().time() > due:
                self.has_lost_relay = True
                detail = f"Ray found no node for it within {self._needs.timeout_s:g} s"
                return Exited(-signal.SIGKILL, WorkerLost("worker killed", detail))
            if spawn.stdin is None:
                self._send(ChildData(child, _HEARTBEAT))
        self._send(Spawned(child, *starting.result()))
        self._has_started = True
        writing = asyncio.create_task(self._write())
        try:
            while data := await self._actor.read.remote(child):
                self._send(ChildData(child, data))
        finally:
            writing.cancel()
        code, was_out_of_memory = await self._actor.wait.remote(child)
        return Exited(code, oom.LOSS if was_out_of_memory else None, drops_memory=was_out_of_memory)

    async def _write(self) -> None:
        """One call at a time, because an actor with threads may take its calls in any order."""
        with suppress(RayError):  # the reader says why
            while True:
                parts = [await self._unsent.get()]
                parts += (self._unsent.get_nowait() for _ in range(self._unsent.qsize()))
                await self._actor.write.remote(self._spawn.child, b"".join(parts))

    async def _end_when_killed(self) -> Exited:
        """The child's own end comes first, if its node still answers."""
        await self._killed.wait()
        if not self._has_started:
            self._actor.cancel.remote(self._spawn.child)
            return Exited(-signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(_future(self._actor.kill.remote(self._spawn.child)), ANSWER_WAIT_S)
            await asyncio.sleep(EXIT_WAIT_S)
        self.has_lost_relay = True
        return Exited(-signal.SIGKILL, drops_memory=True)


class Driver:
    def __init__(self, needs: Connect, send: Callable[[Message], None]) -> None:
        """The ranks of a replica are packed on as few nodes as will hold them."""
        self._needs = needs
        self._send = send
        self._shortfall = _shortfall(needs)
        self._groups: dict[int, PlacementGroup] = {}  # by replica
        self._relays: dict[tuple[int, int], Any] = {}  # by replica and rank
        self._relay: Any = ray.remote(relay.Relay)
        self._children: dict[int, Child] = {}

    async def reserve(self) -> None:
        """A child waits a little longer than this does, since this can say why."""
        self._send(Connected(self._shortfall))
        ready = [_future(self._group(replica).ready()) for replica in range(self._needs.replicas)]
        _, pending = await asyncio.wait(ready, timeout=self._needs.timeout_s)
        reason = self._shortfall or "no node has room for another"
        problem = f"Ray found no place for the ranks within {self._needs.timeout_s:g} s: {reason}."
        self._send(Placed(f"{problem} Add nodes, or use fewer ranks or replicas." if pending else ""))

    def handle(self, message: Message, tasks: asyncio.TaskGroup) -> None:
        match message:
            case Spawn():
                place = message.replica, message.rank
                actor = self._relays[place] = self._relays.get(place) or self._place(message)
                self._children[message.child] = Child(message, actor, self._needs, self._send)
                tasks.create_task(self._supervise(message.child, place, actor))
            case ChildData() if child := self._children.get(message.child):
                child.write(message.data)
            case Kill() if child := self._children.get(message.child):
                child.kill()
            case Release():
                for actor in self._relays.values():
                    actor.release.remote(message.numbers)
            case Drop():
                for place in [place for place in self._relays if place[0] == message.replica]:
                    ray.kill(self._relays.pop(place))
                if message.is_for_good and message.replica in self._groups:
                    remove_placement_group(self._groups.pop(message.replica))

    def _group(self, replica: int) -> PlacementGroup:
        if replica not in self._groups:
            self._groups[replica] = placement_group([self._needs.bundle] * self._needs.ranks, strategy="PACK")
        return self._groups[replica]

    def _place(self, spawn: Spawn) -> Any:
        """When a node is lost, Ray moves its bundles, and a new actor waits for that."""
        bundle = self._needs.bundle
        return self._relay.options(
            num_cpus=SHARE * bundle.get("CPU", 0),
            num_gpus=SHARE * bundle.get("GPU", 0),
            max_concurrency=relay.THREADS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group(spawn.replica), spawn.rank),
        ).remote()

    async def _supervise(self, child: int, place: tuple[int, int], actor: Any) -> None:
        exited = await self._children[child].run()
        if self._children.pop(child).has_lost_relay and self._relays.get(place) is actor:
            ray.kill(self._relays.pop(place))
        self._send(ChildExited(child, exited))


def _future(reference: Any) -> "asyncio.Future[Any]":
    future: asyncio.Future[Any] = asyncio.ensure_future(reference)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())  # it may be abandoned
    return future


def _shortfall(needs: Connect) -> str:
    ((kind, each),) = needs.bundle.items()
    needed, free = each * needs.ranks * needs.replicas, ray.available_resources().get(kind, 0)
    return f"they need {needed:g} {kind}s, and the cluster has {free:g} free" if free < needed else ""


def _explain(error: RayError) -> WorkerLost:
    if isinstance(error, OutOfMemoryError):
        return WorkerLost("worker crashed", "Ray killed it because its node was short of memory")
    if isinstance(error, RayTaskError) or (isinstance(error, ActorDiedError) and error.actor_init_failed):
        last_line = str(error).strip().rpartition("\n")[2]
        return WorkerLost("worker crashed", f"its Ray actor raised {last_line:.300}")
    return WorkerLost("worker killed", "its Ray node or actor was lost")


def _connect() -> str:
    """Return why it cannot. An address is always given, since Ray starts a cluster where there is none."""
    address = messages.cluster_address()
    if address == "local":
        return "RAY_ADDRESS is 'local', which would start a cluster; give the address of one that runs."
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        reason = first_line(error).partition(". ")[0]
        return f"No Ray cluster can be joined at {address} ({reason:.300}). {messages.JOIN_ADVICE}"
    return ""


async def _serve(descriptor: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    frames, driver = wire.FrameReader(messages.TO_DRIVER), None

    def send(message: Message) -> None:
        writer.write(wire.frame(message))

    async with asyncio.TaskGroup() as tasks:
        while data := await reader.read(wire.READ_BYTES):
            for message in frames.feed(data):
                if driver:
                    driver.handle(message, tasks)
                elif isinstance(message, Connect) and (problem := _connect()):
                    send(Placed(problem, has_joined=False))
                elif isinstance(message, Connect):
                    driver = Driver(message, send)
                    tasks.create_task(driver.reserve())
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(attach_to_parent()))
