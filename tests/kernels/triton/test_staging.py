"""The stager's buffers, and the guard."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ninelives.kernels.batch import BatchShape
from ninelives.kernels.buffers import MAX_KEPT_SHAPES
from ninelives.kernels.triton import staging
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.kernels.triton.staging import Stager
from ninelives.selfcheck.batches import graph_shape
from tests.support.parity.trial import open_batches

CPU = torch.device("cpu")


class LateCopies:
    """A device that makes each copy only when the host waits for it."""

    def __init__(self, monkeypatch):
        self.queue, self.done, self.copy = [], 0, torch.Tensor.copy_
        monkeypatch.setattr(
            torch.Tensor, "copy_", lambda target, source, **_: self.queue.append((target, source))
        )
        monkeypatch.setattr(staging, "_mark", lambda _: SimpleNamespace(synchronize=self.mark()))

    def mark(self):
        end = len(self.queue)

        def wait():
            for pair in self.queue[self.done : end]:
                self.copy(*pair)
            self.done = max(self.done, end)

        return wait


def test_pinned_memory_is_not_reused_while_a_copy_may_read_it(monkeypatch):
    device, rng = LateCopies(monkeypatch), np.random.default_rng(0)
    stager = Stager(CPU, host_bytes=256)
    messages = [
        (rng.random(size % 3), rng.integers(0, 99, (size, 2), np.int32))
        for size in [*range(9)] * 4 + [99, 1] * 9
    ]
    sent = [[stager.send(array) for array in arrays] for arrays in messages]
    assert 0 < device.done < len(device.queue)
    device.mark()()
    for arrays, tensors in zip(messages, sent, strict=True):
        assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]


def test_each_step_in_flight_gets_its_own_inputs_and_gives_its_own_outputs(monkeypatch):
    """The host overwrites its values at once, and all steps share the device's."""
    device, stager = LateCopies(monkeypatch), Stager(CPU, host_bytes=64)
    shared, values, fetches = stager.zeros((5,), np.int32), np.zeros(5, np.int32), []
    for step in range(9):
        values[:] = step
        stager.write(shared, values)
        fetches.append(stager.fetch(shared))
    assert device.done < len(device.queue)
    assert [fetch.wait()[0].tolist() for fetch in fetches] == [[step] * 5 for step in range(9)]


def addresses(batch):
    derived = [batch.counts, batch.tokens, batch.positions, batch.save_slots, batch.last_tokens]
    derived += [batch.pick_seats, batch.pick_positions, batch.previous_tokens, batch.masks]
    arrays = [*derived, *batch.inputs, *batch.outputs, *batch.scores, *batch.leases]
    return [array.data_ptr() for array in arrays] + (addresses(batch.draft) if batch.draft else [])


def test_a_graph_s_batch_outlasts_any_number_of_other_shapes():
    buffers = open_batches(Stager(CPU), seats=2 * MAX_KEPT_SHAPES, drafts=2).buffers
    first = buffers.batch(graph_shape(3, 2))
    for rows in range(1, 2 * MAX_KEPT_SHAPES):
        buffers.batch(BatchShape(rows, rows, rows, 1, 0, is_decode=True))
    assert buffers.batch(graph_shape(3, 2)) is first


@pytest.mark.parametrize("rows", range(1, 8))
def test_no_size_of_a_step_misaligns_an_array(rows):
    """Triton would compile every kernel that reads it again."""
    buffers = open_batches(Stager(CPU), drafts=3, has_saves=True).buffers
    batch = buffers.batch(BatchShape(rows, 3 * rows + 2, rows + 1, 9, 1, is_decode=False))
    assert not [address for address in addresses(batch) if address % 16]


def test_fetched_values_are_those_of_the_time_of_asking():
    values = torch.arange(3)
    later = Stager(CPU).fetch(values)
    values += 1
    assert later.wait()[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), MemoryError),
        (RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            MemoryError,
        ),
        (RuntimeError("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'"), RuntimeError),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RuntimeError),
    ],
)
def test_the_guard_tells_a_lack_of_memory_from_a_sticky_error(error, expected):
    with pytest.raises(expected), TritonKernels("float32", CPU, chip=Chip.of(CPU)).guard():
        raise error


def test_a_shortage_that_hides_a_sticky_error_ends_the_worker(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    kernels = TritonKernels("float32", CPU, chip=Chip.of(CPU))
    kernels.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="illegal memory access"), kernels.guard():
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
