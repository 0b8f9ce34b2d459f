"""Replicas on a CPU share each rank's vault of weights, and their ranks reach its lock in any order."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from ninelives.gpu.vault import VARIABLE, Deposit, Vault, Vaults
from ninelives.gpu.worker import peers
from ninelives.gpu.worker.setup import set_up
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny import write_tiny


def test_no_rank_waits_for_its_peers_while_it_holds_a_vault(tmp_path, monkeypatch):
    held, locked, locks_at_collectives = [], Vault.locked, []

    @contextmanager
    def noting(vault):
        with locked(vault) as deposits:
            held.append(vault)
            yield deposits
            held.pop()

    monkeypatch.setattr(Vault, "locked", noting)
    monkeypatch.setattr(peers, "_exchange", lambda parts, part: locks_at_collectives.append(len(held)))
    monkeypatch.setattr(peers.torch, "set_num_threads", lambda count: None)
    spec = worker_spec(write_tiny(tmp_path), "cpu", device=DeviceSpec(outlives=True, max_leases=4))
    with closing(Vault()) as weights, closing(Vault()) as pools:
        for origin in ("kept", "inherited"):
            descriptors = map(os.dup, Vaults(weights, pools).descriptors)
            monkeypatch.setenv(VARIABLE, " ".join(map(str, descriptors)))
            assert set_up(replace(spec, ranks=2), lambda done, total: None).memory == origin
    assert locks_at_collectives == [0, 0]


def test_only_an_empty_vault_is_locked():
    def is_locked():
        take = f"import fcntl; fcntl.lockf({vault.descriptors[0]}, fcntl.LOCK_EX | fcntl.LOCK_NB)"
        other = subprocess.run([sys.executable, "-Ic", take], pass_fds=vault.descriptors, capture_output=True)
        return b"BlockingIOError" in other.stderr

    with closing(Vault()) as vault, Path(os.devnull).open() as memory:
        with vault.locked() as deposits:
            assert (deposits, is_locked()) == ([], True)
            vault.fill([Deposit(memory.fileno(), 7)])
        with vault.locked() as (deposit,):
            assert (deposit.size_bytes, is_locked()) == (7, False)
            os.close(deposit.descriptor)
