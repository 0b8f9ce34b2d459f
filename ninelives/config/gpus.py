"""The NVIDIA GPUs of this machine, as CUDA numbers them. This process does not initialise CUDA."""

import functools
import os
import shutil
import subprocess

import msgspec

from ninelives.actors.child import child_environment, module_command

QUERY_TIMEOUT_S = 30.0
_QUERY = ("--query-gpu=uuid,compute_cap,memory.total,driver_version,name", "--format=csv,noheader,nounits")


class Gpu(msgspec.Struct, frozen=True):
    name: str
    capability: int  # 90 for compute capability 9.0
    total_bytes: int  # 0 where the driver does not say
    driver: str


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves, in CUDA's order.

    nvidia-smi lists GPUs by their place on the bus, and CUDA by default puts the fastest first. Only CUDA
    knows which that is, so it is asked where the GPUs differ.
    """
    chosen, order = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    tool = shutil.which("nvidia-smi")
    gpus = _listed(tool) if tool and chosen != "" else {}
    if len(set(gpus.values())) > 1 and order != "PCI_BUS_ID" and (shown := _shown_by_cuda(tool, chosen)):
        driver = next(iter(gpus.values())).driver
        return [Gpu(*device, driver) for device in shown]
    if chosen is None or not gpus:
        return list(gpus.values())
    visible, uuids = [], list(gpus)
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):  # a slice of some GPU, whose size only CUDA tells
            return [msgspec.structs.replace(gpus[uuids[0]], total_bytes=0)]
        matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if entry.isdecimal():
            matches = uuids[int(entry) :][:1]
        if len(matches) != 1:  # CUDA, too, stops at the first entry that names no GPU
            break
        visible.append(gpus[matches[0]])
    return visible


@functools.cache
def _listed(tool: str) -> dict[str, Gpu]:
    rows = [line.split(", ", 4) for line in _output([tool, *_QUERY]).decode(errors="replace").splitlines()]
    return {
        uuid: Gpu(name, _number(capability.replace(".", "")), _number(total) << 20, driver)
        for uuid, capability, total, driver, name in (row for row in rows if len(row) == 5)
    }


@functools.cache
def _shown_by_cuda(tool: str, chosen: str | None) -> list[tuple[str, int, int]]:
    """The arguments only key the cache. Where CUDA cannot start, the self-check will say why."""
    try:
        output = _output(module_command("ninelives.config.cuda_devices"))
        return msgspec.json.decode(output, type=list[tuple[str, int, int]])
    except msgspec.DecodeError:
        return []


def _output(command: list[str]) -> bytes:
    """Return what the command prints, or nothing if it fails."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=child_environment(),
            timeout=QUERY_TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
