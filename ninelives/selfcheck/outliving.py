"""Tries memory that outlives a worker: a real process fills some and is killed, and another reads it.

As `python -m ninelives.selfcheck.outliving PARENT_PID`, it is the process that is killed.
"""

import os
import signal
import subprocess
import sys

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from ninelives.actors.child import child_environment, die_with, module_command
from ninelives.errors import last_line
from ninelives.gpu.vault import Deposit, Vault, Vaults
from ninelives.kernels import open_mapper
from ninelives.kernels.compare import Disagreement
from ninelives.specs.worker import WorkerSpec

SIZE_BYTES = 1 << 20
TIMEOUT_S = 120.0


def check_outliving(spec: WorkerSpec) -> None:
    """Raises whatever the driver does, or Disagreement."""
    vaults = Vaults(Vault(), Vault())
    done = subprocess.run(
        module_command(__name__, str(os.getpid())),
        input=msgspec.json.encode(replace(spec, vocabulary=b"")),
        env=child_environment() | vaults.environment,
        pass_fds=vaults.descriptors,
        stderr=subprocess.PIPE,
        timeout=TIMEOUT_S,
        check=False,
    )
    if done.returncode != -signal.SIGKILL:
        raise Disagreement(f"a process could not share its memory ({last_line(done.stderr)})")
    mapper = open_mapper(spec)
    for vault, is_writable in ((vaults.weights, False), (vaults.pools, True)):
        with vault.locked() as (deposit,):
            found = torch.as_tensor(mapper.attach(*deposit, is_writable=is_writable).bytes)[:SIZE_BYTES]
        vault.close()
        if not torch.equal(found.cpu(), _pattern()):
            raise Disagreement("memory changed when the process that had filled it was killed")
    if found.fill_(1).sum().item() != SIZE_BYTES:
        raise Disagreement("memory that a killed process had left could not be written")


def _pattern() -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=SIZE_BYTES, dtype=np.uint8))


def _fill_and_die(spec: WorkerSpec, vaults: Vaults) -> None:
    mapper = open_mapper(spec)
    for vault in (vaults.weights, vaults.pools):
        segment = mapper.create(SIZE_BYTES)
        torch.as_tensor(segment.bytes)[:SIZE_BYTES].copy_(_pattern())
        mapper.synchronize()
        if vault is vaults.weights:
            mapper.protect(segment)
        vault.fill([Deposit(segment.descriptor, len(segment.bytes))])
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__" and (inherited := Vaults.inherit()):
    die_with(int(sys.argv[1]))
    _fill_and_die(msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerSpec), inherited)
