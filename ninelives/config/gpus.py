"""The NVIDIA GPUs of this machine, as the driver's own tool lists them. It does not initialise CUDA."""

import functools
import os
import shutil
import subprocess

import msgspec

QUERY_TIMEOUT_S = 30.0
_QUERY = ("--query-gpu=uuid,compute_cap,memory.total,driver_version,name", "--format=csv,noheader,nounits")


class Gpu(msgspec.Struct, frozen=True):
    name: str
    capability: int  # 90 for compute capability 9.0
    total_bytes: int  # 0 where the driver does not say
    driver: str


def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves. CUDA may number unlike GPUs otherwise."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    tool = shutil.which("nvidia-smi")
    gpus = _listed(tool) if tool and chosen != "" else {}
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
    try:
        done = subprocess.run(
            [tool, *_QUERY],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=QUERY_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [line.split(", ", 4) for line in done.stdout.decode(errors="replace").splitlines()]
    return {
        uuid: Gpu(name, _number(capability.replace(".", "")), _number(total) << 20, driver)
        for uuid, capability, total, driver, name in (row for row in rows if len(row) == 5)
    }


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
