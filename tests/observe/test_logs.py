"""What the log says, where it goes, and that no text can forge a line of it."""

import json
import logging
import os
import pty
import re
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ninelives.observe import console, monitoring
from ninelives.observe.log import Event
from tests.support.engines import open_engine, until

FORGERY = 'a\n{"event": "forged"}\r\x1b[2J\u2028\x85\ud800'
SCRIPT = """
import logging
from ninelives.observe.console import configure_logging
from ninelives.observe.log import log, server_log
configure_logging()
log.info("quiet", count=1)
log.warning("loud", text="a\\nb")
server_log.info("Application startup complete.")
"""


def logged(stderr=subprocess.PIPE, **environment):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | environment, stderr=stderr, check=True
    )
    return [json.loads(line)["event"] for line in (done.stderr or b"").splitlines()]


def record_of(message, error=None):
    return logging.LogRecord("any", logging.INFO, "", 0, message, (), error and (type(error), error, None))


@given(st.text(st.characters()))
@example(FORGERY)
def test_no_text_can_forge_a_line(text):
    readable, machine = console.Formatter(is_terminal=True), console.Formatter(is_terminal=False)
    for record in (record_of(Event(event=text, id=text, ids=[text])), record_of(text, ValueError(text))):
        first, *more = re.sub(r"\x1b\[\d+m", "", readable.format(record)).splitlines()
        assert all(line.isprintable() for line in (first, *more))
        assert all(line.startswith("  | ") for line in more)
        assert (line := machine.format(record)).isprintable()
        assert json.loads(line)["level"] == "info"
    assert str(Event(event=text, id=text)).isprintable()  # as an embedder's own formatter gets it


def test_a_terminal_gets_readable_lines_and_a_pipe_json():
    assert logged() == ["quiet", "loud", "Application startup complete."]
    ours, theirs = pty.openpty()
    logged(theirs, NO_COLOR="1")
    os.close(theirs)
    text = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
        while chunk := terminal.read(4096):
            text += chunk
    assert re.fullmatch(r"\d\d:\d\d:\d\d \[warning *\] loud +text='a\\nb'", text.decode().splitlines()[1])


@pytest.mark.parametrize("variable", [{"VLLM_LOGGING_LEVEL": "warning"}, {"VLLM_CONFIGURE_LOGGING": "0"}])
def test_a_quieter_log_keeps_the_line_that_scripts_wait_for(variable):
    assert logged(**variable) == ["loud", "Application startup complete."]


def test_a_logging_file_written_for_vllm_is_honoured(tmp_path):
    config = {
        "version": 1,
        "formatters": {
            "f": {"class": "vllm.logging_utils.NewLineFormatter", "format": "%(levelname)s %(message)s"}
        },
        "handlers": {
            "h": {"class": "logging.FileHandler", "formatter": "f", "filename": str(tmp_path / "log")}
        },
        "loggers": {"vllm": {"handlers": ["h"], "level": "INFO"}},
    }
    (path := tmp_path / "logging.json").write_text(json.dumps(config))
    assert logged(VLLM_LOGGING_CONFIG_PATH=str(path)) == []
    warning, *lines = (tmp_path / "log").read_text().splitlines()
    assert "NewLineFormatter" in warning
    assert lines == ["INFO quiet count=1", "WARNING loud text='a\\nb'", "INFO Application startup complete."]

    path.write_text("{")
    warning, *events = logged(VLLM_LOGGING_CONFIG_PATH=str(path))
    assert ("is ignored" in warning, len(events)) == (True, 3)


def test_a_logging_files_own_stream_stalls_nothing_when_nobody_reads_it(tmp_path):
    handler = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout", "level": "WARNING"}
    config = {"version": 1, "handlers": {"h": handler}, "loggers": {"vllm": {"handlers": ["h"]}}}
    (path := tmp_path / "logging.json").write_text(json.dumps(config))
    command = [sys.executable, "-c", f"{SCRIPT}for _ in range(100): log.warning('x' * 100_000)"]
    environment = os.environ | {"VLLM_LOGGING_CONFIG_PATH": str(path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 0
        assert process.stdout.readline() == b"loud text='a\\nb'\n"


async def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(monkeypatch):
    monkeypatch.setattr(console, "MAX_WAITING_LINES", 10)
    reader, writer = os.pipe()
    handler, events = console.NonBlockingHandler(writer), []
    handler.setFormatter(console.Formatter(is_terminal=False))
    for _ in range(100):
        handler.handle(record_of("x" * 100_000))  # each is more than the pipe holds

    def read():
        with open(reader) as pipe:  # noqa: PTH123
            events.extend(map(json.loads, pipe))

    (thread := threading.Thread(target=read, daemon=True)).start()
    await until(lambda: len(events) >= 5)
    handler.handle(record_of("last"))
    await until(lambda: events[-1]["event"] == "last")
    os.close(writer)
    thread.join()
    *kept, notice, _ = events
    assert len(kept) + notice["lines"] == 100


async def test_requests_and_throughput_are_logged_without_their_text(tiny, monkeypatch, caplog):
    def events(name):
        return [r.msg for r in caplog.records if isinstance(r.msg, Event) and r.msg["event"] == name]

    monkeypatch.setattr(monitoring, "THROUGHPUT_INTERVAL_S", 0.01)
    caplog.set_level(logging.INFO, "ninelives")
    async with open_engine(tiny, enable_log_requests=True) as engine:
        assert not events("throughput")  # it has been idle
        await engine.generate("swordfish", max_tokens=5, ignore_eos=True, request_id="mine", top_k=7)
        await until(lambda: any(one["output_tokens_per_s"] for one in events("throughput")))
        (arrived,), (ended,) = events("request arrived"), events("request ended")
        await engine.scale(2)  # the line must outlast a change in the number of replicas
        await engine.generate("Once", max_tokens=200, ignore_eos=True, data_parallel_rank=1)
        await until(lambda: any(one["replica"] == 1 for one in events("throughput")))
    assert (arrived["request_id"], arrived["max_tokens"], arrived["top_k"]) == ("mine", 5, 7)
    assert (ended["request_id"], ended["reason"], ended["output_tokens"]) == ("mine", "length", 5)
    assert "swordfish" not in caplog.text

    caplog.clear()
    async with open_engine(tiny, disable_log_stats=True) as engine:
        await engine.generate("Once", max_tokens=200, ignore_eos=True)
    assert not events("throughput") + events("request arrived") + events("request ended")
