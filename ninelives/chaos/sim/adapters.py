"""LoRA in the simulator. An adapter is a few bytes, whose hash is the parent of a log's first cell."""

import asyncio
import signal
import zlib
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from random import Random

import msgspec

from ninelives import Engine, LoraAdapter
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark
from ninelives.chaos.sim.scenario import Scenario
from ninelives.config.resolve import Deployment
from ninelives.messages.adapters import Adapter, AdapterPiece, Factors
from ninelives.scheduler.adapters import Pace
from ninelives.specs.lora import LoraSpec

PACE = Pace(turn_steps=4, piece_bytes=4)
ADAPTER_SHARE = 0.35  # of the seeds
NAMES = ("one", "two", "three", "four")
CHANGING, DEADLY = "changing", "deadly"  # is loaded again and again; crashes the worker that writes it
MAX_STEPS_TO_TURN = 40


def root_of(digest: str) -> int:
    return int(digest or 0)


def make_adapter(name: str, version: int = 0) -> LoraAdapter:
    """It takes from one to three plans to send."""
    random = Random(f"{name} {version}")
    factors = [
        Factors(name, 1, 1.0, random.randbytes(1), random.randbytes(1)) for _ in range(random.randint(2, 6))
    ]
    return LoraAdapter(name, "", Adapter(str(_hash(factors)), tuple(factors)))


def _hash(factors: Iterable[Factors]) -> int:
    return zlib.crc32(b"".join(one.a + one.b for one in factors))


def draw_adapters(scenario: Scenario, seed: int) -> None:
    """A call that may be quarantined keeps one adapter, so that its repeats are known again."""
    random, deployment, replace = Random(f"adapters {seed}"), scenario.deployment, msgspec.structs.replace
    if random.random() >= ADAPTER_SHARE:
        return
    lora = LoraSpec(slots=random.choice([1, 1, 2, 3]), rank=1, dtype="float32")
    scenario.deployment = replace(deployment, worker=replace(deployment.worker, lora=lora))
    for call in scenario.calls:
        names = [None, None, *NAMES]
        if call.mark is Mark.CRASH:
            names += [DEADLY] * 6
        elif call.mark is None and not scenario.breaks_machines:
            names += [CHANGING] * 3
        call.options["adapter"] = random.choice(names)


async def keep_loading(engine: Engine, duration_s: float, digests: dict[str, list[str]]) -> None:
    """Load every adapter at once, and then give one name other weights again and again.

    `digests` gets those that each name has had, in their order.
    """

    def load(name: str, version: int = 0) -> None:
        engine._adapters.add(adapter := make_adapter(name, version))
        digests.setdefault(name, []).append(adapter.digest)

    for name in (*NAMES, DEADLY):
        load(name)
    for version in range(8):
        load(CHANGING, version)
        await asyncio.sleep(duration_s / 7)
        engine.unload_lora_adapter(CHANGING)
    load(CHANGING)


class FakeSlots:
    """A device's. What a row computes with is what the pieces have left there."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._factors: dict[int, list[Factors]] = {}
        self._slots: dict[str, int] = {}

    def receive(self, pieces: Sequence[AdapterPiece]) -> signal.Signals | None:
        """Return the signal that ends the worker, if one does."""
        for piece in pieces:
            if piece.factors[0].module == DEADLY:
                self._ledger.reach("adapter crashed a worker")
                return signal.SIGSEGV
            if piece.is_first:
                self._ledger.branches["adapter replaced"] += piece.slot in self._factors
                self._factors[piece.slot] = []
            self._factors.setdefault(piece.slot, []).extend(piece.factors)
            self._slots[piece.digest] = piece.slot
        return None

    def root(self, digest: str) -> int:
        found = _hash(self._factors.get(self._slots.get(digest, -1), ())) if digest else 0
        self._ledger.require(found == root_of(digest), "a row ran with other weights than its adapter's")
        return found


async def check_turns(engine: Engine, deployment: Deployment, ledger: Ledger) -> None:
    """Long calls hold every slot, and one more adapter still starts soon."""
    settings, lora = deployment.settings, deployment.worker.lora
    seats = min(deployment.max_running, deployment.worker.max_step_tokens)
    if not lora or seats <= lora.slots or settings.max_num_queued_reqs < 100 or settings.queue_timeout < 60:
        return
    ledger.reach("adapter turns checked")
    everyone = {"data_parallel_rank": 0, "ignore_eos": True, "seed": 0}
    async with AsyncExitStack() as stack:
        for name in NAMES[: lora.slots]:
            hog = engine.stream([6], n=40, max_tokens=24, tenant="hog", adapter=name, **everyone)
            await stack.enter_async_context(hog)
        await asyncio.sleep(0.1)
        start = ledger.steps
        await engine.generate([7], max_tokens=1, tenant="newcomer", adapter=NAMES[-1], **everyone)
        steps = ledger.steps - start
        ledger.require(steps <= MAX_STEPS_TO_TURN, f"an adapter waited {steps} steps for its turn")
