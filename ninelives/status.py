"""Reads a `Status` off the supervision tree."""

import time

from ninelives.core.supervisor import Core
from ninelives.gpu.group import WorkerGroup
from ninelives.gpu.supervisor import Worker
from ninelives.observe.metrics import ReplicaMetrics
from ninelives.observe.status import HostMemory, ReplicaStatus, State, Status, WorkerStatus, best_state, total
from ninelives.tree import Tree


def read_status(tree: Tree) -> Status:
    figures, budget = tree.metrics.replicas, tree.budget
    replicas = [_replica_status(core, figures[core.replica]) for core in tree.cores]
    unclosed = [incident for core in tree.cores for incident in core.open_incidents()]
    return Status(
        model=tree.model,
        unix_time=time.time(),
        uptime_s=tree.uptime_s,
        state=_state(tree, best_state(replicas)),
        weight_version=tree.switchboard.weights.version.name,
        weight_updates=dict(tree.switchboard.updates),
        is_updating=tree.switchboard.is_updating,
        is_paused=tree.switchboard.is_paused,
        sleep_level=tree.switchboard.sleep_level,
        epoch=1 + sum(replica.epoch - 1 for replica in replicas),
        replicas=replicas,
        workers=[
            one for core in tree.cores for one in _processes(core.replica, core.worker_supervisor.worker)
        ],
        spares=[one for core in tree.cores for one in _processes(core.replica, core.worker_supervisor.spare)],
        pool=total([replica.pool for replica in replicas]),
        window_pool=total([replica.window_pool for replica in replicas]),
        slots=total([replica.slots for replica in replicas]),
        tokens=total([replica.tokens for replica in replicas]),
        requests=tree.requests.counts(),
        worker_restarts=sum(replica.worker_restarts for replica in replicas),
        core_restarts=sum(replica.core_restarts for replica in replicas),
        requests_resumed=sum(one.resumed for one in figures),
        requests_quarantined=sum(one.quarantined for one in figures),
        host_memory=HostMemory(budget.limit_bytes, budget.used_bytes, budget.by_tenant(), budget.refusals),
        is_scaling=tree.replicas.is_scaling,
        incidents=[*tree.recorder.incidents, *unclosed],
    )


def _state(tree: Tree, best: State) -> State:
    switchboard = tree.switchboard
    if tree.gate.is_open or best in ("stuck", "failed"):
        return best
    if switchboard.sleep_level is not None:
        return "sleeping"
    return "updating" if switchboard.is_updating and not switchboard.is_paused else "paused"


def _replica_status(core: Core, figures: ReplicaMetrics) -> ReplicaStatus:
    return ReplicaStatus(
        replica=core.replica,
        state=core.state,
        epoch=core.epoch.number,
        pool=core.epoch.pool.counts(),
        window_pool=core.epoch.pool.window_counts(),
        slots=core.epoch.pool.slot_counts(),
        running=core.running,
        waiting=len(core.table.jobs) - core.running,
        steps_in_flight=len(core.epoch.gpu.unretired),
        tokens=figures.tokens,
        prefilled_tokens=figures.prefilled_tokens,
        preemptions=figures.preempted,
        worker_restarts=core.restarts["worker"],
        core_restarts=core.restarts["core"],
        has_standby=core.worker_supervisor.has_standby,
    )


def _processes(replica: int, worker: Worker | None) -> list[WorkerStatus]:
    ranks = worker.ranks if isinstance(worker, WorkerGroup) else [worker] if worker else []
    return [
        WorkerStatus(replica=replica, rank=rank, pid=one.pid, node=getattr(one, "node", ""))
        for rank, one in enumerate(ranks)
    ]
