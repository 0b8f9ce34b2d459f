"""A rank's collectives: gloo for tensors on the host, NCCL for those on a GPU. Only tensors cross.

A worker with no peers never imports this, and so needs no torch.
"""

import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, Generic, Protocol, cast

import numpy as np
import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ninelives.errors import PeerLost, StartupError, first_line
from ninelives.kernels import cuda
from ninelives.kernels.interface import Kernels, T
from ninelives.kernels.projections import Linear
from ninelives.messages.workers import Join, Rendezvous
from ninelives.specs.device import is_on_cuda
from ninelives.specs.sharding import Cut
from ninelives.specs.worker import ADDRESS_VARIABLE, WorkerSpec

LOOPBACK = "127.0.0.1"
RENDEZVOUS_TIMEOUT = timedelta(hours=1)  # a peer may still be compiling its kernels


class ProcessGroup:
    """Joins this process to its peers. It may load one model after another with the same peers."""

    def __init__(self, join: Join) -> None:
        self._join = join
        self._store: TCPStore | None = None
        self.rendezvous: Rendezvous | None = None
        address = os.environ.get(ADDRESS_VARIABLE, LOOPBACK)
        _confine(address)
        if join.rank == 0:
            # Left to itself, the store would listen on every interface.
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)
            self.rendezvous = Rendezvous(address, listener.getsockname()[1])
            self._store = self._open_store(self.rendezvous, listener.detach())

    def connect(self, rendezvous: Rendezvous, spec: WorkerSpec) -> None:
        if distributed.is_initialized():
            return
        backend = "nccl" if is_on_cuda(spec.kernels) else "gloo"
        # Left to itself, torch may bind NCCL to the GPU with the rank's number, which is another replica's.
        device = cuda.select_device(spec.device_index) if backend == "nccl" else None
        try:
            with _batch_scheduled_threads() if backend == "gloo" else nullcontext():
                distributed.init_process_group(
                    backend,
                    store=self._store or self._open_store(rendezvous, None),
                    rank=self._join.rank,
                    world_size=self._join.ranks,
                    timeout=timedelta(seconds=spec.collective_timeout_s),
                    device_id=device,
                )
        except RuntimeError as error:
            raise PeerLost(first_line(error)) from None

    def drain(self) -> None:
        """Wait for the collectives that were queued. Ranks that all get past this are still in step."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()

    def _open_store(self, rendezvous: Rendezvous, listener: int | None) -> TCPStore:
        return TCPStore(
            rendezvous.address,
            rendezvous.port,
            is_master=listener is not None,
            timeout=RENDEZVOUS_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener,
        )


class Deferring(Protocol[T]):
    """Kernels whose activations may be work that has not been launched yet."""

    def as_tensor(self, x: T) -> Tensor:
        """Launch what is left of it. Integers stay integers."""

    def add(self, x: T, y: T) -> T:
        """The sum, which the next norm's launch computes."""


class TorchPeers(Generic[T]):
    """On a GPU nothing here waits for the device, so a CUDA graph can capture it."""

    def __init__(self, kernels: Kernels[T], ranks: int, *, is_deterministic: bool = False) -> None:
        self._kernels = kernels
        self._ranks = ranks
        self._is_deterministic = is_deterministic
        # From Python 3.12, isinstance misses the methods that a wrapper such as the self-check's passes on.
        self._deferring = cast(Deferring[T], kernels) if hasattr(kernels, "as_tensor") else None
        self._is_torch = isinstance(kernels.upload(np.zeros((1, 1), np.float32)), Tensor)
        if not self._is_torch:
            torch.set_num_threads(1)  # its idle threads would spin, and starve those of the kernels

    def sum(self, part: T, add: T | None) -> T:
        total = self._total(self._tensor(part))
        if add is None:
            return self._own(total)
        if self._deferring:
            return self._deferring.add(self._own(total), add)
        return self._own(total.add_(self._tensor(add)))

    def side_by_side(self, part: T, widths: Sequence[int]) -> T:
        own = self._tensor(part)
        parts = self._gather(torch.nn.functional.pad(own, (0, max(widths) - own.shape[1])))
        return self._own(torch.cat([each[:, :width] for each, width in zip(parts, widths, strict=True)], 1))

    def lookup(self, table: Linear[T], held: Cut, tokens: T) -> T:
        places = self._tensor(tokens).clamp(min=0) - held.start
        own = places.clamp(0, held.size - 1)
        rows = self._tensor(table.lookup(self._own(own)))
        return self._own(self._total(rows.masked_fill(own != places, 0)))

    def _total(self, part: Tensor) -> Tensor:
        if self._may_all_reduce(part):
            part = part.contiguous()
            distributed.all_reduce(part)
            return part
        total, *others = self._gather(part)
        for other in others:
            total += other
        return total

    def _may_all_reduce(self, part: Tensor) -> bool:
        """The order of an all-reduce's sum depends on the tensor's size, so a row's bits do on its batch."""
        return part.is_cuda and not self._is_deterministic

    def _gather(self, part: Tensor) -> list[Tensor]:
        part = part.contiguous()
        parts = list(part.new_empty(self._ranks, *part.shape).unbind())
        if part.is_cuda:  # there a lost peer is a hang, and an error is this rank's own
            distributed.all_gather(parts, part)
        else:
            _exchange(parts, part)
        return parts

    def _tensor(self, x: T) -> Tensor:
        if self._deferring:
            return self._deferring.as_tensor(x)
        return cast(Tensor, x) if self._is_torch else torch.from_numpy(self._kernels.download(x))

    def _own(self, tensor: Tensor) -> T:
        return cast(T, tensor) if self._is_torch else self._kernels.upload(tensor.numpy())


class AbsentPeers(TorchPeers[T]):
    """Every result has its shape and takes its memory, and no other rank is asked."""

    def _total(self, part: Tensor) -> Tensor:
        return part if self._may_all_reduce(part) else self._gather(part)[0]

    def _gather(self, part: Tensor) -> list[Tensor]:
        return list(part.repeat(self._ranks, 1, 1).unbind())


def first_proposal(number: int, own: list[int]) -> list[int]:
    """Agree on what depends on a clock. It goes through the store, and so does not wait for the device."""
    store, key = cast(Any, distributed.group.WORLD).get_group_store(), f"proposal {number}"
    try:
        first = store.compare_set(key, "", json.dumps(own))
        if store.add(f"{key} readers", 1) == distributed.get_world_size():
            store.delete_key(key)
            store.delete_key(f"{key} readers")
    except RuntimeError as error:
        raise PeerLost(first_line(error)) from None
    return cast(list[int], json.loads(first))


def least(own: list[int]) -> list[int]:
    """The least of each value among the ranks. It waits for the device."""
    values = torch.tensor(own, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    try:
        distributed.all_reduce(values, distributed.ReduceOp.MIN)
    except RuntimeError as error:
        raise PeerLost(first_line(error)) from None
    return cast(list[int], values.tolist())


def _exchange(parts: list[Tensor], part: Tensor) -> None:
    """An all-gather from this thread. Gloo's own uses another thread, which is slow on a busy machine."""
    own = distributed.get_rank()
    peers = [rank for rank in range(len(parts)) if rank != own]
    parts[own].copy_(part)
    try:
        pending = [distributed.irecv(parts[peer], peer) for peer in peers]
        pending += [distributed.isend(part, peer) for peer in peers]
        for transfer in filter(None, pending):
            transfer.wait()
    except RuntimeError as error:
        raise PeerLost(first_line(error)) from None


@contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Threads that start in here never take the core from another when they wake.

    Gloo's socket thread spins while a connection is locked. On a busy machine it would displace the very
    thread that holds the lock, and each collective would cost a time slice.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _confine(address: str) -> None:
    """Have gloo and NCCL listen on the interface of this address, and leave failures to the host."""
    interface = _interface_of(address)
    for name, value in {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}.items():
        if ipaddress.ip_address(address).is_loopback or name not in os.environ:
            os.environ[name] = value
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # it would listen on a fixed port
    # A connection that is made at its first use takes memory in the middle of a step, or of a capture.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # a survivor that aborted would pass for the cause


def _interface_of(address: str) -> str:
    wanted = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == wanted for each in addresses):
            return name
    raise StartupError(f"No network interface of this machine has the address {wanted}.")
