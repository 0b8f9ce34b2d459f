"""The messages between the host and a grammar sandbox."""

import struct
from typing import Literal

import msgspec

HEADER = struct.Struct("<I")
MAX_MEMORY_BYTES = 512 << 20


class CheckRequest(msgspec.Struct, frozen=True):
    spec: str
    cpu_s: float


class CheckResult(msgspec.Struct, frozen=True):
    outcome: Literal["valid", "invalid", "timeout", "killed"]
    reason: str = ""
    compile_s: float = 0.0  # of processor time, which a worker spends again on each choice
