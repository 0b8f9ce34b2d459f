"""Checks a command as far as that goes without running it."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from itertools import dropwhile
from unittest.mock import patch

from ninelives.cli.command_line import read_command_line
from ninelives.cli.main import make_parser
from tests.manual.pages import ROOT, read


class _Parsed(Exception):
    pass


def check_command(command):
    """Raises if it names a flag, a value, a target, a script, a file or an extra that is not there."""
    match list(dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(command.removesuffix("&")))):
        case ["ninelives", *words]:
            arguments = make_parser(words[:1]).parse_args(words)
            if words[0] in ("serve", "plan"):
                read_command_line(arguments)
        case ["make", *words]:
            _check_make(words)
        case ["python", "-m", module, *words] if module.startswith("benchmarks."):
            path = module.replace(".", "/")
            _check_script(f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py", words)
        case ["python", script, *words] if script.startswith("benchmarks/"):
            _check_script(script, words)
        case ["pip", "install", *_]:
            extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
            for named in re.findall(r"\[([\w,]+)\]", command):
                assert set(named.split(",")) <= extras.keys()


def _check_make(words):
    command, env = ["make", "--dry-run", *words], {"PATH": os.environ["PATH"]}  # without the ARGS of this run
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    recipes = done.stdout.replace("\\\n", "")
    for recipe in re.findall(r"(?m)(?:\bpython3? -m benchmarks\.|/bin/ninelives ).*", recipes):
        check_command(re.sub(r"^/bin/|(?<=^python)3", "", recipe))


def _check_script(script, words):
    """Run it until its own parser has taken the words."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments, **options):
        parse(*arguments, **options)
        raise _Parsed

    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        patch.object(sys, "argv", [script, *words]),
        patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]),
    ):
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except _Parsed:
            return
    raise AssertionError(f"{script} never read its arguments")
