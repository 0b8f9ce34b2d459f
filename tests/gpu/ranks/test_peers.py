"""What a rank asks of torch.distributed on a GPU, with stand-ins for the GPU and for NCCL."""

import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed

from ninelives.gpu.worker import loading, peers
from ninelives.kernels import cuda
from ninelives.messages.workers import Join
from ninelives.selfcheck.shapes import Distinct
from ninelives.specs.device import DeviceSpec
from ninelives.specs.sharding import Cut
from tests.gpu.worker.driving import worker_spec


def test_nccl_binds_to_the_rank_s_own_gpu_and_connects_at_once(tiny):
    started = []

    def note(backend, **options):
        started.append((backend, options["device_id"], os.environ["NCCL_RUNTIME_CONNECT"]))

    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(cuda, "select_device", lambda index: torch.device("cuda", index)),
        mock.patch.object(distributed, "init_process_group", autospec=True, side_effect=note),
    ):
        group = peers.ProcessGroup(Join(0, 2))
        for kernels in ("triton", "cpu"):
            group.connect(group.rendezvous, worker_spec(tiny, kernels, device_index=2))
    assert started == [("nccl", torch.device("cuda", 2), "0"), ("gloo", None, "0")]


@pytest.fixture
def nccl(monkeypatch):
    """The other two ranks hold 1e8 and -1e8, which swallow a small part only if it is added first."""

    def all_gather(parts, part):
        for target, source in zip(parts, (part, torch.tensor(1e8), torch.tensor(-1e8)), strict=True):
            target.copy_(source)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(distributed, "all_gather", all_gather)
    monkeypatch.setattr(distributed, "all_reduce", lambda part: part.add_(1e8 - 1e8))


def open_peers(tiny, is_deterministic, alone=False):
    spec = worker_spec(tiny, ranks=3, device=DeviceSpec(is_deterministic=is_deterministic))
    return loading._peers(spec, SimpleNamespace(upload=torch.from_numpy), alone)


@pytest.mark.parametrize(("is_deterministic", "total"), [(False, 3), (True, 2)])
def test_only_a_deterministic_sum_is_in_rank_order(tiny, nccl, is_deterministic, total):
    ones = torch.ones(2, 4)
    assert open_peers(tiny, is_deterministic).sum(ones, 2 * ones).tolist() == [[total] * 4] * 2


@pytest.mark.parametrize(("is_deterministic", "copies"), [(False, 1), (True, 3)])
def test_a_rank_that_is_profiled_alone_takes_the_memory_of_its_sum(tiny, nccl, is_deterministic, copies):
    total = open_peers(tiny, is_deterministic, alone=True).sum(torch.ones(2, 4), None)
    assert (total.untyped_storage().nbytes(), total.tolist()) == (copies * total.nbytes, [[1] * 4] * 2)


@dataclass
class Deferred:
    terms: tuple


class DeferringKernels:
    upload = staticmethod(torch.from_numpy)

    def as_tensor(self, x):
        return sum(map(self.as_tensor, x.terms)) if isinstance(x, Deferred) else x

    def add(self, x, y):
        return Deferred((x, y))


@pytest.mark.parametrize("kernels", [DeferringKernels(), Distinct(DeferringKernels(), None)])
def test_deferred_parts_are_launched_and_the_residual_is_left_to_the_kernels(nccl, kernels):
    ranks, part = peers.TorchPeers(kernels, 3), Deferred((torch.ones(1, 2), torch.ones(1, 2)))
    total, residual = ranks.sum(part, part).terms
    assert total.tolist() == [[2, 2]] and residual is part
    assert ranks.side_by_side(part, [2, 1, 1]).tolist() == [[2, 2, 1e8, -1e8]]
    table = SimpleNamespace(lookup=lambda ids: Deferred((torch.tensor([[7.0], [8.0]])[ids[:, 0]],)))
    held = mock.Mock(Cut, start=4, size=2)
    assert ranks.lookup(table, held, torch.tensor([[5], [0]])).tolist() == [[8], [0]]
