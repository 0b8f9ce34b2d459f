"""What the host and a grammar helper say to each other."""

import struct
from typing import Literal

import msgspec

HEADER = struct.Struct("<I")
MAX_MEMORY_BYTES = 512 << 20


class Trial(msgspec.Struct, frozen=True):
    recipe: str
    cpu_s: float


class Verdict(msgspec.Struct, frozen=True):
    outcome: Literal["good", "bad", "slow", "disturbed"]
    reason: str = ""
    compile_s: float = 0.0  # of processor time, which a worker spends again on each choice
