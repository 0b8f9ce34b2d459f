"""An LLM inference engine that no request can kill or wedge. These names are the whole public library."""

from importlib import import_module
from typing import TYPE_CHECKING

from ninelives.errors import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    OtherModel,
    RequestFailed,
    RequestQuarantined,
    StartupError,
    TenantThrottled,
    WeightsChanged,
)

__all__ = [
    "Choice",
    "Delta",
    "DeltaRecord",
    "Embeddings",
    "Engine",
    "EngineBusy",
    "EngineFailed",
    "InvalidRequest",
    "Logprob",
    "LoraAdapter",
    "NinelivesError",
    "OpenRequest",
    "Options",
    "OtherModel",
    "Ranked",
    "Ranking",
    "Rendered",
    "RequestFailed",
    "RequestQuarantined",
    "RequestRecord",
    "Result",
    "Scores",
    "StartupError",
    "Status",
    "Stream",
    "TenantThrottled",
    "Timings",
    "ToolCall",
    "Usage",
    "WeightsChanged",
]

if TYPE_CHECKING:
    from ninelives.engine import Engine
    from ninelives.lifecycle.adapters import LoraAdapter
    from ninelives.lifecycle.options import Options
    from ninelives.lifecycle.pooling_call import Embeddings, Ranked, Ranking, Scores
    from ninelives.lifecycle.record import DeltaRecord, RequestRecord
    from ninelives.lifecycle.results import (
        Choice,
        Delta,
        Logprob,
        OpenRequest,
        Rendered,
        Result,
        Timings,
        ToolCall,
        Usage,
    )
    from ninelives.lifecycle.stream import Stream
    from ninelives.observe.status import Status
else:
    _HOMES = {
        **dict.fromkeys(("Embeddings", "Ranked", "Ranking", "Scores"), "lifecycle.pooling_call"),
        "DeltaRecord": "lifecycle.record",
        "Engine": "engine",
        "LoraAdapter": "lifecycle.adapters",
        "Options": "lifecycle.options",
        "RequestRecord": "lifecycle.record",
        "Stream": "lifecycle.stream",
        "Status": "observe.status",
    }

    def __getattr__(name: str) -> object:
        """Import on first use: `--help` and the workers pass through here, and need none of the host."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'lifecycle.results')}"), name)

    def __dir__() -> list[str]:
        return __all__
