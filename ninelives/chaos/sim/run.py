"""Runs one seed: inject faults, stop them, then require that every promise was kept."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product
from random import Random
from typing import Any

import anyio

from ninelives.chaos.sim import model
from ninelives.chaos.sim.adapters import check_turns, draw_adapters, keep_loading
from ninelives.chaos.sim.clients import Clients
from ninelives.chaos.sim.clock import Deadlock, VirtualLoop
from ninelives.chaos.sim.fairness import check_newcomers
from ninelives.chaos.sim.host_faults import HostFaults
from ninelives.chaos.sim.idle import check_encodings, check_hits, check_routes
from ninelives.chaos.sim.injector import FaultInjector
from ninelives.chaos.sim.intake import SimulatedIntake
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.picture_traffic import add_pictures, has_pictures
from ninelives.chaos.sim.pooling import PoolingClients, draw_pooling, has_pooling, pair_tokenizer
from ninelives.chaos.sim.scenario import LAST_PROMPT, STEP_TIMEOUT_S, Scenario, draw_scenario
from ninelives.chaos.sim.trainer import TRAINING_SHARE, Trainer
from ninelives.chaos.sim.watch import WatchedTree
from ninelives.chaos.sim.workers import Machine
from ninelives.core.recovery import MAX_RESTARTS
from ninelives.core.replicas import MAX_RETRY_S
from ninelives.engine import Engine
from ninelives.errors import NinelivesError
from ninelives.lifecycle.request import Request
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.observe.recorder import Recorder
from ninelives.status import read_status
from ninelives.text.tokenizer import byte_tokenizer
from ninelives.tree import Tree

TIME_LIMIT_S = 900.0  # virtual
SETTLE_S = 100.0  # enough to wait out a frozen worker, and then to refill the restart budget
POOLING_CALLS = 16
SCALING_SHARE = 0.15  # of the runs with faults that pass

_OUTCOMES = ("request quarantined", "request turned away", "replica gave up")  # the clients check these
_tokenizer = cache(byte_tokenizer)


def simulate(seed: int, *, trace: bool = False) -> Ledger:
    """The same seed gives the same run, down to the trace."""
    ledger = Ledger(seed, [] if trace else None)
    try:
        for run in (_run, _run_pooling) if has_pooling(seed) else (_run,):
            anyio.run(run, ledger, backend_options={"loop_factory": VirtualLoop})
    except Deadlock:
        ledger.violations.append("deadlock: a call waits, nothing can run, and no timer is set")
    except Exception as error:
        ledger.violations.append(f"the run raised {error!r}")
    return ledger


def _watch_the_loop(ledger: Ledger) -> None:
    def escaped(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        ledger.require(False, f"an exception reached the event loop: {context.get('exception')!r}")

    asyncio.get_running_loop().set_exception_handler(escaped)


async def _run(ledger: Ledger) -> None:
    _watch_the_loop(ledger)
    random = Random(ledger.seed)
    scenario = draw_scenario(random)
    if has_pictures(ledger.seed):
        add_pictures(scenario, random)
    draw_adapters(scenario, ledger.seed)
    deployment = scenario.deployment
    ledger.note(f"faults: {scenario.fault_mode}, on {deployment.settings} and {deployment.capacity}")
    machine, host_faults = Machine(random, ledger, deployment), HostFaults(ledger)
    incidents = Counter[str]()
    actors = host_faults.actor_classes(), host_faults.request_actor(), _recorder(ledger, incidents)
    tree = WatchedTree(deployment, _tokenizer(), machine, *actors, machine.checkpoints)
    tree.ledger = ledger
    engine = Engine(
        intake := SimulatedIntake(deployment, _tokenizer(), {"eos_token_id": [model.END_OF_TEXT]}, tree)
    )
    await tree.start()

    clients = Clients(engine, scenario, ledger, machine.glitched_seeds, host_faults.revoked)
    machine.on_poisoned, machine.on_removed = clients.note_poisoning, clients.note_removal
    injector = FaultInjector(random, tree, machine, host_faults)
    own, others = Random(f"trainer {ledger.seed}"), []
    if scenario.fault_mode == "transient" and own.random() < TRAINING_SHARE:
        others.append(asyncio.create_task(Trainer(own, tree, machine, clients).run(scenario.duration_s)))
    broken = await _run_traffic(scenario, clients, injector, random, others)
    await asyncio.sleep(SETTLE_S)
    await clients.check_unblocked()
    await asyncio.sleep(1)

    _check_end(scenario, tree, ledger, broken)
    if scenario.fault_mode == "one survivor":
        injector.mend(broken[0])
        await asyncio.sleep(MAX_RETRY_S / 2)
        ledger.require(tree.cores[broken[0]].state == "serving", "a mended replica did not come back")
        ledger.reach("replica came back")
    await _close(intake, tree, machine, incidents)


async def _run_pooling(ledger: Ledger) -> None:
    """An engine has one model, so a pooling model gets a short run of its own, after the seed's first."""
    _watch_the_loop(ledger)
    ledger.injected.clear()
    random, incidents = Random(f"pooling {ledger.seed}"), Counter[str]()
    scenario = Scenario("transient", deployment := draw_pooling(random), duration_s=2.0)
    ledger.note(f"a pooling model, on {deployment.settings} and {deployment.worker.model}")
    machine, host_faults = Machine(random, ledger, deployment), HostFaults(ledger)
    actors = host_faults.actor_classes(), Request, _recorder(ledger, incidents)
    tree = WatchedTree(deployment, pair_tokenizer(), machine, *actors, machine.checkpoints)
    tree.ledger = ledger
    engine = Engine(intake := SimulatedIntake(deployment, pair_tokenizer(), {}, tree))
    await tree.start()
    clients = PoolingClients(engine, ledger, random, machine.glitched_seeds)
    tasks = [
        asyncio.create_task(clients.run_call(number, scenario.duration_s)) for number in range(POOLING_CALLS)
    ]
    await FaultInjector(random, tree, machine, host_faults).run(scenario.duration_s)
    await _join(tasks, ledger)
    await asyncio.sleep(SETTLE_S)
    _check_end(scenario, tree, ledger, [])
    del incidents["request failed"]  # the clients check these
    await _close(intake, tree, machine, incidents)


async def _close(intake: SimulatedIntake, tree: Tree, machine: Machine, incidents: Counter[str]) -> None:
    ledger = machine.ledger
    for cause, count in incidents.items():
        is_explained = cause in _OUTCOMES or count <= ledger.injected[cause]
        ledger.require(is_explained, f"{cause} {count} times, {ledger.injected[cause]} of them provoked")
    await intake.loader.aclose()
    ledger.require(not tree.budget.used_bytes, "the host's budget is still charged")
    tree.close()
    await asyncio.sleep(1)
    ledger.require(not machine.workers, "a worker outlived the engine")


async def _run_traffic(
    scenario: Scenario,
    clients: Clients,
    injector: FaultInjector,
    random: Random,
    others: list[asyncio.Task[None]],
) -> list[int]:
    """Return the replicas that were broken for good."""
    replicas, broken = scenario.deployment.settings.data_parallel_size, []
    tasks = [asyncio.create_task(clients.run_call(call)) for call in scenario.calls] + others
    if scenario.deployment.worker.lora:
        tasks.append(asyncio.create_task(keep_loading(clients.engine, scenario.duration_s, clients.digests)))
    if scenario.fault_mode == "transient":
        if random.random() < SCALING_SHARE:
            tasks.append(asyncio.create_task(injector.scale_at_random(scenario.duration_s)))
        await injector.run(2 * scenario.duration_s)
    elif scenario.breaks_machines:
        await injector.run(random.random() * scenario.duration_s)
        broken = random.sample(range(replicas), replicas - (scenario.fault_mode == "one survivor"))
        injector.break_for_good(broken)
    await _join(tasks, clients.ledger)
    await asyncio.sleep(2 * STEP_TIMEOUT_S)  # poison whose client has left may be noticed only now
    await _join(clients.repeats, clients.ledger)
    if scenario.fault_mode == "none":
        await clients.engine.generate(list(LAST_PROMPT), max_tokens=1)
        await check_hits(clients.engine, scenario.deployment, clients.ledger)
        await check_encodings(clients.engine, scenario.deployment, clients.ledger)
        await check_newcomers(clients.engine, scenario.deployment, clients.ledger)
        await check_turns(clients.engine, scenario.deployment, clients.ledger)
        await check_routes(clients.engine, scenario.deployment, clients.ledger)
    for replica, token in product(broken, (1, 2)):  # a broken step shows only under load
        await asyncio.sleep(2 * STEP_TIMEOUT_S)
        with suppress(NinelivesError):
            await clients.engine.generate([token, replica], max_tokens=1, data_parallel_rank=replica)
    return broken


async def _join(tasks: list[asyncio.Task[None]], ledger: Ledger) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=TIME_LIMIT_S)
    for number, task in enumerate(tasks):  # one by one: a task group's order varies
        ledger.require(task.done(), f"call {number} was still waiting after {TIME_LIMIT_S:g} s")
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


def _check_end(scenario: Scenario, tree: Tree, ledger: Ledger, broken: list[int]) -> None:
    status, require = read_status(tree), ledger.require
    is_left = any(status.requests[state] for state in ("preparing", "queued", "running"))
    require(
        not is_left and not any(one.running or one.waiting for one in status.replicas), "a request is left"
    )
    if scenario.fault_mode == "all broken":
        require("gave up" in tree.failure, f"broken machines did not end the engine: {tree.failure}")
        ledger.reach("gave up")
    else:
        require(status.state == "serving", f"the engine ended up {status.state}: {tree.failure}")
    for one, core in zip(status.replicas, tree.cores, strict=True):
        wanted = "failed" if one.replica in broken else "serving"
        require(one.state == wanted, f"replica {one.replica} ended up {one.state}")
        if one.replica in broken:
            require(one.worker_restarts + one.core_restarts >= MAX_RESTARTS, "a replica gave up early")
            continue
        for pool in (one.pool, one.window_pool):
            require(pool.free + pool.cached == pool.total, f"a pool is not whole: {pool}")
        require(not one.slots.held, f"the slots are not whole: {one.slots}")
        require(not core.open_incidents(), "a fault was never closed")
        require(not core.restarts_in_a_row, "the restart budget was never refilled")
        has_spare = any(spare.replica == one.replica for spare in status.spares)
        require(has_spare == scenario.deployment.settings.warm_spare, "the spare is not as configured")
    if scenario.fault_mode == "none":
        require(
            status.epoch == 1 and not status.requests_resumed,
            "something was recovered in a run with no faults",
        )


def _recorder(ledger: Ledger, incidents: Counter[str]) -> type[Recorder]:
    class WatchedRecorder(Recorder):
        def handle(self, message: Message) -> list[Message]:
            if not isinstance(message, Incident):
                return super().handle(message)
            touched = f"replica {message.replica}, requests {message.requests}"
            ledger.note(f"incident: {message.cause} ({message.detail}), {touched}")
            incidents[message.cause] += 1
            ledger.reach(message.cause)
            if "canary" in message.detail:
                ledger.reach("canary refused")
            if "the leases hold" in message.detail:
                ledger.reach("audit failed")
            return []

    return WatchedRecorder
