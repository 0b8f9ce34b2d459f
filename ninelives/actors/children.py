"""What every child process is started with."""

import os
import sys
from pathlib import Path


def child_environment() -> dict[str, str]:
    """This process's environment and import path, so that a child runs the same code from any folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
