"""The project's loggers. They end in the standard `ninelives` logger, which embedders configure."""

import logging
from typing import Any

import structlog


class Event(dict[str, Any]):
    """A record's message. Under any formatter it is one line, whatever its values hold."""

    def __str__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in self.items() if name != "event")
        return " ".join([one_line(str(self.get("event", ""))), *fields])


def one_line(text: str) -> str:
    """Escape line breaks, terminal controls and whatever else cannot be printed."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _as_record(_: object, __: str, fields: structlog.typing.EventDict) -> Any:
    options = {"exc_info": fields.pop("exc_info", None), "stacklevel": 4}  # past structlog's frames
    return (Event(fields),), options


def _logger(name: str) -> structlog.stdlib.BoundLogger:
    processors: list[structlog.typing.Processor] = [structlog.stdlib.filter_by_level, _as_record]
    return structlog.stdlib.BoundLogger(logging.getLogger(name), processors, {})


log = _logger("ninelives")
server_log = _logger("ninelives.http")  # the lines that are uvicorn's in vLLM
