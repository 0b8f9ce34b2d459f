"""A command never loads torch, and reads every model as a process with torch does."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.models.test_parity import TINY
from tests.support.published import QWEN_FILES
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

READING = """
from pathlib import Path
from ninelives.config.files import read_model

def read(folders):
    return repr([read_model(Path(folder)) for folder in folders])
"""
HIDING = "import sys; from ninelives.cli.torchless import hide_torch; hide_torch()"


def test_a_server_has_not_loaded_torch(tiny):
    def has_torch(pid):
        return any("libtorch" in one.path for one in psutil.Process(pid).memory_maps())

    with run_server(tiny, "--kernels", "reference") as server:
        assert (has_torch(server.process.pid), has_torch(server.status()["workers"][0]["pid"])) == (
            False,
            True,
        )


def test_every_config_reads_the_same_without_torch(tmp_path):
    """The tiny models, and the published ones if they are here."""
    folders = [write_tiny(tmp_path / name, kind, **options) for name, (kind, options) in TINY.items()]
    for short in ("half", "float"):
        folders.append(write_tiny(tmp_path / short))
        config = folders[-1] / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": short}))
    for published in QWEN_FILES.glob("*.config.json"):
        folders.append(tmp_path / published.name)
        folders[-1].mkdir()
        shutil.copy(published, folders[-1] / "config.json")
    command = [sys.executable, "-c", f"{HIDING}{READING}print(read(sys.argv[1:]))", *folders]
    exec(READING, here := {})
    assert subprocess.run(command, capture_output=True, text=True).stdout == here["read"](folders) + "\n"
