"""An LLM inference engine that no request can kill or wedge. These names are the whole public library."""

from ninelives.engine import Engine
from ninelives.errors import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    RequestFailed,
    RequestQuarantined,
    StartupError,
)
from ninelives.lifecycle.results import Choice, Delta, Logprob, Result, Usage
from ninelives.lifecycle.stream import Stream
from ninelives.observe.status import Status

__all__ = [
    "Choice",
    "Delta",
    "Engine",
    "EngineBusy",
    "EngineFailed",
    "InvalidRequest",
    "Logprob",
    "NinelivesError",
    "RequestFailed",
    "RequestQuarantined",
    "Result",
    "StartupError",
    "Status",
    "Stream",
    "Usage",
]
