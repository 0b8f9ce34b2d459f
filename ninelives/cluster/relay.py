"""The Ray actor that starts one rank's children on its node, and passes bytes to and from them."""

import contextlib
import socket
import subprocess
import threading
from dataclasses import dataclass, field

import ray

from ninelives.actors.child import child_environment, module_command, socket_arguments
from ninelives.gpu import oom, wire
from ninelives.gpu.vault import MemoryIds, VaultStore
from ninelives.specs.worker import ADDRESS_VARIABLE

# Reading, writing and killing each block, for a worker, its spare and their exiting predecessors.
THREADS = 16


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    socket: socket.socket
    watcher: oom.OomWatcher = field(default_factory=oom.OomWatcher)
    was_killed: bool = False


class Relay:
    """Like a local host, it holds its workers' memory, and they die with it. It dies with the driver."""

    def __init__(self) -> None:
        self._store = VaultStore(shares_weights=False)
        self._children: dict[int, _Child] = {}
        self._cancelled: set[int] = set()  # before their start, since calls come in any order
        self._starting = threading.Lock()
        # Under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, Ray assigns a GPU but leaves them all visible.
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        self._own_gpu = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}

    def start(
        self,
        child: int,
        arguments: list[str],
        environment: dict[str, str],
        threads: int,
        stdin: bytes | None,
        memory: MemoryIds,
    ) -> tuple[int, str]:
        """Return the child's pid and its node's id."""
        own = {
            ADDRESS_VARIABLE: ray.util.get_node_ip_address(),  # type: ignore[no-untyped-call]
            "OMP_NUM_THREADS": str(threads),
            **self._own_gpu,
        }
        with self._starting:
            if child in self._cancelled:
                self._cancelled.remove(child)
                return 0, ""
            vaults = self._store.vaults(memory, 0, 0)
            ours, theirs = socket.socketpair()
            with theirs:
                is_worker, descriptor = stdin is None, theirs.fileno()
                process = subprocess.Popen(
                    module_command(*arguments, *(socket_arguments(descriptor) if is_worker else ())),
                    env=environment | child_environment() | own | (vaults.environment if is_worker else {}),
                    stdin=subprocess.DEVNULL if is_worker else descriptor,
                    stdout=None if is_worker else descriptor,
                    pass_fds=[descriptor, *vaults.descriptors] if is_worker else [],
                )
            self._children[child] = _Child(process, ours)
        if stdin is not None:
            self.write(child, stdin)
            ours.shutdown(socket.SHUT_WR)
        return process.pid, ray.get_runtime_context().get_node_id()

    def release(self, numbers: tuple[int, ...]) -> None:
        with self._starting:
            self._store.release(numbers)

    def write(self, child: int, data: bytes) -> None:
        with contextlib.suppress(OSError, KeyError):  # it is dead, and the reader is about to find out how
            self._children[child].socket.sendall(data)

    def read(self, child: int) -> bytes:
        """Return the child's next bytes, or none once it has closed its end."""
        one = self._children[child]
        try:
            data = one.socket.recv(wire.READ_BYTES)
        except OSError:
            return b""
        if data:
            one.watcher.note_alive()
        return data

    def wait(self, child: int) -> tuple[int, bool]:
        """Return its exit code, and whether the kernel ended it for want of memory. It is then forgotten."""
        one = self._children[child]
        code = one.process.wait()
        self._children.pop(child).socket.close()
        return code, not one.was_killed and one.watcher.explains(code)

    def kill(self, child: int) -> None:
        if one := self._children.get(child):
            one.was_killed |= one.process.poll() is None
            one.process.kill()

    def cancel(self, child: int) -> None:
        """Kill and forget a child whose start has not been answered, or keep it from starting."""
        with self._starting:
            if child not in self._children:
                self._cancelled.add(child)
                return
        self.kill(child)
        self.wait(child)
