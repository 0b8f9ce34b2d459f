"""What a rank asks of torch.distributed on a GPU, with stand-ins for the GPU and for NCCL."""

import os
from unittest import mock

import torch
from torch import distributed

from ninelives.gpu.worker import peers
from ninelives.kernels import cuda
from ninelives.messages.workers import Join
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
