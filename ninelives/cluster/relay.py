"""The Ray actor that starts one child on its node, and passes bytes to and from it."""

import contextlib
import socket
import subprocess

import ray

from ninelives.actors.child import child_environment, module_command, socket_arguments
from ninelives.gpu import oom, wire

THREADS = 4  # reading, writing and killing each block, and must not wait for one another


class Relay:
    """A worker dies with its relay, as it does with a local host. The relay dies with the driver."""

    def start(
        self, arguments: list[str], environment: dict[str, str], threads: int, stdin: bytes | None
    ) -> tuple[int, str]:
        """Return the child's pid and its node's id."""
        self._socket, theirs = socket.socketpair()
        self._oom, self._was_killed = oom.OomWatcher(), False
        own = {
            "NINELIVES_RANK_ADDRESS": ray.util.get_node_ip_address(),  # type: ignore[no-untyped-call]
            "OMP_NUM_THREADS": str(threads),
        }
        with theirs:
            is_worker, descriptor = stdin is None, theirs.fileno()
            self._process = subprocess.Popen(
                module_command(*arguments, *(socket_arguments(descriptor) if is_worker else ())),
                env=environment | child_environment() | own,
                stdin=subprocess.DEVNULL if is_worker else descriptor,
                stdout=None if is_worker else descriptor,
                pass_fds=[descriptor] if is_worker else [],
            )
        if stdin is not None:
            self.write(stdin)
            self._socket.shutdown(socket.SHUT_WR)
        return self._process.pid, ray.get_runtime_context().get_node_id()

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # it is dead, and the reader is about to find out how
            self._socket.sendall(data)

    def read(self) -> bytes:
        """Empty at the end."""
        try:
            data = self._socket.recv(wire.READ_BYTES)
        except OSError:
            return b""
        if data:
            self._oom.note_alive()
        return data

    def wait(self) -> tuple[int, bool]:
        """Return its exit code, and whether the kernel ended it for want of memory."""
        code = self._process.wait()
        return code, not self._was_killed and self._oom.explains(code)

    def kill(self) -> None:
        self._was_killed |= self._process.poll() is None
        self._process.kill()
