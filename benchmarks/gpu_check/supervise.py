"""Runs a stage in child processes. One that a check has spoilt or crashed is replaced for the next check."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.report import Finding

STAGE_MODULE = "benchmarks.gpu_check.stage"


def run_stage(stage: str, options: Options, due: float, show: Callable[[Finding], None]) -> None:
    """Show one finding for each of the stage's checks, whatever befalls it."""
    log, names, done = Path(options.folder, f"{stage}.log"), ["start"], 0
    log.write_bytes(b"")
    while done < len(names):
        before = done
        with _child(stage, done, options, log) as child:
            for message in _messages(child, due):
                if isinstance(message, list):
                    names = message
                else:
                    show(message)
                    done += 1
            if time.monotonic() >= due:
                for name in names[done:]:
                    show(Finding(stage, name, "unfinished", "the time ran out"))
                return
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(due - time.monotonic())
            if done < len(names) and (child.returncode or done == before):
                show(Finding(stage, names[done], "failed", f"its process ended with {child.returncode}"))
                done += 1


@contextlib.contextmanager
def _child(stage: str, first: int, options: Options, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", STAGE_MODULE, stage, str(first), msgspec.json.encode(options).decode()]
    # Its own cache, so that every check really runs, and no profile taken beside other stages is kept.
    environment = os.environ | (
        {"NINELIVES_CACHE_DIR": str(options.place("cache"))} if options.has_gpu else {}
    )
    with (
        log.open("ab") as errors,
        subprocess.Popen(
            [*command, str(os.getpid())],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            process_group=0,
        ) as child,
    ):
        try:
            yield child
        finally:
            if child.poll() is None:  # servers, workers and self-checks die with it
                os.killpg(child.pid, signal.SIGKILL)


def _messages(child: subprocess.Popen[bytes], due: float) -> Iterator[list[str] | Finding]:
    """The names of all the checks come first, and then a finding for each."""
    rest = b""
    while select.select([child.stdout], [], [], max(due - time.monotonic(), 0))[0]:
        if not (data := os.read(child.stdout.fileno(), 1 << 16)):
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from (msgspec.json.decode(one, type=list[str] | Finding) for one in lines)
