"""Finds the kernels' machine code in the user's cache, has it compiled if need be, and loads it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llvmlite
import msgspec
from llvmlite import binding

from ninelives import machine
from ninelives.actors.child import child_environment, module_command
from ninelives.errors import StartupError, last_line
from ninelives.kernels.cpu.encoding import ENTRY
from ninelives.kernels.cpu.target import AMX_VARIABLE, TARGET_VARIABLE, Target, host_target

_SOURCES = Path(__file__).parents[2]
_SHARED_SOURCES = (  # the files outside `native` whose constants are compiled in
    "kernels/checksums.py", "kernels/draw.py", "kernels/integer_inputs.py", "kernels/projections.py",
    "kernels/cpu/encoding.py", "kernels/cpu/target.py", "weights/quantised.py",
)  # fmt: skip
_COMPILER = "ninelives.kernels.cpu.native.build"
_TILE_PERMISSION = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
_SEAL_BYTES = hashlib.sha256().digest_size
_TURN_TIMEOUT_S = 240.0


class Library:
    def __init__(self, target: Target) -> None:
        self.tiles, self.int8_input_bits = target.tiles, target.int8_input_bits
        if self.tiles.has_amx and not target.is_emulated:
            _ask_for_tiles()
        code = cached_code(target)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(self._engine.get_function_address(ENTRY))


def _ask_for_tiles() -> None:
    """Linux lets a process use the tile registers only once it has asked."""
    if sys.platform != "linux" or ctypes.CDLL(None).syscall(*map(ctypes.c_long, _TILE_PERMISSION)):
        raise StartupError(f"The system does not grant the use of AMX; unset {AMX_VARIABLE}.")


@functools.cache
def _load(target: Target) -> Library:
    return Library(target)


def host_library() -> Library:
    return _load(host_target())


def cache_path(target: Target) -> Path:
    """A name that changes with the CPU, the compiler and every kernel source."""
    key = hashlib.sha256(repr((target, llvmlite.__version__, importlib.metadata.version("numba"))).encode())
    shared = [_SOURCES / name for name in _SHARED_SOURCES]
    for source in [*shared, *sorted((_SOURCES / "kernels/cpu/native").glob("*.py"))]:
        key.update(hashlib.sha256(source.read_bytes()).digest())
    return machine.cache_folder() / "kernels" / f"{target.cpu}-{key.hexdigest()[:32]}.bin"


def cached_code(target: Target) -> bytes:
    """Return the object file. A cache that is damaged or cannot be written only costs a compile."""
    try:
        path = cache_path(target)
    except RuntimeError:  # a user with no home folder
        return compile_code(target)
    if code := _read(path):
        return code
    with _turn_to_compile(path):
        return _read(path) or _write(path, compile_code(target))


@contextlib.contextmanager
def _turn_to_compile(path: Path) -> Iterator[None]:
    """Ranks, spares and replicas start together, and one compile serves them all."""
    from filelock import FileLock  # a warm start does without its import

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # which a timeout is too
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_TURN_TIMEOUT_S))
        yield


def _read(path: Path) -> bytes | None:
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    seal, code = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
    return code if seal == hashlib.sha256(code).digest() else None


def _write(path: Path, code: bytes) -> bytes:
    machine.write_cached(path, hashlib.sha256(code).digest() + code)
    return code


def compile_code(target: Target, form: str = "object") -> bytes:
    """Compile to an "object" or to "assembly", in a child so that the compiler's memory goes with it."""
    environment = {
        name: value for name, value in child_environment().items() if not name.startswith("NUMBA_")
    }
    environment |= {
        TARGET_VARIABLE: msgspec.json.encode(target).decode(),
        "NUMBA_OPT": "0",  # the whole program is optimised once, for the target
    }
    if target.triple.partition("-")[0] == binding.get_process_triple().partition("-")[0]:
        # Numba also compiles each kernel for itself, and fails on an instruction that its CPU lacks.
        environment |= {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
    command = module_command(_COMPILER, form)
    with tempfile.NamedTemporaryFile() as output:
        done = subprocess.run(
            [*command, output.name], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            reason = last_line(done.stderr) or f"exit status {done.returncode}"
            raise StartupError(f"The cpu kernels did not compile ({reason}); use --kernels reference.")
        return output.read()
