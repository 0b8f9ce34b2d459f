"""An LLM inference engine that no request can kill or wedge. These names are the whole public library."""

from importlib import import_module
from typing import TYPE_CHECKING

from ninelives.errors import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    RequestFailed,
    RequestQuarantined,
    StartupError,
    TenantThrottled,
)

__all__ = [
    "Choice",
    "Delta",
    "Engine",
    "EngineBusy",
    "EngineFailed",
    "InvalidRequest",
    "Logprob",
    "NinelivesError",
    "OpenRequest",
    "Options",
    "Rendered",
    "RequestFailed",
    "RequestQuarantined",
    "Result",
    "StartupError",
    "Status",
    "Stream",
    "TenantThrottled",
    "Timings",
    "ToolCall",
    "Usage",
]

if TYPE_CHECKING:
    from ninelives.engine import Engine
    from ninelives.lifecycle.options import Options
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
        "Engine": "engine",
        "Options": "lifecycle.options",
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
