"""Runs a command as a shell's foreground job, and watches every process that it starts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.faults.harness import is_gone


class Command:
    """`ninelives WORDS`. Unless the block raises, no process of it may be left at the end."""

    def __init__(self, *words, env=None, address_kib=None):
        command = [sys.executable, "-m", "ninelives", *map(str, words)]
        if address_kib:
            command = ["sh", "-c", f'ulimit -v {address_kib} && exec "$@"', "sh", *command]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (`__exit__` closes it)
        self.process = subprocess.Popen(
            command, stdout=self._log, stderr=self._log, env=os.environ | (env or {}), start_new_session=True
        )
        self.family = set()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.wait_for(lambda: all(map(is_gone, self.family)), timeout_s=20)
        finally:
            for one in (self.process, *self.family):
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            self.process.wait()
            self._log.close()

    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, condition, timeout_s=180):
        due = time.monotonic() + timeout_s
        while True:
            is_met = condition()
            if self.process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    self.family.update(psutil.Process(self.process.pid).children(recursive=True))
            if is_met:
                return
            assert time.monotonic() < due, (self.output(), self.family)
            time.sleep(0.1)

    def wait_running_for(self, condition):
        self.wait_for(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output()

    def wait(self):
        self.wait_for(lambda: self.process.poll() is not None)
        return self.process.returncode

    def signal(self, number):
        """To the whole job, as a terminal sends Ctrl-C."""
        os.killpg(self.process.pid, number)

    def sentence(self, levels=("info",)):
        """The last line, which must be one sentence with only such log lines before it."""
        *events, sentence = self.output().splitlines()
        assert all(line.startswith("{") and json.loads(line)["level"] in levels for line in events), events
        assert sentence.startswith("ninelives")
        assert sentence.endswith(".")
        assert ". " not in sentence
        return sentence
