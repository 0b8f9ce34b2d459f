"""The wheel is whole: it declares what it imports, and works from its own files, far from the checkout."""

import ast
import configparser
import os
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.servers import run_server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EMBEDDING = """
import asyncio, sys, ninelives

async def main():
    async with ninelives.Engine.open(sys.argv[1], warm_spare=False) as engine:
        reply = await engine.generate("Hello", max_tokens=3, ignore_eos=True)
        print(ninelives.__file__, reply.usage.completion_tokens)

asyncio.run(main())
"""


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The files of a wheel that was built from the source archive, as pip builds one."""
    folder = tmp_path_factory.mktemp("package")
    python("-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as source:
        source.extraction_filter = getattr(tarfile, "data_filter", None)
        source.extractall(folder)
    python(
        "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=folder / archive.name[: -len(".tar.gz")]
    )
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_whole_package_and_nothing_else(site):
    assert files_under(site / "ninelives") == files_under(ROOT / "ninelives")
    (info,) = set(site.iterdir()) - {site / "ninelives"}
    assert (info / "licenses" / "LICENSE").exists()


def imported_names(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                )
                yield from (name.partition(".")[0] for name in names)


def test_the_wheel_declares_each_library_that_it_imports(site):
    metadata = message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes())
    declared = {
        canonicalize_name(one.name)
        for one in map(Requirement, metadata.get_all("Requires-Dist"))
        if not one.marker or "dev" not in str(one.marker)
    }
    providers = {"flashinfer": ["flashinfer-python"]} | dict(packages_distributions())
    libraries = set(imported_names(site)) - {"ninelives", *sys.stdlib_module_names}
    assert "aiohttp" in libraries
    assert [name for name in libraries if not declared & set(map(canonicalize_name, providers[name]))] == []


def test_the_wheel_serves_embeds_and_simulates_outside_the_checkout(site, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, before = os.environ | {"PYTHONPATH": str(site)}, files_under(site)
    entry_points = configparser.ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    module, function = entry_points["console_scripts"]["ninelives"].split(":")
    script = f"import {module}; {module}.{function}()"
    assert "2 seeds, 0 with violations" in python("-c", script, "chaos", "sim", "--seeds", 2, env=env)
    assert python("-c", EMBEDDING, tiny, env=env) == f"{site / 'ninelives' / '__init__.py'} 3\n"
    with run_server(tiny, env=env) as server:
        assert {server.get(path)[0] for path in ("/docs", "/status", "/version")} == {200}
    assert files_under(site) == before
