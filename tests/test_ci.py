"""CI leaves a costly target out only if it has passed with the very same inputs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MARKED = "@pytest.mark." + "ray\n"  # in two parts, or this file would be an input of that target


@pytest.fixture
def checkout(tmp_path):
    for name, text in {"ninelives/cluster/relay.py": "", "tests/test_a.py": MARKED, "README.md": ""}.items():
        write(tmp_path / name, text)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci", ignore=shutil.ignore_patterns("passed"))
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def succeeds(checkout, action, *command):
    words = [checkout / ".ci/inputs", action, "test-ray", *command]
    return subprocess.run(words, capture_output=True).returncode == 0


def test_only_a_run_that_passes_is_recorded(checkout):
    assert not succeeds(checkout, "record", "false")
    assert not succeeds(checkout, "unchanged")
    assert succeeds(checkout, "record", "true")
    write(checkout / "README.md", "no input")
    assert succeeds(checkout, "unchanged")


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write(root / "ninelives/cluster/relay.py", "edited"),
        lambda root: write(root / "ninelives/cluster/new.py", ""),
        lambda root: (root / "ninelives/cluster/relay.py").unlink(),
        lambda root: write(root / "tests/test_b.py", MARKED),
        lambda root: shutil.rmtree(root / ".git"),
    ],
    ids=["an edit", "a new file", "a lost file", "a new test", "no repository"],
)
def test_a_record_does_not_outlive(checkout, change):
    assert succeeds(checkout, "record", "true")
    change(checkout)
    assert not succeeds(checkout, "unchanged")


def test_every_marker_that_the_main_run_of_ci_leaves_out_has_a_target_there():
    markers = re.search(r'(?m)^test-ci:.*\n.*-m "not \((.*)\)"', (ROOT / "Makefile").read_text())[1]
    targets = {f"test-{marker.replace('_build', '-builds')}" for marker in markers.split(" or ")}
    assert targets | {"test-ci"} == set(re.findall(r"\btest-[\w-]+", (ROOT / ".ci/run").read_text()))
