"""How a supervisor reports an exception without leaking what the actor was working on."""

import traceback
from pathlib import PurePath

from ninelives.errors import NinelivesError


def describe(error: BaseException) -> str:
    """Name the exception and where it arose. Only our own messages are known to hold no user's text."""
    frames = reversed(traceback.extract_tb(error.__traceback__)[-4:])
    trail = " < ".join(f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in frames)
    message = f": {error}" if isinstance(error, NinelivesError) else ""
    return f"{type(error).__name__}{message} ({trail})"
