"""The cache of machine code, and the instruction sets that the kernels are built for."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import grimp
import pytest
from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.kernels.cpu import library
from ninelives.kernels.cpu.target import AMX, AVX2, AVX512, NEON, ZEN, ZEN5, Target, host_target

HASWELL = Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
SKYLAKE = replace(HASWELL, cpu="skylake-avx512", features=HASWELL.features + ",+avx512f")
ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
CODE = b"machine code"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of targets that a stand-in compiler was asked for."""
    asked = []
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "compile_code", lambda target: asked.append(target) or CODE)
    return asked


def test_code_is_compiled_once_for_each_cpu(compiles):
    assert [library.cached_code(target) for target in (HASWELL, ARM, HASWELL, ARM)] == [CODE] * 4
    assert compiles == [HASWELL, ARM]
    assert library.cache_path(HASWELL) != library.cache_path(replace(HASWELL, features=SKYLAKE.features))


def test_an_edit_of_a_kernel_or_of_a_module_that_it_imports_changes_the_key(tmp_path, monkeypatch):
    before, copy = library.cache_path(HASWELL), tmp_path / "ninelives"
    shutil.copytree(library._SOURCES, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(library, "_SOURCES", copy)
    assert library.cache_path(HASWELL) == before
    graph = grimp.build_graph("ninelives", cache_dir=None)
    kernels = graph.find_children("ninelives.kernels.cpu.native")
    imported = {module for kernel in kernels for module in graph.find_modules_directly_imported_by(kernel)}
    assert "ninelives.weights.quantised" in imported
    for module in kernels | imported:
        (tmp_path / f"{module.replace('.', '/')}.py").write_text("edited")
        assert before != (before := library.cache_path(HASWELL)), module


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_is_rebuilt(compiles, damage):
    library.cached_code(HASWELL)
    path = library.cache_path(HASWELL)
    path.write_bytes(damage(path.read_bytes()))
    assert library.cached_code(HASWELL) == library.cached_code(HASWELL) == CODE
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_is_done_without(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert library.cached_code(HASWELL) == CODE


def test_first_starts_that_race_compile_once(compiles, monkeypatch):
    all_missed, turn = Barrier(4, timeout=60), library._turn_to_compile
    monkeypatch.setattr(library, "_turn_to_compile", lambda path: (all_missed.wait(), turn(path))[1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(library.cached_code, [HASWELL] * 4)) == [CODE] * 4
    assert compiles == [HASWELL]


def test_a_start_does_not_wait_for_ever_on_a_frozen_one(compiles, monkeypatch):
    monkeypatch.setattr(library, "_TURN_TIMEOUT_S", 0.05)
    with ThreadPoolExecutor(1) as pool, library._turn_to_compile(library.cache_path(HASWELL)):
        assert pool.submit(library.cached_code, HASWELL).result(timeout=60) == CODE


def test_tiles_follow_the_instruction_set():
    assert (SKYLAKE.tiles, HASWELL.tiles) == (AVX512, AVX2)
    assert ARM.tiles is NEON
    with_bf16 = replace(SKYLAKE, features=SKYLAKE.features + ",+avx512bf16")
    assert (with_bf16.tiles, replace(with_bf16, cpu="znver4").tiles) == (AVX512, ZEN)
    assert replace(with_bf16, cpu="znver5").tiles == ZEN5
    with pytest.raises(StartupError, match="use --kernels reference"):
        library.Library(replace(HASWELL, features="+avx,-avx2"))


def test_the_integer_product_follows_the_instruction_set():
    targets = {
        "madd": [HASWELL, SKYLAKE],
        "vnni": [
            replace(HASWELL, features="+avx2,+avxvnni"),
            replace(SKYLAKE, features="+avx512f,+avx512vnni"),
        ],
        "sdot": [replace(ARM, features="+neon,+dotprod")],
        "plain": [ARM, replace(HASWELL, amx="emulate")],
    }
    for dot, own in targets.items():
        assert {target.dot for target in own} == {dot}


def test_a_failed_compile_is_one_sentence():
    with pytest.raises(StartupError, match=r"did not compile \(.*need AVX2"):
        library.compile_code(replace(HASWELL, features="+sse2"))


@pytest.mark.cpu_build
def test_the_kernels_compile_to_neon():
    assembly = library.compile_code(replace(ARM, features="+neon,+dotprod"), "assembly").decode()
    assert re.search(r"sdot\s+v\d+\.4s", assembly)
    assert re.search(r"tbl\s+v\d+\.16b", assembly)
    blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
    tiles = [
        block for block in blocks if "prfm" in block and len(re.findall(r"fmla\s+v\d+\.4s", block)) == 24
    ]
    assert len(tiles) >= 9  # the tallest tile of three kernels in three dtypes


def run_kernel_tests(files, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
    command += [Path(__file__).parent / file for file in files]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.cpu_build
def test_the_kernels_are_right_on_the_plainest_cpu_of_this_architecture():
    plainest = HASWELL if host_target().triple.startswith("x86_64") else ARM
    files = ["test_against_reference.py", "test_attention.py", "test_encoders.py"]
    files += ["test_integer_products.py", "../gpu/worker/test_invariance.py"]
    run_kernel_tests(files, NUMBA_CPU_NAME=plainest.cpu, NUMBA_CPU_FEATURES=plainest.features)
    assert library.cache_path(replace(plainest, triple=host_target().triple)).exists()


def test_amx_is_used_only_when_asked_for_and_present():
    sapphire = replace(SKYLAKE, features=SKYLAKE.features + ",+avx512bf16,+amx-tile,+amx-bf16")
    assert (sapphire.tiles, replace(sapphire, amx="1").tiles) == (AVX512, AMX)
    with pytest.raises(StartupError, match="has no AMX"):
        library.Library(replace(SKYLAKE, amx="1"))


@pytest.mark.cpu_build
def test_the_kernels_compile_to_amx():
    features = SKYLAKE.features + ",+avx512bf16,+amx-tile,+amx-bf16,+avx512bw,+avx512vnni"
    assembly = library.compile_code(
        replace(SKYLAKE, cpu="sapphirerapids", features=features, amx="1"), "assembly"
    )
    products = re.findall(r"tdpbf16ps\s+%tmm(\d), %tmm(\d), %tmm(\d)", assembly.decode())
    assert {"".join(tiles) for tiles in products} == {"640", "741", "652", "753"}
    assert b"ldtilecfg" in assembly
    assert re.search(rb"vpdpbusd.*%zmm", assembly)


@pytest.mark.cpu_build
def test_the_kernels_are_right_with_the_bf16_instructions_emulated():
    run_kernel_tests(
        ["test_against_reference.py", "test_attention.py", "test_encoders.py", "test_integer_products.py"],
        NINELIVES_AMX="emulate",
    )
