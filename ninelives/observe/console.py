"""Where a command's log goes: readable lines on a terminal, JSON otherwise, or what the operator set up."""

import json
import logging
import logging.config
import os
import queue
import select
import stat
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

import structlog

from ninelives.observe.log import Event, log, one_line

MAX_WAITING_LINES = 10_000
FLUSH_TIMEOUT_S = 1.0
CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"


def configure_logging() -> None:
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):  # they print past any handler of ours
        os.environ.setdefault(name, "error")
    logging.captureWarnings(True)
    warnings: list[str] = []
    logging.getLogger("ninelives").setLevel(_level(warnings))
    logging.getLogger("ninelives.http").setLevel(logging.INFO)
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes a client's headers
    if path := os.environ.get(CONFIG_VARIABLE):
        try:
            logging.config.dictConfig(_adapt(json.loads(Path(path).read_bytes()), warnings))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            warnings.append(f"{CONFIG_VARIABLE} is ignored, as {path} cannot be used: {error}.")
    handler = _handler_for()
    handler.setFormatter(Formatter(is_terminal=sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])  # unless the file gave the root a handler
    for warning in warnings:
        log.warning(warning)


def _handler_for(stream: TextIO | None = None) -> logging.Handler:
    stream = stream or sys.stderr
    is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return logging.StreamHandler(stream) if is_file else NonBlockingHandler(stream.fileno())


def _level(warnings: list[str]) -> int:
    if os.environ.get("VLLM_CONFIGURE_LOGGING", "").strip() == "0":
        return logging.WARNING
    name = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if name not in logging.getLevelNamesMapping():
        warnings.append(f"VLLM_LOGGING_LEVEL is ignored, as {name} is not DEBUG, INFO, WARNING or ERROR.")
    return logging.getLevelNamesMapping().get(name, logging.INFO)


def _adapt(config: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Make a file that was written for vLLM speak of this project."""
    for name, formatter in config.get("formatters", {}).items():
        for key in ("class", "()"):
            if str(formatter.get(key)).startswith("vllm."):
                warnings.append(f"The formatter {name} names {formatter.pop(key)}; logging's own is used.")
                text = formatter.pop("fmt", None) or formatter.get("format", "%(message)s")
                formatter["format"] = text.replace("%(fileinfo)s", "%(filename)s")
    for handler in config.get("handlers", {}).values():
        if handler.get("class") == "logging.StreamHandler":  # which would stall with its reader
            del handler["class"]
            handler["()"] = _handler_for
    loggers = config.setdefault("loggers", {})
    if "vllm" in loggers:
        loggers.setdefault("ninelives", loggers.pop("vllm"))
    if loggers.get("ninelives", {}).get("handlers") and "root" not in config:
        loggers["ninelives"]["propagate"] = False  # or the default handler would repeat each line
    return config | {"disable_existing_loggers": False}


class Formatter(logging.Formatter):
    """Only a traceback on a terminal takes several lines, and each of those is marked."""

    def __init__(self, *, is_terminal: bool) -> None:
        super().__init__()
        colors = not os.environ.get("NO_COLOR")
        readable = structlog.dev.ConsoleRenderer(0, colors, repr_native_str=True, sort_keys=False)
        self._readable = readable if is_terminal else None

    def format(self, record: logging.LogRecord) -> str:
        ours = record.msg if isinstance(record.msg, Event) else None
        when = datetime.fromtimestamp(record.created).astimezone()
        head = {"timestamp": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        fields = head | {"event": ""} | (ours or {"event": record.getMessage(), "logger": record.name})
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._readable is None:
            return json.dumps(fields | ({"exception": trace} if trace else {}), default=repr)
        fields |= {"event": one_line(str(fields["event"])), "timestamp": f"{when:%H:%M:%S}"}
        marked = (f"  | {one_line(line)}" for line in trace.splitlines())
        return "\n".join([self._readable(None, "", fields), *marked])


class NonBlockingHandler(logging.Handler):
    """Writes from a thread. A pipe that nobody reads, or a paused terminal, costs lines and no streams."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.Queue[str] = queue.Queue(MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._dropped and self._lines.qsize() < MAX_WAITING_LINES - 1:
                event = Event(event="log lines were dropped, as nobody read them", lines=self._dropped)
                self._lines.put_nowait(
                    self.format(logging.makeLogRecord({"msg": event, "levelname": "WARNING"}))
                )
                self._dropped = 0
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        due = time.monotonic() + FLUSH_TIMEOUT_S
        while self._lines.unfinished_tasks and time.monotonic() < due:
            time.sleep(0.002)

    def _write(self) -> None:
        while True:
            data = (self._lines.get() + "\n").encode(errors="backslashreplace")
            with suppress(OSError):  # the reader has gone
                while data:
                    select.select([], [self._descriptor], [])  # its owner may have made it non-blocking
                    data = data[os.write(self._descriptor, data) :]
            self._lines.task_done()
