"""Checks each new grammar in a sandbox process before any worker sees it, and validates answers there.

There are two sandboxes. The fast one has a short time limit, which is enough for nearly all grammars. The
rest move to the slow one, so that expensive grammars queue behind each other and not before ordinary ones.
Tenants take turns at each.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import anyio
import msgspec

from ninelives.actors.sandbox import FairQueue, ForkFailed, Sandbox
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest, NoRoom, record_mismatch
from ninelives.lifecycle.request import Request
from ninelives.text.grammars.protocol import MAX_MEMORY_BYTES, CheckRequest, CheckResult, Output, Subject
from ninelives.text.grammars.spec import field_of

SANDBOX_MODULE = "ninelives.text.grammars.sandbox"
FAST_CPU_LIMIT_S, SLOW_CPU_LIMIT_S = 0.1, 1.5  # of processor time
REPLY_TIMEOUT_S = 30.0  # for a sandbox to start and answer on a busy machine
QUEUE_TIMEOUT_S = 20.0
CHEAP_COMPILE_S = 0.02  # a grammar that takes longer is rate-limited, as others compile behind it
MAX_COMPILE_S = 0.5  # for all the choices of a call with a costly grammar
MAX_COMPILE_SHARE = 0.25  # of the time of a worker's compiling thread, for one tenant
MAX_WAITING = 128  # of one tenant, for each sandbox
MAX_WAITING_ANSWERS = 4096  # likewise; to refuse one throws away the work of writing it
MAX_CACHED_RESULTS = 4096
MAX_RESULT_BYTES = 1 << 16


class _SandboxChecker:
    """One sandbox, which runs one check at a time."""

    def __init__(self, vocabulary: bytes, cpu_s: float) -> None:
        self.sandbox = Sandbox(SANDBOX_MODULE, vocabulary)
        self._cpu_s = cpu_s
        self._queue = FairQueue()
        self.sender: asyncio.Task[object] | None = None  # it is left to finish, so that its result is kept

    async def check(self, tenant: str, spec: str, answer: Subject | None) -> CheckResult:
        kind, limit = ("grammar", MAX_WAITING) if answer is None else ("answer", MAX_WAITING_ANSWERS)
        async with self._queue.turn(tenant, kind, "checked", limit, QUEUE_TIMEOUT_S):
            self.sender = asyncio.current_task()
            try:
                for _ in range(2):  # the process may have been killed, even long ago
                    if result := await self._send(CheckRequest(spec, self._cpu_s, answer)):
                        return result
            finally:
                self.sender = None
        raise EngineBusy("The process that compiles grammars failed; try again shortly.")

    async def _send(self, request: CheckRequest) -> CheckResult | None:
        """None if the grammar is not to blame for the lack of a result."""
        try:
            async with self.sandbox.fork(REPLY_TIMEOUT_S, REPLY_TIMEOUT_S) as fork:
                await fork.send(msgspec.msgpack.encode(request))
                return msgspec.json.decode(await fork.receive(MAX_RESULT_BYTES), type=CheckResult)
        except ForkFailed as failure:
            if failure.cause == "crashed":
                reason = f"it is nested too deeply, or needs more than {MAX_MEMORY_BYTES >> 20} MiB"
                return CheckResult("invalid", reason)
            return CheckResult("timeout") if failure.cause == "timeout" else None


class CompileRateLimiter:
    """Spaces out a tenant's calls whose grammars are costly for the worker to compile."""

    def __init__(self) -> None:
        self._next_at = 0.0
        self._lock = asyncio.Lock()
        self._waiting_s = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._lock.locked() and self._next_at <= asyncio.get_running_loop().time()

    async def wait(self, spacing_s: float) -> None:
        """A call is charged when it passes, so one that leaves while it waits delays nobody."""
        clock = asyncio.get_running_loop().time
        if max(self._next_at - clock(), 0.0) + self._waiting_s > QUEUE_TIMEOUT_S:
            raise NoRoom("Too many large grammars are waiting for the worker; try again shortly.")
        self._waiting_s += spacing_s
        try:
            async with self._lock:
                await asyncio.sleep(self._next_at - clock())
                self._next_at = clock() + spacing_s
        finally:
            self._waiting_s -= spacing_s


@dataclass(slots=True)
class _Check:
    task: asyncio.Task[CheckResult]
    callers: int = 0


class GrammarChecker:
    """Caches its results, so that a tenant's grammar is checked once. Closing it ends its sandboxes."""

    def __init__(self, vocabulary: bytes) -> None:
        self._fast, self._slow = (
            _SandboxChecker(vocabulary, FAST_CPU_LIMIT_S),
            _SandboxChecker(vocabulary, SLOW_CPU_LIMIT_S),
        )
        self._results: OrderedDict[bytes, CheckResult] = OrderedDict()
        self._running: dict[bytes, _Check] = {}
        self._limiters: dict[str, CompileRateLimiter] = {}
        self._is_closed = False

    async def check(self, spec: str, choices: int, tenant: str = "", *, will_run: bool = True) -> None:
        """Return once a worker may have the grammar. Raises InvalidRequest, EngineBusy or EngineFailed."""
        result, field = await self._result_of(tenant, spec), field_of(spec)
        if result.outcome != "valid":
            reason = (
                result.reason.rstrip(".") or f"it takes more than {SLOW_CPU_LIMIT_S} s to compile and try"
            )
            raise InvalidRequest(f"{field} cannot be enforced: {reason}.", field)
        if result.compile_s <= CHEAP_COMPILE_S:
            return
        if (cost_s := choices * result.compile_s) > MAX_COMPILE_S:
            raise InvalidRequest(
                f"{field} cannot be enforced: it takes {cost_s:.2f} s to compile for {choices} choices, and "
                f"the limit is {MAX_COMPILE_S} s. Simplify it, or ask for fewer choices.",
                field,
            )
        if will_run:
            self._limiters = {name: one for name, one in self._limiters.items() if not one.is_idle}
            await self._limiters.setdefault(tenant, CompileRateLimiter()).wait(cost_s / MAX_COMPILE_SHARE)

    async def validate(self, tenant: str, request: Request) -> None:
        """Hold an answer that ended by itself to what its grammar could not. Raises as `check` does."""
        spec = request.valid.grammar_spec
        field, has_calls = field_of(spec), request.splitter and request.splitter.has_calls
        if not spec or not request.is_whole or (field == "tools" and not has_calls):
            return
        if not (await self._result_of(tenant, spec)).needs_validation:
            return
        result = await self._result_of(tenant, spec, request.answer())
        field = "tools" if has_calls else field
        if result.outcome != "valid":
            reason = result.reason or f"it takes more than {SLOW_CPU_LIMIT_S} s to validate"
            raise InvalidRequest(
                f"{field} was not met: {reason}. No grammar can hold that rule, so state it in the prompt, "
                "or try again.",
                field,
            )

    async def check_outputs(self, tenant: str, replayed: Sequence[Request]) -> None:
        """A record's tokens were picked by no mask of ours, so they are tried here first. Raises likewise."""
        outputs = [
            Output(
                [token for token in request.tokens if token not in grammar.stops],
                grammar.thinking,
                grammar.channels,
            )
            for request in replayed
            if (grammar := request.valid.sampling.grammar) and grammar.spec and request.tokens
        ]
        if not outputs:
            return
        result = await self._result_of(tenant, replayed[0].valid.grammar_spec, outputs)
        if result.outcome != "valid":
            reason = result.reason or f"its tokens take more than {SLOW_CPU_LIMIT_S} s to follow"
            raise record_mismatch(reason)

    async def aclose(self) -> None:
        self._is_closed = True
        with anyio.CancelScope(shield=True):
            if tasks := [check.task for check in self._running.values()]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            await self._fast.sandbox.aclose()
            await self._slow.sandbox.aclose()

    async def _result_of(self, tenant: str, spec: str, answer: Subject | None = None) -> CheckResult:
        """Calls with one grammar share a check. One that waits in line leaves with its last caller."""
        key = hashlib.sha256(msgspec.msgpack.encode((tenant, spec, answer))).digest()
        if result := self._results.get(key):
            self._results.move_to_end(key)
            return result
        if self._is_closed:
            raise EngineFailed("The engine was closed.")
        check = self._running.get(key) or self._start_check(key, tenant, spec, answer)
        check.callers += 1
        try:
            await asyncio.wait([check.task])
        finally:
            check.callers -= 1
            if not check.callers and check.task not in (self._fast.sender, self._slow.sender):
                check.task.cancel()
        if check.task.cancelled():  # by closing, or just before this call joined it
            return await self._result_of(tenant, spec, answer)
        return check.task.result()

    def _start_check(self, key: bytes, tenant: str, spec: str, answer: Subject | None) -> _Check:
        def forget(task: asyncio.Task[CheckResult]) -> None:
            del self._running[key]
            if not task.cancelled():
                task.exception()  # its callers may all have left

        check = self._running[key] = _Check(asyncio.create_task(self._run_check(key, tenant, spec, answer)))
        check.task.add_done_callback(forget)
        return check

    async def _run_check(self, key: bytes, tenant: str, spec: str, answer: Subject | None) -> CheckResult:
        result = await self._fast.check(tenant, spec, answer)
        if result.outcome == "timeout":
            if not self._running[key].callers:
                raise asyncio.CancelledError
            result = await self._slow.check(tenant, spec, answer)
        if answer is None:
            self._results[key] = result
        if len(self._results) > MAX_CACHED_RESULTS:
            self._results.popitem(last=False)
        return result
