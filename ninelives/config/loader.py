"""`--model-loader-extra-config`: how many threads of each rank read weights ahead of the backend."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ninelives.config.findings import Findings

FLAG = "--model-loader-extra-config"
DEFAULT_LOAD_THREADS = 8
MAX_LOAD_THREADS = 256


class _Config(msgspec.Struct):
    enable_multithread_load: bool = False
    num_threads: Annotated[int, msgspec.Meta(ge=1, le=MAX_LOAD_THREADS)] = DEFAULT_LOAD_THREADS


def resolve_load_threads(values: Mapping[str, Any] | None, findings: Findings) -> int:
    if not values or (config := findings.read_keys(FLAG, values, _Config)) is None:
        return 0
    used = _Config.__struct_fields__ if config.enable_multithread_load else ["enable_multithread_load"]
    findings.note_idle_keys(FLAG, values.keys() - used)
    return config.num_threads if config.enable_multithread_load else 0
