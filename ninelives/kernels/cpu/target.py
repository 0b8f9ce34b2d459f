"""The CPU to compile for, and the tile shapes that fit its registers."""

import os
import sys
from pathlib import Path
from typing import Literal

import msgspec
from llvmlite import binding

from ninelives.errors import StartupError

TARGET_VARIABLE = "NINELIVES_KERNEL_TARGET"  # tells the compiling process its target
AMX_VARIABLE = "NINELIVES_AMX"


class Tiles(msgspec.Struct, frozen=True):
    lanes: int  # fp32 values in a vector
    matmul_rows: int  # by two vectors
    attention_rows: int
    attention_vectors: int
    has_pairs: bool = False  # one instruction multiplies two bf16 inputs, as fast as one in fp32
    has_amx: bool = False  # those products run on tile registers
    has_int16: bool = False  # with no such pairs, one instruction does that for two 16-bit integers
    prefers_one_stream: bool = False  # a core reads memory faster in one stream than in several side by side


AVX512 = Tiles(lanes=16, matmul_rows=12, attention_rows=6, attention_vectors=4)  # 24 sums in 32 registers
ZEN = msgspec.structs.replace(AVX512, has_pairs=True)
ZEN5 = msgspec.structs.replace(ZEN, prefers_one_stream=True)
AMX = msgspec.structs.replace(ZEN, has_amx=True)
NEON = Tiles(lanes=8, matmul_rows=6, attention_rows=6, attention_vectors=2)  # 12 sums in 16 register pairs
AVX2 = msgspec.structs.replace(NEON, has_int16=True)  # 12 sums in 16 registers


class Target(msgspec.Struct, frozen=True):
    triple: str
    cpu: str
    features: str
    amx: str = ""  # the value of AMX_VARIABLE

    @property
    def is_emulated(self) -> bool:
        """The bf16 instructions are spelled in plain ones, so that any CPU can test the code around them."""
        return self.amx == "emulate"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def dot(self) -> Literal["madd", "vnni", "sdot", "plain"]:
        """What multiplies bytes. Under `madd` their products are summed in 16 bits."""
        features = set(self.features.split(","))
        if self.is_emulated or self.is_arm:
            return "sdot" if "+dotprod" in features and not self.is_emulated else "plain"
        return "vnni" if ("+avx512vnni" if "+avx512f" in features else "+avxvnni") in features else "madd"

    @property
    def int8_input_bits(self) -> int:
        """Two products of full bytes would saturate 16 bits, so `madd` widens both sides first."""
        return 16 if self.dot == "madd" else 8

    @property
    def tiles(self) -> Tiles:
        if self.is_emulated:
            return AMX
        if self.is_arm:
            return NEON
        features = set(self.features.split(","))
        if not self.triple.startswith("x86_64") or not {"+avx2", "+fma", "+f16c"} <= features:
            raise StartupError("The cpu kernels need AVX2, FMA and F16C, or NEON; use --kernels reference.")
        if self.amx == "1":
            if not {"+amx-tile", "+amx-bf16", "+avx512bf16"} <= features:
                raise StartupError(f"{AMX_VARIABLE} is 1, but this CPU has no AMX for bf16; unset it.")
            return AMX
        if self.cpu.startswith("znver") and {"+avx512f", "+avx512bf16"} <= features:
            return ZEN if self.cpu == "znver4" else ZEN5
        return AVX512 if "+avx512f" in features else AVX2

    def machine(self) -> binding.TargetMachine:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        return binding.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, codemodel="jitdefault", jit=True
        )


def _host_features() -> str:
    """LLVM may not list NEON's dot product, which Linux calls asimddp and all of Apple's chips have."""
    features, listing = binding.get_host_cpu_features(), Path("/proc/cpuinfo")
    if Target(binding.get_process_triple(), "", "").is_arm:
        features["dotprod"] = sys.platform == "darwin" or (
            listing.exists() and "asimddp" in listing.read_text()
        )
    return str(features.flatten())


def host_target() -> Target:
    """This machine, unless Numba's own variables describe a lesser one."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES") or _host_features()
    return Target(binding.get_process_triple(), cpu, features, os.environ.get(AMX_VARIABLE, ""))
