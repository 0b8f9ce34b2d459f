"""Threads and memory follow what the process is allowed."""

import os
import threading

import pytest

from ninelives import machine
from ninelives.kernels.cpu.backend import CpuKernels

V1 = "4:cpu,cpuacct:/pod\n3:memory:/pod"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return write


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "200000", "cpu/pod/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_quota(cgroups, membership, files, expected):
    cgroups(membership, files)
    assert machine.thread_count() == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("64", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_can_only_lower_the_count(cgroups, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert machine.thread_count() == expected


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/", "memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_memory_follows_the_limit(cgroups, membership, file):
    cgroups(membership, {file: "4096"})
    assert machine.available_bytes() == 4096


def test_threads_end_with_their_backend():
    before = set(threading.enumerate())
    kernels = CpuKernels(threads=4)
    started = set(threading.enumerate()) - before
    del kernels
    for thread in started:
        thread.join(60)
    assert [thread.is_alive() for thread in started] == [False] * 3
