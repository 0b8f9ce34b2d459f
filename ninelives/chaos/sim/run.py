"""Runs one seed: inject faults, stop them, then require that every promise was kept."""

import asyncio
import dataclasses
from collections import Counter
from contextlib import suppress
from functools import cache
from random import Random
from typing import Any

import anyio

from ninelives.chaos.sim import model
from ninelives.chaos.sim.clients import ANCHOR_GAP, Clients
from ninelives.chaos.sim.clock import Deadlock, VirtualLoop
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.saboteurs import Saboteurs
from ninelives.chaos.sim.scenario import Scenario, draw_scenario
from ninelives.chaos.sim.storm import Storm
from ninelives.chaos.sim.workers import Machine
from ninelives.core.supervisor import MAX_RESTARTS
from ninelives.engine import Engine, Validate
from ninelives.errors import NinelivesError
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import Hints
from ninelives.observe.recorder import Recorder
from ninelives.text.tokenizer import byte_tokenizer
from ninelives.tree import Tree

TIME_LIMIT_S = 900.0  # virtual
SETTLE_S = 100.0  # enough to wait out a frozen worker, and then to refill the restart budget
PREPARE_S = 0.002

_VERDICTS = ("request quarantined", "request turned away")  # the clients judge these
_tokenizer = cache(byte_tokenizer)


class _SimulatedEngine(Engine):
    async def _prepare(self, validate: Validate, is_small: bool) -> list[ValidRequest]:
        await asyncio.sleep(PREPARE_S)  # in place of a thread
        return [
            dataclasses.replace(valid, hints=Hints(max(0, len(valid.prompt) - ANCHOR_GAP)))
            for valid in validate()
        ]


def simulate(seed: int, *, trace: bool = False) -> Ledger:
    """The same seed gives the same run, down to the trace."""
    ledger = Ledger(seed, [] if trace else None)
    try:
        anyio.run(_run, ledger, backend_options={"loop_factory": VirtualLoop})
    except Deadlock:
        ledger.violations.append("deadlock: a call waits, nothing can run, and no timer is set")
    except Exception as error:
        ledger.violations.append(f"the run raised {error!r}")
    return ledger


async def _run(ledger: Ledger) -> None:
    def escaped(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        ledger.require(False, f"an exception reached the event loop: {context.get('exception')!r}")

    asyncio.get_running_loop().set_exception_handler(escaped)
    random = Random(ledger.seed)
    scenario = draw_scenario(random)
    ledger.note(f"{scenario.weather} weather on {scenario.deployment.settings}")
    machine, saboteurs = Machine(random, ledger), Saboteurs(ledger)
    incidents = Counter[str]()
    actors = saboteurs.cast(), saboteurs.request_actor(), _recorder(ledger, incidents)
    tree = Tree(scenario.deployment, _tokenizer(), machine.launch, *actors)
    engine = _SimulatedEngine(scenario.deployment, _tokenizer(), {"eos_token_id": [model.END_OF_TEXT]}, tree)
    await tree.start()

    clients = Clients(engine, scenario, ledger, machine.conditions.glitched_seeds, saboteurs.revoked)
    tasks = [asyncio.create_task(clients.visit(call)) for call in scenario.calls]
    storm = Storm(random, tree, machine, saboteurs)
    if scenario.weather in ("stormy", "doomed"):
        await storm.blow(scenario.duration_s * (2 if scenario.weather == "stormy" else random.random()))
    if scenario.weather == "doomed":
        storm.doom()
    await asyncio.wait(tasks, timeout=TIME_LIMIT_S)
    for call, task in zip(scenario.calls, tasks, strict=True):  # one by one: a task group's order varies
        ledger.require(task.done(), f"call {call.number} was still waiting after {TIME_LIMIT_S:g} s")
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
    if scenario.weather == "calm":
        await clients.check_hits()
    for token in range(1, 3) if scenario.weather == "doomed" else ():  # a broken step shows only under load
        with suppress(NinelivesError):
            await engine.generate([token], max_tokens=1)
    await asyncio.sleep(SETTLE_S)

    _check_end(scenario, tree, ledger)
    for cause, count in incidents.items():
        is_explained = cause in _VERDICTS or count <= ledger.provoked[cause]
        ledger.require(is_explained, f"{cause} {count} times, {ledger.provoked[cause]} of them provoked")
    tree.close()
    await asyncio.sleep(1)
    ledger.require(not machine.workers, "a worker outlived the engine")


def _check_end(scenario: Scenario, tree: Tree, ledger: Ledger) -> None:
    status, require = tree.status(), ledger.require
    require(
        not any(status.requests[state] for state in ("preparing", "queued", "running")), "a request is left"
    )
    if scenario.weather == "doomed":
        require(
            "gave up" in tree.failure, f"a broken machine did not make the engine give up: {tree.failure}"
        )
        require(status.worker_restarts + status.core_restarts >= MAX_RESTARTS, "the engine gave up early")
        ledger.reach("gave up")
        return
    require(status.state == "serving", f"the engine ended up {status.state}: {tree.failure}")
    require(
        status.pool.free + status.pool.cached == status.pool.total, f"the pool is not whole: {status.pool}"
    )
    require(not status.slots.held, f"the slots are not whole: {status.slots}")
    require(not tree.core.open_incidents(), "a fault was never closed")
    require(not tree.core.restarts_in_a_row, "the restart budget was never refilled")
    require(bool(status.spares) == scenario.deployment.settings.warm_spare, "the spare is not as configured")
    if scenario.weather == "calm":
        require(status.epoch == 1 and not status.requests_resumed, "something was recovered in calm weather")


def _recorder(ledger: Ledger, incidents: Counter[str]) -> type[Recorder]:
    class WatchedRecorder(Recorder):
        def handle(self, message: Message) -> list[Message]:
            if not isinstance(message, Incident):
                return super().handle(message)
            ledger.note(f"incident: {message.cause} ({message.detail}), requests {message.requests}")
            incidents[message.cause] += 1
            ledger.reach(message.cause)
            if "canary" in message.detail:
                ledger.reach("canary refused")
            if "the leases hold" in message.detail:
                ledger.reach("audit failed")
            return []

    return WatchedRecorder
