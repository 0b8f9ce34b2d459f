"""The recorder's order of calls, with torch's CUDA functions replaced."""

import contextlib
import gc
import weakref

import pytest
import torch

from ninelives.kernels.cuda import Capturer


@pytest.fixture
def cuda(monkeypatch):
    """Gives the calls so far, and the graphs that are alive."""
    calls, alive = [], weakref.WeakSet()

    class Graph:
        def __init__(self):
            alive.add(self)

    stand_ins = {"CUDAGraph": Graph, "Stream": object, "graph_pool_handle": object}
    stand_ins |= dict.fromkeys(("stream", "graph"), lambda *given, **options: contextlib.nullcontext())
    for name, stand_in in (stand_ins | {"synchronize": lambda: calls.append("wait")}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return calls, alive


def test_a_dropped_graph_lives_as_long_as_those_that_share_its_stream(cuda):
    (_, alive), record = cuda, Capturer()
    record(lambda: None)
    gc.collect()
    assert len(alive) == 1


def test_a_failed_pass_is_waited_for(cuda):
    calls, _ = cuda
    with pytest.raises(ZeroDivisionError):
        Capturer()(lambda: calls.append("pass") or 1 / 0)
    assert calls == ["wait", "pass", "wait"]
