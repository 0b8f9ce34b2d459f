"""Checks a run's record against each promise."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ninelives.chaos.live.fleet import MOVED
from ninelives.chaos.live.record import MIB, Record, Violation
from ninelives.observe.status import Status, total

HOST_GROWTH_BYTES = 8 * MIB
WORKER_GROWTH = 0.1  # a worker's size depends on which pages and buffers it has touched
SPARE_FILES = 4  # a spare's socket, and connections that are still closing


class Check(NamedTuple):
    promise: str
    holds: bool
    evidence: str
    examples: Sequence[str] = ()


def is_idle(status: Status) -> bool:
    pool, requests = total([status.pool, status.window_pool]), status.requests
    is_whole = pool.free + pool.cached == pool.total and not pool.held and not pool.draining
    is_whole = is_whole and not status.slots.held
    return is_whole and not (requests["preparing"] or requests["queued"] or requests["running"])


def run_checks(record: Record) -> list[Check]:
    traffic, options = record.traffic, record.options

    def none_of(violation: Violation, promise: str, among: str, *, was_tried: object = True) -> Check:
        count = record.violations[violation]
        evidence = f"{count:,} {violation}, {among}"
        return Check(promise, not count and bool(was_tried), evidence, record.examples.get(violation, ()))

    finished, compared = traffic["calls finished"], traffic["tokens compared"]
    incidents = sum(len(fault.incidents) for fault in record.faults)
    wanted = int(options.faults_per_minute * options.duration_s / 60)
    unhealthy = sum(not sample.is_healthy for sample in record.samples)
    tested, revisited = record.formats.total(), traffic["stored responses revisited"]
    checked, thought = traffic["admin checks"], record.features["with reasoning"]
    moved = record.served[MOVED]
    asked_for = {
        _check_drafts(record): options.speculative_config,
        _check_media(record): options.media,
        Check("Reasoning is set apart", thought > 0, f"{thought:,} calls had some"): options.reasoning,
        Check("Calls move to another server", moved > 0, f"{moved:,} moves"): options.servers,
    }
    return [
        none_of("lost", "No innocent request is lost", f"{finished:,} finished", was_tried=finished),
        none_of("changed", "No token changes", f"{compared:,} tokens compared", was_tried=compared),
        none_of("malformed", "Structured answers are valid", f"{tested:,} tested", was_tried=tested),
        *(check for check, is_wanted in asked_for.items() if is_wanted),
        none_of("misfiled", "Stored responses are kept, private and deleted", f"{revisited:,} revisited"),
        *(
            [none_of("disobeyed", "Admin routes do as they say", f"{checked:,} checks", was_tried=checked)]
            if options.admin or options.adapters or options.new_weights
            else []
        ),
        none_of(
            "mishandled", "Bad and poison requests fail alone", f"{traffic['bad requests']:,} bad ones sent"
        ),
        none_of("unexplained", "Every incident was injected", f"{incidents:,} incidents"),
        Check(
            "The server lives through it",
            not record.violations["broken"] and not unhealthy,
            f"{len(record.samples) - unhealthy:,} of {len(record.samples):,} health probes got 200",
            record.examples.get("broken", ()),
        ),
        _check_pool(record.finals),
        _check_memory(record),
        Check(
            "The fault rate is met",
            len(record.faults) >= wanted,
            f"{len(record.faults)} faults, at least {wanted} wanted",
        ),
    ]


def _check_drafts(record: Record) -> Check:
    """A server runs on without a method that it lacks, and a run must not pass for one with drafts then."""
    accepted = record.served["drafts accepted"]
    rejected = record.served["drafts verified"] - accepted
    evidence = f"{accepted:,} accepted and {rejected:,} rejected"
    return Check("Drafts are kept and rolled back", accepted > 0 and rejected > 0, evidence)


def _check_media(record: Record) -> Check:
    """The baseline has encoded every picture once, so these are those that faults and evictions cost."""
    spans = record.served["spans encoded"]
    return Check("Pictures are encoded again", spans > 0, f"{spans:,} spans")


def _check_pool(finals: Sequence[Status]) -> Check:
    if not finals:
        return Check("The pool ends whole", False, "the run did not reach its end")
    pool = total([pool for final in finals for pool in (final.pool, final.window_pool)])
    left = sum(final.requests[state] for final in finals for state in ("preparing", "queued", "running"))
    evidence = f"{pool.free} free and {pool.cached} cached of {pool.total} pages, {left} requests open"
    return Check("The pool ends whole", all(map(is_idle, finals)), evidence)


def _check_memory(record: Record) -> Check:
    """The second quarter against the last. In the first, allocators and caches are still filling."""
    quarter = len(record.samples) // 4
    if not quarter or len(record.open_files) < 2:
        return Check("Memory is flat", False, "the run ended too soon to tell")
    early, late = (median(s.host_bytes for s in record.samples[at:][:quarter]) for at in (quarter, -quarter))
    before, after = record.open_files
    holds = late - early <= HOST_GROWTH_BYTES and after - before <= SPARE_FILES
    evidence = f"host {early / MIB:.1f} to {late / MIB:.1f} MiB, open files {before} to {after}"
    sizes = [sample.worker_bytes for sample in record.samples if sample.worker_bytes]
    if half := len(sizes) // 2:
        first, second = max(sizes[:half]), max(sizes[half:])
        holds = holds and second <= first * (1 + WORKER_GROWTH)
        evidence += f", worker's peak {first / MIB:.0f} to {second / MIB:.0f} MiB"
    return Check("Memory is flat", holds, evidence)
