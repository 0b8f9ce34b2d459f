"""Simulated users of the public Engine. Each checks what it received against the oracle."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ninelives import (
    Choice,
    Delta,
    Engine,
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    RequestFailed,
    RequestQuarantined,
    Status,
    Stream,
    TenantThrottled,
    WeightsChanged,
)
from ninelives.chaos.sim import model
from ninelives.chaos.sim.adapters import root_of
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark
from ninelives.chaos.sim.pictures import prompt_as_seen
from ninelives.chaos.sim.scenario import Call, Scenario
from ninelives.errors import RequestAborted
from ninelives.lifecycle.sampling import sample_seed
from ninelives.lifecycle.tenants import MAX_STRIKES

_FAILS_ALONE = (Mark.NON_FINITE, Mark.RAISE_IN_REQUEST, Mark.ILLEGAL_EXTENSION)
# The marked ones finish if they need few rows.
_MAY_FINISH = (None, Mark.CRASH_IN_DECODE, Mark.ILLEGAL_EXTENSION, Mark.SLOW_GRAMMAR, Mark.LARGE_GRAMMAR)


@dataclass
class Clients:
    engine: Engine
    scenario: Scenario
    ledger: Ledger
    glitched_seeds: set[int]  # requests that a passing fault has hit, and that may therefore fail
    revoked_seeds: set[int]
    wrongly_quarantined: list[Call] = field(default_factory=list)  # innocent, on a broken machine
    excused: set[type[NinelivesError]] = field(default_factory=set)  # that the trainer has brought about
    digests: dict[str, list[str]] = field(default_factory=dict)  # that each adapter's name has had
    repeats: list[asyncio.Task[None]] = field(default_factory=list)
    _timeouts: dict[int, asyncio.Timeout] = field(default_factory=dict)  # of the calls being read
    _sent_again: set[int] = field(default_factory=set)
    _unproven: set[int] = field(default_factory=set)  # the calls that have ended, and not in quarantine
    _victims: dict[int, set[int]] = field(default_factory=dict)  # the replicas that each call took down

    async def run_call(self, call: Call) -> None:
        await asyncio.sleep(call.arrives_s)
        self.ledger.requests += call.options["n"]
        choices = [Choice(index=index) for index in range(call.options["n"])]
        error = None
        stream = self.engine.stream(call.prompt, **call.options)
        try:
            with suppress(TimeoutError):
                await self._read(call, stream, choices)
        except NinelivesError as raised:
            error = raised
        self.ledger.note(f"call {call.number} (requests {stream.request_ids}) ends: {error or 'well'}")
        if not isinstance(error, RequestQuarantined):
            self._unproven.add(call.number)
        versions = {choice.weight_version for choice in choices} - {""}
        self._require(call, len(versions) <= 1, "has choices of two versions of the weights")
        for choice in choices:
            self._check_output(call, choice)
        if isinstance(error, EngineBusy) and call.options["wait"] and not stream.request_ids:
            self._require(call, "open requests" not in str(error), "was refused, though it would wait")
            is_hasty = self.scenario.deployment.settings.queue_timeout < 60
            self._require(call, is_hasty or "in the queue" not in str(error), "was left waiting for a place")
        if error:
            await self._check_error(call, error)
        elif call.leaves_after_s is None:
            self._require(call, all(choice.finish_reason for choice in choices), "never finished")
            self._require(call, call.mark in _MAY_FINISH and not call.is_invalid, "should have failed")
        if call.is_apart and len(choices) == 1:
            self._require(call, stream.usage.cached_tokens == 0, "hit another tenant's pages")

    def note_poisoning(self, seed: int, replica: int) -> None:
        """Poison takes down one replica, or two if it looks like an outside kill. Its repeats add none."""
        call = next(call for call in self.scenario.calls if seed in _seeds(call))
        is_first = call.number not in self._victims
        victims = self._victims.setdefault(call.number, set())
        victims.add(replica)
        is_contained = len(victims) <= 1 + (call.mark is Mark.KILL) or self.scenario.breaks_machines
        self._require(call, is_contained, f"took down replicas {sorted(victims)}")
        if is_first and call.mark is not Mark.KILL and call.number % 2:
            if call.number % 4 == 1 and call.leaves_after_s is None and call.number in self._timeouts:
                call.leaves_after_s = 0.0
                self._timeouts[call.number].reschedule(asyncio.get_running_loop().time())
            self.repeats.append(asyncio.create_task(self._send_again(call)))

    def note_removal(self, replica: int) -> None:
        """A repeat cannot be kept on a replica that is gone, so another may take that victim's place."""
        for victims in self._victims.values():
            victims.discard(replica)

    async def check_unblocked(self) -> None:
        with suppress(EngineFailed):
            try:
                await self.engine.tokenize("a", tenant="one that has sent nothing")
            except TenantThrottled:
                self.ledger.require(False, "a tenant was throttled for the poison of others")
        for call in self.wrongly_quarantined:
            self.ledger.reach("quarantine lifted")
            with suppress(RequestFailed):
                async with self.engine.stream(call.prompt, **call.options):
                    continue
            self._require(call, False, "is still quarantined, though its replica was at fault")

    async def _read(self, call: Call, stream: Stream, choices: list[Choice]) -> None:
        async with asyncio.timeout(call.leaves_after_s) as self._timeouts[call.number]:
            before, name = None, call.options.get("adapter") or ""
            replaced = len(self.digests.get(name, [])[:-1])
            try:
                async with stream:
                    if name:  # it may have had several since the call arrived
                        digest = stream._requests[0].valid.adapter_digest
                        self._require(call, digest in self.digests[name][replaced:], "got another adapter")
                        call.root = root_of(digest)
                    self.ledger.note(f"call {call.number} is requests {stream.request_ids}: {call}")
                    if call.number % 3 == 0:  # as a router does, which must know before the first token
                        choices[0].weight_version = stream.record.weight_version
                    try:
                        async for delta in stream:
                            self._fold(call, choices[delta.index], delta)
                            if call.reads_every_s:
                                await asyncio.sleep(call.reads_every_s)
                    except asyncio.CancelledError:
                        before = self.engine.status()
                        raise
            except asyncio.CancelledError:
                self._note_cancellation(before)
                raise
            finally:
                del self._timeouts[call.number]

    def _note_cancellation(self, before: Status | None) -> None:
        after = self.engine.status().requests
        if before is None:
            when = "while preparing"
        elif after["cancelled"] == before.requests["cancelled"]:
            when = "after the end"
        elif before.state == "recovering":
            when = "while recovering"
        else:
            when = "while running" if after["running"] < before.requests["running"] else "while queued"
        self.ledger.reach(f"cancelled {when}")

    def _fold(self, call: Call, choice: Choice, delta: Delta) -> None:
        self._require(call, not choice.finish_reason, "went on after its end")
        self._require(call, choice.weight_version in ("", delta.weight_version), "changed its weights")
        choice.weight_version = delta.weight_version
        choice.text += delta.text
        choice.token_ids += delta.token_ids
        choice.logprobs += delta.logprobs
        choice.prompt_logprobs += delta.prompt_logprobs
        choice.finish_reason = delta.finish_reason

    def _check_output(self, call: Call, choice: Choice) -> None:
        """What was delivered begins the oracle's answer, and is all of it if the choice finished."""
        if call.is_invalid:
            return
        options, prompt = call.options, prompt_as_seen(call.prompt)
        ends = {model.END_OF_TEXT, *options["stop_token_ids"]}
        max_tokens = min(options["max_tokens"], self.engine.max_model_len - len(prompt))
        seed = sample_seed(options["seed"], choice.index)
        root = int(choice.weight_version or 0) + call.root
        tokens = model.continuation(prompt, seed, max_tokens, options.get("min_tokens", 0), ends, root)
        stops = ends | set(map(ord, options.get("stop", ())))
        tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), len(tokens))]
        has_stopped = bool(tokens) and tokens[-1] in stops
        logprobs = [model.logprob_after(cell) for cell in model.cells_of(prompt + tokens, root)[:-1]]
        expected: tuple[Sequence[object], ...] = (
            tokens,
            bytes(tokens[: len(tokens) - has_stopped]).decode(errors="replace"),
            logprobs[len(prompt) - 1 :] if options["logprobs"] is not None else [],
            logprobs[: len(prompt) - 1] if "prompt_logprobs" in options else [],
        )
        received: tuple[Sequence[object], ...] = (
            choice.token_ids,
            choice.text,
            [entry.logprob for entry in choice.logprobs],
            [entry.logprob for entry in choice.prompt_logprobs],
        )
        names = ("tokens", "text", "logprobs", "prompt logprobs")
        for name, whole, part in zip(names, expected, received, strict=True):
            is_right = part == (whole if choice.finish_reason else whole[: len(part)])
            self._require(call, is_right, f"got wrong {name}")
        reason = "stop" if has_stopped else "length"
        self._require(call, choice.finish_reason in (None, reason), "got a wrong finish reason")

    async def _check_error(self, call: Call, error: NinelivesError) -> None:
        settings = self.scenario.deployment.settings
        machines_break = self.scenario.breaks_machines  # then the first to crash alone takes the blame
        match error:
            case InvalidRequest():
                self.ledger.reach("broken file" if "is cut short" in str(error) else "invalid request")
                is_expected = call.is_invalid or call.mark in (Mark.SLOW_GRAMMAR, Mark.LARGE_GRAMMAR)
            case RequestQuarantined():
                is_expected = machines_break or call.mark not in (None, *_FAILS_ALONE)
                if self.scenario.fault_mode != "one survivor":
                    await self._repeat(call)
                elif call.mark is None:
                    self.wrongly_quarantined.append(call)
            case WeightsChanged() | RequestAborted():
                self.ledger.branches["call outlasted an update"] += isinstance(error, WeightsChanged)
                is_expected = type(error) in self.excused
            case RequestFailed():
                is_expected = call.mark in _FAILS_ALONE or bool(
                    _seeds(call) & (self.glitched_seeds | self.revoked_seeds)
                )
            case TenantThrottled():
                self.ledger.reach("tenant throttled")
                is_expected = machines_break or self._poison_of(call.options["tenant"]) >= MAX_STRIKES
            case EngineBusy() if "in the queue" in str(error):
                self.ledger.reach("queue timeout")
                is_expected = settings.queue_timeout < 60
            case EngineBusy() if "open requests" in str(error):
                self.ledger.reach("queue full")
                is_expected = settings.max_num_queued_reqs < 100
            case EngineBusy():
                is_expected = machines_break or call.mark is not None
            case _:
                is_expected = isinstance(error, EngineFailed) and self.scenario.fault_mode == "all broken"
        self._require(call, is_expected, f"was innocent, and failed: {error!r}")

    def _poison_of(self, tenant: str) -> int:
        """A call whose client leaves may have been a suspect then, and so may count too.

        Only a quarantine has its repeat refused for free. Otherwise that crashes workers of its own.
        """
        calls = [call for call in self.scenario.calls if call.options["tenant"] == tenant]
        repeats = self._sent_again & self._unproven & {call.number for call in calls}
        return len(repeats) + sum(
            call.mark not in (None, *_FAILS_ALONE) or call.leaves_after_s is not None for call in calls
        )

    async def _repeat(self, call: Call) -> None:
        with suppress(RequestQuarantined, EngineBusy, EngineFailed):
            async with self.engine.stream(call.prompt, **call.options | {"seed": None}):
                is_unblocked = any(one.state == "failed" for one in self.engine.status().replicas)
                self._require(call, is_unblocked, "was let in again after it was quarantined")

    async def _send_again(self, call: Call) -> None:
        """Send a duplicate while the suspects are being replayed.

        Some of these clients have first given up on the original.
        """
        self.ledger.reach("poison sent again")
        await asyncio.sleep(call.number / 100)
        self._sent_again.add(call.number)
        with suppress(NinelivesError):
            await self.engine.generate(call.prompt, **call.options)

    def _require(self, call: Call, condition: object, violation: str) -> None:
        self.ledger.require(condition, f"call {call.number} {violation}")


def _seeds(call: Call) -> set[int]:
    return {sample_seed(call.options["seed"], sample) for sample in range(call.options["n"])}
