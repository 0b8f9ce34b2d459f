"""Ranks keep the same graphs. They are real, and a graph is a stand-in that runs its work again."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.gpu.worker.graphs import Graphs, padded_shapes
from ninelives.gpu.worker.peers import ProcessGroup
from ninelives.kernels.compare import Disagreement
from ninelives.messages.workers import Join
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import Host, Request, worker_spec

pytestmark = pytest.mark.slow

DEVICE = DeviceSpec(max_rows=1, max_leases=2)
groups = []  # of a rank's process


def join(rank):
    groups.append(ProcessGroup(Join(rank, 2)))
    return groups[0].rendezvous


def connect(rendezvous, folder):
    groups[0].connect(rendezvous, replace(worker_spec(folder), collective_timeout_s=120))


def add_graph(folder, rank, fault):
    """Return why the graph was dropped, and how often it was replayed in its check and after it."""
    host, replays = Host(folder, "reference", ranks=2, rank=rank, device=DEVICE), []

    def replay(work):
        replays.append(work)
        hidden = work()
        if fault == "memory":
            raise MemoryError("out of memory")
        return hidden + (fault == "wrong")

    def capture(work):
        work()
        if fault == "capture":
            raise RuntimeError("capture failed")
        return partial(replay, work)

    host.runner.stepper.replays = graphs = Graphs(host.runner, capture)
    try:
        graphs.add(*padded_shapes(host.spec, 1))
    except StartupError as error:
        return f"refused: {error}"
    except (RuntimeError, Disagreement) as error:
        reason = str(error)
    else:
        reason = None
    checked = len(replays)
    host.step([Request([5])])
    return reason, checked, len(replays) - checked


@pytest.fixture(scope="module")
def ranks(tiny):
    """Gives each rank a fault, and returns what came of its graph."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:

        def on_both(function, *calls):
            started = [
                pool.submit(function, *call) for pool, call in zip((first, second), calls, strict=True)
            ]
            return [one.result() for one in started]

        rendezvous, _ = on_both(join, [0], [1])
        on_both(connect, [rendezvous, tiny], [rendezvous, tiny])
        yield lambda *faults: on_both(add_graph, *((tiny, *one) for one in enumerate(faults)))


def test_a_sound_graph_is_kept_by_all(ranks):
    assert ranks(None, None) == [(None, 4, 1)] * 2


def test_a_graph_that_one_rank_could_not_capture_is_replayed_by_none(ranks):
    assert ranks(None, "capture") == [("it failed on rank 1", 0, 0), ("capture failed", 0, 0)]


def test_a_graph_that_is_wrong_on_one_rank_is_dropped_by_all(ranks):
    first, second = ranks("wrong", None)
    assert first[0].startswith("it is off by")
    assert (first[1:], second) == ((4, 0), ("it failed on rank 0", 4, 0))


def test_a_rank_that_may_have_missed_a_collective_does_not_go_on(ranks):
    for refusal in ranks("memory", "memory"):
        assert refusal.startswith("refused: The graph of 1 tokens failed on rank")
        assert refusal.endswith("out of memory; use --enforce-eager.")
