"""The simulator must be able to fail. Each case plants a bug in the real source of one function."""

import inspect
import json
import textwrap
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from ninelives.blocks.cache import PrefixCache
from ninelives.blocks.pages import Pages
from ninelives.blocks.pool import BlockPool
from ninelives.blocks.slots import Slots
from ninelives.blocks.windows import Windows
from ninelives.chaos.sim.picture_traffic import has_pictures
from ninelives.chaos.sim.pooling import has_pooling
from ninelives.chaos.sim.run import simulate
from ninelives.core.epoch import Epoch
from ninelives.core.isolator import CrashIsolator
from ninelives.core.quarantine import Quarantine, _identity
from ninelives.core.recovery import Recovery
from ninelives.core.replicas import Replicas
from ninelives.core.router import Router, _choice_groups
from ninelives.core.supervisor import Core
from ninelives.core.switchboard import Switchboard
from ninelives.engine import Engine
from ninelives.gpu.first_load import FirstLoad
from ninelives.gpu.group import WorkerGroup
from ninelives.gpu.step import GpuStep
from ninelives.gpu.supervisor import WorkerSupervisor
from ninelives.gpu.worker.verifier import PageTrust, Verifier, _check_snapshot
from ninelives.lifecycle.adapters import AdapterRegistry
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.stream import Stream
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.tenants import CrashLimiter
from ninelives.lifecycle.waiting import WaitingLine
from ninelives.messages.prompt_key import PromptKey
from ninelives.scheduler.adapters import AdapterSlots
from ninelives.scheduler.encoder import Encoder
from ninelives.scheduler.encoder_cache import EncoderCache
from ninelives.scheduler.scheduler import Scheduler
from ninelives.scheduler.sequence import Sequence
from ninelives.scheduler.spans import Spans
from ninelives.scheduler.step_budget import share_tokens
from ninelives.scheduler.tenants import Tenants
from ninelives.specs.capacity import Capacity
from ninelives.specs.model import ModelSpec
from ninelives.tree import Tree

BUGS = {
    "an early free": (BlockPool._drain, "lease.last_step > self._retired_step", "False"),
    "a double free": (BlockPool._release, "self._leases.pop(", "self._leases.get("),
    "a shared page freed by its first user": (Pages.deallocate, "self.ref_counts[page] > 1", "False"),
    "a leak on cancel": (RequestSupervisor.stop, "[withdraw, ", "["),
    "publishing before retirement": (
        Sequence.retire,
        "self.prefilled = row.end if",
        "self.prefilled = min(self.planned, self.known) if",
    ),
    "an evicted page left in the index": (Pages.allocate, "self.remove_from_index(page)", "pass"),
    "a call left in line when a place is free": (WaitingLine._wake_first, "turn.set()", "pass"),
    "a hit across salts": (PromptKey.extra_keys, "self.scope()", "b''"),
    "a hit across adapters": (PromptKey.scope, "media=()", "media=(), adapter=''"),
    "a slot given while its adapter runs": (AdapterSlots._idle_slot, "not slot.sequences and", "True and"),
    "a row before the last piece of its adapter": (AdapterSlots.pieces, "slot.sent == len(factors)", "True"),
    "a name that keeps its first adapter": (
        AdapterRegistry.find,
        "self.loaded.get(name)",
        "vars(self).setdefault(name, self.loaded.get(name))",
    ),
    "another adapter for a call that may wait": (
        Engine._stream,
        "self._call(prompt, options,",
        "self._call(prompt, options | {'adapter': 'one'} if charge.account.may_wait"
        " and options.get('adapter') == 'changing' else options,",
    ),
    "a turn that never ends": (AdapterSlots._is_over, "if not slot.is_whole or", "if True or"),
    "a hit that skips scoring": (Sequence.open_lease, "first_logits - 1", "len(self.tokens) - 1"),
    "caching a non-finite row": (Scheduler._retire, "if result.fault:", "if False:"),
    "a repeated token on resume": (Request.job, "tuple(self.tokens)", "tuple(self.tokens[:-1])"),
    "the output taken for prompt on resume": (
        Request.job,
        "prompt_length=len(valid.prompt)",
        "prompt_length=len(valid.prompt) + len(self.tokens)",
    ),
    "a preempted request forgotten": (Scheduler._preempt, ", Deliver(recalls)]", "]"),
    "a reply from an old epoch believed": (Core._on_reply, "reply.epoch != self.epoch.number", "False"),
    "a repeated reply believed": (GpuStep.handle, "if message.step > self._retired_step", "if True"),
    "quarantine at the first solo crash": (
        CrashIsolator.record_solo_crash,
        "if is_repeat or",
        "if True or",
    ),
    "a quarantine that forgets": (Quarantine.is_blocked, "bool(blocked) and", "False and"),
    "a watchdog that never fires": (Core._set_timers, "elif not self._watchdog.is_set:", "elif False:"),
    "a live slot freed before it has drained": (
        BlockPool._release,
        "lease.last_step = message.last_step",
        "lease.last_step = message.last_step\n"
        "    if lease.slots: self._slots.deallocate(lease.slots); lease.slots = None",
    ),
    "a slot leaked with an unfinished snapshot": (Slots.deallocate, ", *lease.saves.values()", ""),
    "a slot that keeps its last owner's state": (Slots.open, "if restored else -1", "if restored else 0"),
    "a hit on KV past the deepest snapshot": (
        PrefixCache.open,
        "hits, digest = matched[:depth],",
        "hits, digest = matched,",
    ),
    "a snapshot taken at the row's end": (
        Slots.plan_saves,
        "(at, lease.saves[at])",
        "(end, lease.saves[at])",
    ),
    "the live slot published as a snapshot": (
        Slots.commit,
        "snapshots.add(digest, slot, Kind.EXPENDABLE)",
        "snapshots.add(digest, lease.slot, Kind.EXPENDABLE); lease.slot = slot",
    ),
    "a non-finite row's earlier pages kept": (PrefixCache.release, "0 if message.evicts_pages", "0 if False"),
    "a non-finite row's snapshots kept": (Slots.release, "if evicts_all:", "if False:"),
    "no snapshot at a branch point": (Slots._branch_points, ">= self.spacing.min_gain", "< 0"),
    "a window page freed one too early": (
        Windows.slide,
        "start(committed_pages)",
        "start(committed_pages + 1)",
    ),
    "window pages freed before their step retires": (
        BlockPool._commit,
        "slide(lease.window, lease.committed_pages)",
        "slide(lease.window, len(lease.pages) - 1)",
    ),
    "window pages held to the end": (BlockPool._commit, "if self._windows and lease.window:", "if False:"),
    "a window that is a token short": (Capacity.window_span.fget, "self.window - 1", "self.window - 2"),
    "pages freed by the smallest window": (
        ModelSpec.largest_window.fget,
        "max((group.window for group in self.attention_groups)",
        "min((group.window for group in self.attention_groups if group.window)",
    ),
    "a hit without its window": (Windows.deepest, "if digests[place] not in self.pages:", "if False:"),
    "a hit on an unfinished page without its window's": (
        PrefixCache._find_tail,
        "has_window and digest in self._pages else None",
        "digest in self._pages and not (self._windows and self._windows.pages.discard(digest)) else None",
    ),
    "a leak of window pages": (Windows.deallocate, "reversed(lease.pages)", "reversed(lease.pages[1:])"),
    "a window page indexed in the wrong place": (Windows.commit, "len(lease.digests) - lease.first", "-1"),
    "a window page's check skipped": (Verifier.verify, "in self._pages if", "in self._pages[:1] if"),
    "window pages that never leave the index": (
        PrefixCache._forget,
        "if self._windows and lease.window:",
        "if False:",
    ),
    "a chunk that waits for more window pages than there are": (
        BlockPool._cut,
        "self._windows.reach(lease.window, spared)",
        "end",
    ),
    "no preemption for window pages": (
        BlockPool._reserve,
        "short, lacking = True,",
        "short, lacking = False,",
    ),
    "drafts without window pages": (
        BlockPool._with_drafts,
        "windows.pages if windows else self._pages",
        "self._pages",
    ),
    "restarts forgiven on a broken machine": (
        Core._schedule_held,
        "self._run(Submit([HEALTH_CHECK_JOB]))",
        "self._restart_policy.reset(); self.epoch.runs_health_check = False; self._schedule_held()",
    ),
    "needing fewer pages taken for a violation": (
        BlockPool._extend_leases,
        "pages > lease.peak_pages",
        "not len(lease.pages) <= pages <= lease.peak_pages",
    ),
    "rejected drafts not rolled back": (
        Sequence.retire,
        "self.planned += len(tokens) - 1",
        "self.planned += row.drafts",
    ),
    "rejected drafts published": (Sequence.computed.fget, "self.known - 1", "self.known"),
    "a page that a decode row begins unasked": (share_tokens, "end % page_size > 1", "end % page_size"),
    "a snapshot that a decode row passes unasked": (share_tokens, "page_size > 1", "page_size != 1"),
    "a decode row for a lease that has gone": (Scheduler._launch, " if one.lease in by_lease]", "]"),
    "drafts in flight forgotten": (Sequence.launch, "self.slack += row.drafts", "self.slack = row.drafts"),
    "no pages for the drafts in flight": (
        BlockPool._extend_leases,
        "extension.end + extension.slack",
        "extension.end",
    ),
    "drafts past the end of the log": (
        Sequence.extend_lease,
        "min(self.drafts, room - slack)",
        "self.drafts",
    ),
    "a snapshot planned again after a rejection": (
        Slots.plan_saves,
        "max(start, lease.planned_until)",
        "start",
    ),
    "accepted drafts read past a stop string": (Request._extend, "return  # a stop string", "pass  #"),
    "a failed draft that fails its request": (Scheduler._drop_faulty, '("draft failed", ', '("", '),
    "drafts again after a failed one": (Scheduler._enqueue, "job.request in self._undrafted", "False"),
    "a step that waits for a grammar": (Scheduler._next_in_line, "and self._running", "and False"),
    "a compiled grammar never closed": (Scheduler._drop, "sequence.is_known_to_worker", "sequence.last_step"),
    "a crash in a compile charged to others": (
        Epoch.in_flight,
        "self.scheduler.compiling_or_loading()",
        "()",
    ),
    "a newcomer that waits for a seat": (Scheduler._reserve, "and not self._free_seats:", "and False:"),
    "a newcomer that waits for pages": (Scheduler._victims, "if pages else", "if False else"),
    "one crash limit for all tenants": (
        CrashLimiter.refusal,
        "self._strikes.get(tenant, (0, now))",
        "max(self._strikes.values(), default=(0, now))",
    ),
    "one queue for all tenants": (Tenants._line, "yield seats,", "yield 0,"),
    "a tenant that is never in line": (
        Tenants.next_in_line,
        "in self._queues.items()",
        "in self._queues.items() if tenant.seats or not self.running",
    ),
    "a skipped mask that fails its request": (Scheduler._drop_faulty, ', "mask skipped")', ",)"),
    "a wrong canary accepted": (
        FirstLoad.check,
        "self._first or loaded",
        "loaded",
    ),
    "a page's check skipped": (PageTrust._first_wrong_cell, "if len(wrong)", "if False"),
    "a snapshot's check skipped": (_check_snapshot, "if hit.snapshot not in slots:", "if True:"),
    "a live state trusted": (
        Slots.release,
        "self._touch(lease.kept)",
        "[self._snapshots.add(digest, lease.slot, Kind.OUTPUT) or setattr(lease, 'slot', self._free.pop())"
        " for digest in lease.digests[-1:] if self._free and digest not in self._snapshots]",
    ),
    "a successor that starts too soon": (
        WorkerSupervisor._kill,
        "child.worker.kill()",
        "child.worker.kill(); self._loop.call_soon(self._on_message, child, Exited(-9))",
    ),
    "a spoilt page left in the index": (PrefixCache.release, "else message.spoilt_from", "else None"),
    "a replica that is never tried again": (
        Replicas.on_give_up,
        "self._retry_later(failure.replica)",
        "pass",
    ),
    "a replica that serves before its health check": (
        Core.put_on_trial,
        "self._restart_policy.put_on_trial()",
        "pass",
    ),
    "streams left on a replica that is removed": (Core.leave, "[recalls, ", "["),
    "streams that wait for the restart": (Router._rebalance, "effects += self._fail_over(core)", "pass"),
    "a suspect moved": (CrashIsolator.record_fault, "not may_leave or request in self._suspects", "False"),
    "a suspect's duplicate sent elsewhere": (
        Router._bound_replica,
        "bindings.pinned.get(group.fingerprint)",
        "None",
    ),
    "the choices of a call split up": (
        _choice_groups,
        'groupby(jobs, attrgetter("key", "call"))',
        "((job.request, [job]) for job in jobs)",
    ),
    "a fault record left behind": (Core.migrate, "target.isolator.records[request] = record", "pass"),
    "a suspect forgotten when its client leaves": (
        Recovery.on_withdraw,
        "self.isolator.is_pinned(job.request)",
        "False",
    ),
    "a request moved with a row in flight": (Router._movable_groups, "core.epoch.in_flight()", "()"),
    "a moved request left with its old scheduler": (
        Router._migrate,
        "source.handle(Withdraw([job.request for job in jobs])) + ",
        "",
    ),
    "a quarantine for each replica": (Tree._make_core, "self._quarantine,", "Quarantine(),"),
    "one replica that ends the engine": (Router._lose_replica, "all(core.has_failed", "any(core.has_failed"),
    "suspects left with a replica that gave up": (Router._fail_over, "if refusals:", "if False:"),
    "a broken machine's quarantine kept": (Recovery.on_give_up, "self._quarantine.unblock(job)", "pass"),
    "a route that ignores load": (Router._place, "REQUEST_TOKENS * self._loads[core] - saved", "-saved"),
    "a route that ignores the cache": (Router._place, "if self._has_caches", "if False"),
    "a session forgotten": (Router._place, "if job.session:", "if False:"),
    "a pin ignored": (Router._candidates, "self._serving(group.job.replica)", "None"),
    "a pin held while its replica is down": (
        Router._candidates,
        " and core.is_accepting",
        "",
    ),
    "an admission under the wrong replica": (Scheduler._plan, "self._policy.replica", "0"),
    "replicas that share a device": (Tree._make_worker_supervisor, "replica * weights.spec.ranks", "0"),
    "a call carried over to new weights": (RequestSupervisor.change_weights, "if call.is_bound", "if False"),
    "a queued call that keeps the old version's name": (
        RequestSupervisor.change_weights,
        "request.weights = weights",
        "pass",
    ),
    "a record of weights that the call does not get": (Stream._bind, "is_bound = True", "is_bound = False"),
    "new workers on the old memory": (
        Switchboard._update,
        "FirstLoad(spec), memory",
        "FirstLoad(spec), old.memory",
    ),
    "the old weights left to their folder": (
        Switchboard._switch_in_place,
        "await self._offload(self.weights)",
        "self._release(self.weights, 'weights')",
    ),
    "the old weights never freed": (Switchboard._update, "else old.memory", "else ()"),
    "no drain before an update": (Switchboard._drain, "is_drained, timeout_s", "is_drained, 0"),
    "a pause that lets requests run": (Core._may_run, "self._gate.is_open or", "True or"),
    "a watchdog that runs in a pause": (Core._set_timers, "if self._gate.is_open", "if True"),
    "a sleep that keeps the pools": (
        Switchboard._give_up_pools,
        'self._release(self.weights, "pools")',
        "pass",
    ),
    "a step that one rank never gets": (WorkerGroup.send, "in self.ranks:", "in self.ranks[:1]:"),
    "one rank's answer believed": (
        WorkerGroup._forward_answer,
        "if not differing:",
        "if not self._rank_out_of_memory():",
    ),
}

PICTURE_BUGS = {
    "two pictures that share KV": (PromptKey.extra_keys, "in self.media", "in ()"),
    "a stale encoding of the same size": (PromptKey.scoped_media, "span.digest", "bytes([span.length])"),
    "an encoding shared across salts": (PromptKey.scoped_media, "scope + ", ""),
    "an encoding evicted under its reader": (EncoderCache.hold, "self._idle.pop(span.digest, None)", "False"),
    "evictions kept from the worker": (EncoderCache.take_evictions, "return evictions", "return ()"),
    "a cache of encodings with no bound": (EncoderCache.advance, "while self._cached_tokens >", "while 0 >"),
    "a lane kept by a request that has gone": (Encoder.forget, "self._cache.release(encoding)", "pass"),
    "the spans of a hit encoded": (Encoder.admit, "spans_from(scoped, cached_tokens)", "scoped"),
    "a span cut for the step's budget": (Spans.chunk_end, "if self.is_bidirectional:", "if False:"),
    "a span cut for window pages": (BlockPool._cut, "self._capacity.whole_span_tokens", "False"),
    "a suspect cleared before its picture is encoded": (Epoch.in_flight, "row.lease in encoded", "False"),
    "a quarantine that cannot tell pictures apart": (
        _identity,
        "job.key.prefix(job.prompt_length)",
        "msgspec.structs.replace(job.key.prefix(job.prompt_length), media=())",
    ),
}

POOLING_BUGS = {
    "an encoder's input cut in two": (Scheduler._reserve, "if self._policy.keeps_rows_whole:", "if False:"),
    "a long input that no step holds": (Scheduler._reserve, "max(spare, starting[0].length)", "spare"),
    "a pair that loses its second token type": (Request.job, "pair_start=valid.pair_start", "pair_start=0"),
}

# The order only saves time: after the first few come those that have caught the rarest bugs.
SEEDS = list(
    dict.fromkeys([0, 1, 2, 3, 4, 5, 6, 43, 44, 18, 28, 33, 40, 58, 60, 65, 67, 91, 109, 210, *range(199)])
)
PICTURE_SEEDS = list(dict.fromkeys([6, 7, 14, 55, *filter(has_pictures, range(800))]))
POOLING_SEEDS = list(filter(has_pooling, range(1200)))
ALL_BUGS = BUGS | PICTURE_BUGS | POOLING_BUGS
KNOWN_SEEDS = Path(__file__).with_name("seeds.json")  # the tests keep it true; a stale seed only costs time


def plant(monkeypatch, function, right, wrong):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1, f"{right!r} must stand once in {function.__qualname__}"
    scope = {}
    exec(source.removeprefix("@property\n").replace(right, wrong), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


def find_seed(bug, known):
    """The seed that caught it last time comes first, and then those that caught the most other bugs."""
    seeds = PICTURE_SEEDS if bug in PICTURE_BUGS else POOLING_SEEDS if bug in POOLING_BUGS else SEEDS
    catches = Counter(known.values())
    with pytest.MonkeyPatch.context() as patch:
        plant(patch, *ALL_BUGS[bug])
        ordered = sorted(seeds, key=lambda seed: (seed != known.get(bug), -catches[seed]))
        return next((seed for seed in ordered if simulate(seed).violations), None)


@cache
def violations_without_a_bug(seed):
    return simulate(seed).violations


def test_every_bug_still_fits_the_source():
    for bug in ALL_BUGS.values():
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, *bug)


@pytest.mark.slow
@pytest.mark.parametrize("bug", ALL_BUGS)
def test_a_planted_bug_is_caught_within_200_seeds(bug):
    known = {name: seed for name, seed in json.loads(KNOWN_SEEDS.read_text()).items() if name in ALL_BUGS}
    seed = find_seed(bug, known)
    assert seed is not None
    assert violations_without_a_bug(seed) == []
    if seed != known.get(bug):
        with suppress(OSError):  # the checkout may be read-only
            KNOWN_SEEDS.write_text(json.dumps(known | {bug: seed}, indent=0, sort_keys=True) + "\n")


def test_a_pool_that_fails_at_every_release_does_not_keep_an_idle_engine_busy(monkeypatch):
    sound = simulate(0).steps
    plant(monkeypatch, *BUGS["a double free"])
    assert simulate(0).steps < 10 * sound
