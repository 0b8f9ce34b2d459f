"""A real Ray cluster of several nodes, all on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no route outward
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


class RayCluster:
    """Its head has no CPUs, so every rank runs on a node that can be removed."""

    def __init__(self, folder):
        self.nodes = {}
        self.address = None
        self._folder = folder
        self._started = []

    @property
    def environment(self):
        return QUIET | {"RAY_ADDRESS": self.address}

    def add_node(self, cpus=1, gpus="", **variables):
        """`gpus` is its CUDA_VISIBLE_DEVICES. Ray counts them without asking whether they exist."""
        head = [self.address] if self.address else []
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.faults.ray_node", self._folder, str(cpus), *head],
            cwd=Path(__file__).parents[2],
            env=os.environ | QUIET | {"CUDA_VISIBLE_DEVICES": gpus} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        node, self.address = process.stdout.readline().split()
        self.nodes[node] = process
        return node

    def processes(self):
        return [
            one for node in self.nodes.values() for one in psutil.Process(node.pid).children(recursive=True)
        ]

    def remove_node(self, node):
        """As a power cut would: nothing on it gets to say a word."""
        _end(self.nodes.pop(node))

    def close(self):
        for process in reversed(self._started):
            _end(process)


def end_family(parent):
    family = parent.children(recursive=True)
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                act(member)


def _end(process):
    with process:
        if process.poll() is None:
            end_family(psutil.Process(process.pid))
            process.kill()


@contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # a socket's path must be short
        cluster = RayCluster(folder)
        try:
            cluster.add_node(cpus=0)
            yield cluster
        finally:
            cluster.close()
