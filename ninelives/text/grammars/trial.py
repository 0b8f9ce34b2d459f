"""What the host and a grammar helper say to each other."""

import struct
from typing import Literal

import msgspec

HEADER = struct.Struct("<I")
MAX_COMPILE_S = 0.5  # of processor time; a worker's step must wait for the same work
MAX_MEMORY_BYTES = 512 << 20


class Trial(msgspec.Struct, frozen=True):
    recipe: str
    cpu_s: float


class Verdict(msgspec.Struct, frozen=True):
    outcome: Literal["good", "bad", "slow", "disturbed"]
    reason: str = ""
