"""Pools that outlive their worker. Every worker asks for the same arrays in the same order."""

from collections.abc import Sequence

from ninelives.errors import InvariantError
from ninelives.gpu.vault import Deposit, Vault
from ninelives.kernels.batch import Array
from ninelives.kernels.segments import Mapper


class KeptPools:
    def __init__(self, mapper: Mapper, deposits: Sequence[Deposit]) -> None:
        """With no deposits, the pools are new."""
        self.is_inherited = bool(deposits)
        self._mapper = mapper
        self._deposits = list(deposits)
        self._taken = 0

    def allocate(self, size_bytes: int) -> Array:
        if self.is_inherited:
            segment = self._mapper.attach(*self._deposits[self._taken], is_writable=True)
        else:
            segment = self._mapper.create(max(size_bytes, 1))
            self._deposits.append(Deposit(segment.descriptor, len(segment.bytes)))
        self._taken += 1
        if len(segment.bytes) < size_bytes:
            raise InvariantError(f"a pool of {size_bytes} bytes was kept in {len(segment.bytes)}")
        return segment.bytes[:size_bytes]

    def deposit(self, vault: Vault) -> None:
        if self._deposits and not self.is_inherited:  # an encoder has none
            self._mapper.synchronize()
            vault.fill(self._deposits)
