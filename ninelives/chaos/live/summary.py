"""A run in a few lines, for the terminal."""

from collections import Counter
from collections.abc import Sequence

from ninelives.chaos.live.record import Record
from ninelives.chaos.live.verdict import Check

_IN_CHECKS = (
    "calls finished",
    "tokens compared",
    "bad requests",
    "admin checks",
    "stored responses revisited",
)


def summarise(record: Record, checks: Sequence[Check]) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in other_counts(record).items())
    return f"{list_checks(checks)}\nAlso seen: {counts}."


def list_checks(checks: Sequence[Check]) -> str:
    lines = []
    for check in checks:
        lines.append(f"{'ok  ' if check.holds else 'FAIL'}  {check.promise}: {check.evidence}.")
        lines += [f"        {example}" for example in check.examples]
    return "\n".join(lines)


def other_counts(record: Record) -> dict[str, int]:
    """What a run did, beyond what its checks say."""
    targets = Counter(target for fault in record.faults for target in fault.targets)
    return {
        **{name: count for name, count in sorted(record.traffic.items()) if name not in _IN_CHECKS},
        **{f"calls {name}": count for name, count in sorted(record.features.items())},
        **record.served,
        **{f"{name} answers": count for name, count in sorted(record.formats.items())},
        **{
            f"signals to replica {replica} rank {rank}": targets[replica, rank]
            for replica in range(record.options.replicas * (record.options.servers or 1))
            for rank in range(record.options.ranks)
        },
    }
