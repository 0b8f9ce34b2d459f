"""A simulated trainer. It updates, pauses and sleeps among the faults, and some checkpoints are bad."""

import asyncio
import signal
from contextlib import suppress
from itertools import count
from random import Random
from typing import get_args

from ninelives.chaos.sim.checkpoints import Checkpoint, Flaw
from ninelives.chaos.sim.clients import Clients
from ninelives.chaos.sim.scenario import STEP_TIMEOUT_S
from ninelives.chaos.sim.workers import FakeGroup, Machine
from ninelives.core.switchboard import PauseMode
from ninelives.errors import InvalidRequest, RequestAborted, RequestFailed, WeightsChanged
from ninelives.tree import Tree

TRAINING_SHARE = 0.3  # of the runs with faults that pass
LONG_DRAIN_S = 600.0  # no call takes so long
MAX_WAKES = 5


class Trainer:
    def __init__(self, random: Random, tree: Tree, machine: Machine, clients: Clients) -> None:
        self._random, self._tree, self._machine, self._clients = random, tree, machine, clients
        self._engine, self._ledger, self._checkpoints = clients.engine, clients.ledger, machine.checkpoints
        self._switchboard = tree.switchboard
        self._outlives = tree.switchboard.weights.spec.device.outlives
        self._numbers = count(1)
        machine.is_retired = self._is_retired

    async def run(self, duration_s: float) -> None:
        random = self._random
        self._switchboard.has_room_for_two = not self._outlives or random.random() < 0.5
        for _ in range(random.randint(2, 4)):
            await asyncio.sleep(random.uniform(0, duration_s / 3))
            await random.choice([self._update, self._update, self._update_twice, self._pause, self._sleep])()
        served = self._switchboard.weights.memory
        is_freed = self._checkpoints.vaults.keys() <= set(served)
        is_freed &= all(pools == served.pools for _, pools in self._machine.memories)
        self._ledger.require(is_freed, "the memory of weights that are not served was kept")

    def _is_retired(self, group: FakeGroup) -> bool:
        is_asleep = any(core.state == "sleeping" for core in self._tree.cores)
        return is_asleep or group.memory_ids.pools != self._switchboard.weights.memory.pools

    def _tokens_made(self) -> int:
        """Also by replicas that have left."""
        return sum(one.output_tokens for one in self._tree.metrics.replicas)

    async def _update_twice(self) -> None:
        for task in [asyncio.create_task(self._update()) for _ in range(2)]:
            await task

    async def _update(self, *, may_fail: bool = True) -> None:
        random, engine, ledger = self._random, self._engine, self._ledger
        flaw = random.choice(get_args(Flaw)) if may_fail and random.random() < 0.3 else None
        folder, number = self._save(flaw)
        drain_s = random.choice([0.0, 0.1, LONG_DRAIN_S, LONG_DRAIN_S])
        if drain_s < LONG_DRAIN_S or engine.is_paused or engine.is_sleeping:
            self._clients.excused.add(WeightsChanged)
        ledger.note(f"updating to checkpoint {number} in {folder}: {flaw or 'sound'}, draining {drain_s} s")
        killing = asyncio.create_task(self._kill_a_new_worker())
        try:
            name = await engine.update_weights(folder, drain_timeout=drain_s)
        except (InvalidRequest, RequestFailed) as error:
            ledger.note(f"checkpoint {number}: {error}")
            ledger.reach("update refused" if isinstance(error, InvalidRequest) else "update failed")
            is_overwritten = self._checkpoints.folders.get(folder) != Checkpoint(number)
            ledger.require(is_overwritten or "was lost" in str(error), f"a sound checkpoint failed: {error}")
        else:
            ledger.note(f"checkpoint {name} is served")
            self._note_update()
            ledger.require(int(name) > number or not flaw, "a bad checkpoint was taken")
            if self._outlives and not engine.is_sleeping and folder != "latest":
                del self._checkpoints.folders[folder]
        finally:
            killing.cancel()

    def _save(self, flaw: Flaw | None) -> tuple[str, int]:
        """Where weights are read again at each death, their folder has to stay as it is."""
        number = next(self._numbers)
        folder = "latest" if self._outlives and self._random.random() < 0.6 else f"step {number}"
        self._checkpoints.folders[folder] = Checkpoint(number, flaw)
        return folder, number

    def _note_update(self) -> None:
        branches = self._ledger.branches
        branches["weights updated"] += 1
        branches["updated in place"] += not self._switchboard.has_room_for_two
        branches["updated while paused"] += self._engine.is_paused
        branches["updated asleep"] += self._engine.is_sleeping

    async def _kill_a_new_worker(self) -> None:
        await asyncio.sleep(self._random.uniform(0, 1.5))
        served = self._switchboard.weights.memory
        ranks = [one for one in self._machine.workers.values() if one.group.memory_ids != served]
        if ranks := [rank for rank in ranks if rank.group.is_running]:
            self._ledger.reach("new worker killed")
            self._random.choice(ranks).receive_signal(signal.SIGKILL)

    async def _pause(self) -> None:
        mode = self._choose_mode("pausing")
        await self._engine.pause(mode, clear_cache=self._random.random() < 0.5, drain_timeout=1.0)
        self._ledger.reach("paused")
        await self._stay("paused")
        await self._engine.resume()

    async def _sleep(self) -> None:
        level = self._random.choice([0, 1, 1, 2] if self._outlives else [0, 2])
        try:
            await self._engine.sleep(
                level, self._choose_mode(f"sleeping at level {level}"), drain_timeout=1.0
            )
        except RequestFailed as error:
            self._ledger.require("was lost" in str(error), f"a sleep failed: {error}")
            return
        self._ledger.reach("slept")
        if level:
            machine, served = self._machine, self._switchboard.weights.memory
            is_kept = machine.memories or any(rank.is_running for rank in machine.workers.values())
            self._ledger.require(not is_kept, "a sleep kept workers or pools")
            allowed = [served.weights if self._switchboard.has_room_for_two else served.offloaded] * (
                level < 2
            )
            self._ledger.require(self._checkpoints.vaults.keys() <= set(allowed), "a sleep kept the weights")
        if level and self._random.random() < 0.3:
            await self._engine.wake_up(["weights"])
        await self._stay("sleeping")
        for _ in range(MAX_WAKES):
            with suppress(RequestFailed):
                await self._engine.wake_up()
                return
            self._ledger.reach("wake refused")
            await self._update(may_fail=False)

    def _choose_mode(self, doing: str) -> PauseMode:
        mode: PauseMode = self._random.choice(["abort", "wait", "keep", "keep"])
        self._ledger.note(f"{doing}, in the mode {mode}")
        if mode == "abort":
            self._clients.excused.add(RequestAborted)
        return mode

    async def _stay(self, state: str) -> None:
        """Sometimes for longer than the watchdog would wait, and sometimes with an update."""
        made = self._tokens_made()
        await asyncio.sleep(self._random.choice([0.05, 0.5, 2 * STEP_TIMEOUT_S]))
        if self._random.random() < 0.6:
            await self._update()
        status = self._engine.status()
        self._ledger.require(self._tokens_made() == made, f"tokens were made while the engine was {state}")
        self._ledger.require(status.state in (state, "stuck"), f"the engine was {status.state}, not {state}")
