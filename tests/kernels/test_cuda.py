"""How long graphs live, with torch's CUDA functions replaced."""

import contextlib
import gc
import weakref

import torch

from ninelives.kernels.cuda import Capturer


def test_a_dropped_graph_lives_as_long_as_those_that_share_its_stream(monkeypatch):
    alive = weakref.WeakSet()

    class Graph:
        def __init__(self):
            alive.add(self)

    stand_ins = {"CUDAGraph": Graph} | dict.fromkeys(("Stream", "graph_pool_handle", "synchronize"), object)
    stand_ins |= dict.fromkeys(("stream", "graph"), lambda *given, **options: contextlib.nullcontext())
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    capture = Capturer()
    capture(lambda: None)
    gc.collect()
    assert len(alive) == 1
    del capture
    gc.collect()
    assert not alive
