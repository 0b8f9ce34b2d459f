"""Holds whichever process of a command reaches a chosen moment, so that a signal finds it exactly there."""

import os
import sys
import time
from pathlib import Path

# For each moment, the end of the name of a module or a file that is first run or opened then.
MOMENTS = {
    "first import": "/msgspec/__init__.py",
    "log's import": "/structlog/__init__.py",
    "server's import": "/aiohttp/__init__.py",
    "tokenizer's import": "-packages/transformers/__init__.py",
    "compile": "/cpu/native/build.py",
    "self-check": "/selfcheck/runner.py",
    "weights": "/model.safetensors",
}


def holding_at(folder, *moments):
    """The environment for a command. A file named as the moment appears in `folder` once it is reached."""
    (folder / "sitecustomize.py").write_text(
        f"import {__name__}; {__name__}.hold({str(folder)!r}, {moments})\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}


def hold(folder, moments):
    def hear(event, arguments):
        if event == "exec" or (event == "open" and not str(arguments[0]).endswith(".py")):
            name = str(getattr(arguments[0], "co_filename", arguments[0]))
            for moment in moments:
                if name.endswith(MOMENTS[moment]):
                    Path(folder, moment).touch()
                    for _ in range(36_000):  # a signal that another thread takes does not end a sleep
                        time.sleep(0.1)

    sys.addaudithook(hear)
