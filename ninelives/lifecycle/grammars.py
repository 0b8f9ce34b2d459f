"""Has each new grammar tried by a helper process before any worker sees it.

A grammar first gets a moment in the quick lane, which is enough for nearly all. The rest move to the slow
lane, so that explosive ones queue behind each other and not in front of ordinary ones.
"""

import asyncio
import hashlib
import os
import signal
from collections import OrderedDict
from contextlib import suppress

import anyio
import msgspec

from ninelives.actors.child import child_environment, module_command
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest
from ninelives.text.grammars.spec import field_of
from ninelives.text.grammars.trial import HEADER, Trial, Verdict

HELPER = "ninelives.text.grammars.sandbox"
QUICK_S, SLOW_S = 0.1, 1.5  # of processor time
ANSWER_S = 30.0  # for a helper to start and answer on a busy machine
QUEUE_S = 20.0
CHEAP_S = 0.02  # to compile; a costlier grammar is rationed, as the worker's other requests wait for it
MAX_COMPILE_S = 0.5  # for all the choices of a call with a costly grammar
COSTLY_SHARE = 0.25  # of a worker's time
MAX_WAITING = 128  # in each lane
MAX_VERDICTS = 4096


class _Lane:
    """One helper, which starts when it is first needed and ends when its input closes."""

    def __init__(self, vocabulary: bytes, cpu_s: float) -> None:
        self._vocabulary = vocabulary
        self._cpu_s = cpu_s
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def judge(self, recipe: str) -> Verdict:
        if self._waiting >= MAX_WAITING:
            raise EngineBusy(f"{MAX_WAITING} grammars are waiting to be compiled; try again shortly.")
        self._waiting += 1
        try:
            async with asyncio.timeout(QUEUE_S) as waiting, self._turn:
                waiting.reschedule(None)
                for _ in range(2):  # the helper may have been killed, even long ago
                    if (verdict := await self._ask(recipe)).outcome != "disturbed":
                        return verdict
        except TimeoutError:
            raise EngineBusy(f"The grammar waited {QUEUE_S:g} s to be compiled; try again shortly.") from None
        finally:
            self._waiting -= 1
        raise EngineBusy("The process that compiles grammars failed; try again shortly.")

    async def stop(self) -> None:
        if process := self._process:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), ANSWER_S)
            self._process = None

    async def _ask(self, recipe: str) -> Verdict:
        frames = [msgspec.msgpack.encode(Trial(recipe, self._cpu_s))]
        try:
            async with asyncio.timeout(ANSWER_S):
                if self._process is None:
                    self._process = await _start_helper()
                    frames.insert(0, self._vocabulary)
                if (
                    (stdin := self._process.stdin)
                    and (stdout := self._process.stdout)
                    and not stdout.at_eof()
                ):
                    stdin.write(b"".join(HEADER.pack(len(frame)) + frame for frame in frames))
                    return msgspec.json.decode(await stdout.readline(), type=Verdict)
        except (OSError, msgspec.DecodeError):  # a timeout is an OSError
            pass
        await self.stop()
        return Verdict("disturbed")


class Pacer:
    """Spaces out the calls whose grammars are costly for the worker to compile."""

    def __init__(self) -> None:
        self._next_at = 0.0
        self._turn = asyncio.Lock()
        self._waiting_s = 0.0

    async def wait(self, spacing_s: float) -> None:
        """A call is charged when it passes, so one that leaves while it waits delays nobody."""
        clock = asyncio.get_running_loop().time
        if max(self._next_at - clock(), 0.0) + self._waiting_s > QUEUE_S:
            raise EngineBusy("Too many large grammars are waiting for the worker; try again shortly.")
        self._waiting_s += spacing_s
        try:
            async with self._turn:
                await asyncio.sleep(self._next_at - clock())
                self._next_at = clock() + spacing_s
        finally:
            self._waiting_s -= spacing_s


class GrammarChecker:
    """Remembers its verdicts, so that a grammar is tried once. Close it, to end its helpers."""

    def __init__(self, vocabulary: bytes) -> None:
        self._quick, self._slow = _Lane(vocabulary, QUICK_S), _Lane(vocabulary, SLOW_S)
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()
        self._trials: dict[bytes, asyncio.Task[Verdict]] = {}
        self._pacer = Pacer()
        self._is_closed = False

    async def check(self, recipe: str, choices: int, *, will_run: bool = True) -> None:
        """Return once a worker may have the grammar. Raises InvalidRequest, EngineBusy or EngineFailed."""
        verdict, field = await self._verdict(recipe), field_of(recipe)
        if verdict.outcome != "good":
            reason = verdict.reason.rstrip(".") or f"it takes more than {SLOW_S} s to compile and try"
            raise InvalidRequest(f"{field} cannot be enforced: {reason}.", field)
        if verdict.compile_s <= CHEAP_S:
            return
        if (cost_s := choices * verdict.compile_s) > MAX_COMPILE_S:
            raise InvalidRequest(
                f"{field} cannot be enforced: it takes {cost_s:.2f} s to compile for {choices} choices, and "
                f"the limit is {MAX_COMPILE_S} s. Simplify it, or ask for fewer choices.",
                field,
            )
        if will_run:
            await self._pacer.wait(cost_s / COSTLY_SHARE)

    async def aclose(self) -> None:
        self._is_closed = True
        with anyio.CancelScope(shield=True):
            if trials := list(self._trials.values()):
                for trial in trials:
                    trial.cancel()
                await asyncio.wait(trials)
            await self._quick.stop()
            await self._slow.stop()

    async def _verdict(self, recipe: str) -> Verdict:
        """Calls with one grammar share a trial, which outlives them."""
        key = hashlib.sha256(recipe.encode()).digest()
        if verdict := self._verdicts.get(key):
            self._verdicts.move_to_end(key)
            return verdict
        if not self._is_closed:
            await asyncio.wait([trial := self._trials.get(key) or self._begin(key, recipe)])
        if self._is_closed:
            raise EngineFailed("The engine was closed.")
        return trial.result()

    def _begin(self, key: bytes, recipe: str) -> asyncio.Task[Verdict]:
        def forget(trial: asyncio.Task[Verdict]) -> None:
            del self._trials[key]
            if not trial.cancelled():
                trial.exception()  # its callers may all have left

        trial = self._trials[key] = asyncio.create_task(self._try(key, recipe))
        trial.add_done_callback(forget)
        return trial

    async def _try(self, key: bytes, recipe: str) -> Verdict:
        verdict = await self._quick.judge(recipe)
        if verdict.outcome == "slow":
            verdict = await self._slow.judge(recipe)
        self._verdicts[key] = verdict
        if len(self._verdicts) > MAX_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict


async def _start_helper() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *module_command(HELPER),
        env=child_environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        process_group=0,  # Ctrl-C is for the host, and killing the group takes the fork too
    )
