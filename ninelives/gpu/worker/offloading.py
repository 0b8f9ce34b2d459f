"""Copies kept weights from a device to the host's memory, and back. Both lie in vaults."""

import os
from collections.abc import Sequence

from ninelives import machine
from ninelives.config.memory import format_bytes
from ninelives.errors import StartupError
from ninelives.gpu.vault import Deposit, Vault
from ninelives.kernels.segments import HostMapper, Mapper


def offload(weights: Vault, offloaded: Vault, device: Mapper) -> None:
    """Copy the weights to the host, unless another replica has. Raises StartupError."""
    with weights.locked() as deposits, offloaded.locked() as copies:
        if not copies:
            size_bytes = sum(one.size_bytes for one in deposits)
            free_bytes = machine.available_bytes()
            if size_bytes > free_bytes:
                raise StartupError(
                    f"The host has {format_bytes(free_bytes)} available, and the weights that leave the GPU "
                    f"take {format_bytes(size_bytes)}; free some, or drop them with a sleep at level 2."
                )
            _copy(deposits, device, HostMapper(), offloaded, device)
        _close([*deposits, *copies])


def restore(weights: Vault, offloaded: Vault, device: Mapper) -> None:
    """Fill an empty vault of weights, if there is a copy."""
    with weights.locked() as deposits, offloaded.locked() as copies:
        if copies and not deposits:
            _copy(copies, HostMapper(), device, weights, device)
        _close([*deposits, *copies])


def _copy(deposits: Sequence[Deposit], source: Mapper, target: Mapper, vault: Vault, device: Mapper) -> None:
    """The first deposit is the journal, which is in the host's memory either way."""
    journal, *rest = deposits
    copies = []
    for deposit in rest:
        copy = target.create(deposit.size_bytes)
        original = source.attach(*deposit, is_writable=False)
        device.copy(copy.bytes[: deposit.size_bytes], original.bytes)
        target.protect(copy)
        copies.append(Deposit(copy.descriptor, len(copy.bytes)))
    vault.fill([journal, *copies])
    _close(copies)


def _close(deposits: Sequence[Deposit]) -> None:
    for deposit in deposits:
        os.close(deposit.descriptor)
