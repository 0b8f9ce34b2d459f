"""The project's structlog logger. It ends in the standard `ninelives` logger, which embedders configure."""

import logging
import sys

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(logging.getLogger("ninelives"))


def configure_logging() -> None:
    """For commands: readable lines on a terminal, JSON otherwise. Both escape line breaks in values."""
    readable = structlog.dev.ConsoleRenderer(repr_native_str=True, pad_event_to=0, sort_keys=False)
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if sys.stderr.isatty() else "iso", utc=False),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter])
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processor=readable if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("ninelives").setLevel(logging.INFO)
