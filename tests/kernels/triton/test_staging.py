"""The stager's buffers, and the guard."""

import numpy as np
import pytest
import torch

from ninelives.errors import InvariantError
from ninelives.kernels.interface import CacheShape, Span
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.kernels.triton.staging import Padding, Stager

CPU = torch.device("cpu")


class LateCopies:
    """A device that makes each copy only when the host waits for it."""

    def __init__(self, monkeypatch):
        self.queue, self.done, self.copy = [], 0, torch.Tensor.copy_
        monkeypatch.setattr(
            torch.Tensor, "copy_", lambda target, source, **_: self.queue.append((target, source))
        )
        monkeypatch.setattr(Stager, "_mark", lambda _: self.mark())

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
    sent = [stager.send(*arrays) for arrays in messages]
    assert 0 < device.done < len(messages)
    device.mark()()
    for arrays, tensors in zip(messages, sent, strict=True):
        assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]
        assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


def test_a_padded_shape_keeps_its_addresses_whatever_is_staged_later():
    stager = Stager(CPU)

    def addresses(tokens, used):
        with stager.padded(Padding(tokens=tokens, spans=1, span_tokens=1, length=9)):
            tensors = stager.send_step("step", np.arange(tokens), np.arange(used), room=10 * tokens)
        assert tensors[1].tolist() == [*range(used)]
        return [tensor.data_ptr() for tensor in tensors]

    first, larger = addresses(4, 1), addresses(64, 640)
    assert (addresses(4, 40), addresses(64, 1)) == (first, larger)
    assert addresses(32, 1)[0] == larger[0]  # shapes share memory
    assert stager.send_step("step", np.arange(4))[0].data_ptr() != first[0]


def test_the_longest_spans_land_where_the_shortest_did():
    kernels, sent = TritonKernels("float32", CPU, chip=Chip.of(CPU)), []
    sizes = {"num_layers": 1, "num_heads": 1, "num_kv_heads": 1, "head_dim": 16}
    cache = kernels.kv_cache(CacheShape(page_size=16, num_pages=4, dtype="float32", **sizes))
    send = kernels.stager.send_step
    kernels.stager.send_step = lambda *given, **room: sent.append(send(*given, **room)) or sent[-1]
    with kernels.stager.padded(Padding(tokens=1, spans=1, span_tokens=1, length=64)):
        for end in (1, 64):
            cache.attention([Span(end - 1, end, np.arange(4))])
        with pytest.raises(InvariantError, match="5 values were staged in room for 4"):
            send("step", np.arange(5), room=4)
    shortest, longest = ([tensor.data_ptr() for tensor in tensors] for tensors in sent)
    assert longest == shortest


def test_fetched_values_are_those_of_the_time_of_asking():
    values = torch.arange(3)
    later = Stager(CPU).fetch(values)
    values += 1
    assert later()[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), MemoryError),
        (RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
            MemoryError,
        ),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RuntimeError),
    ],
)
def test_the_guard_tells_a_lack_of_memory_from_a_sticky_error(error, expected):
    with pytest.raises(expected), TritonKernels("float32", CPU, chip=Chip.of(CPU)).guard():
        raise error


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_after_a_shortage_the_gpu_is_asked_and_its_cache_is_emptied(monkeypatch, is_spoilt):
    def synchronize():
        if is_spoilt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    kernels, emptied = TritonKernels("float32", CPU, chip=Chip.of(CPU)), []
    kernels.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with pytest.raises(RuntimeError if is_spoilt else MemoryError), kernels.guard():
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert emptied or is_spoilt
