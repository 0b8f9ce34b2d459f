"""The request headers that reach the engine, and the id that goes back."""

import re
import secrets
from typing import Any

from aiohttp import web

from ninelives import InvalidRequest
from ninelives.http.service import SERVICE

REQUEST_ID = "X-Request-Id"
TEXT_HEADERS = {"request_id": REQUEST_ID, "session_id": "X-Session-ID"}  # by the engine's option
INTEGER_HEADERS = {"data_parallel_rank": "X-data-parallel-rank", "priority": "X-Vllm-Priority"}
TRACE_HEADERS = ("traceparent", "tracestate")
MAX_HEADER_CHARS = 1024

_OWN_ID = web.RequestKey("own_id", str)


def request_id(request: web.Request) -> str:
    """The client's id for the call if it is fit for a log and a header, and otherwise a random one."""
    if _is_text(given := request.headers.get(REQUEST_ID, "")):
        return given
    if _OWN_ID not in request:
        request[_OWN_ID] = secrets.token_hex(12)
    return request[_OWN_ID]


def adopt_id(request: web.Request, given: object) -> None:
    """Take the body's `request_id` as the call's id. The header still wins if it gives one."""
    if isinstance(given, str) and _is_text(given):
        request[_OWN_ID] = given


def header_options(request: web.Request) -> dict[str, Any]:
    headers = request.headers
    options: dict[str, Any] = {}
    for option, name in TEXT_HEADERS.items():
        if value := headers.get(name):
            if not _is_text(value):
                raise InvalidRequest(f"{name} must be at most {MAX_HEADER_CHARS} printable characters.", name)
            options[option] = value
    for option, name in INTEGER_HEADERS.items():
        if value := headers.get(name):
            if not re.fullmatch(r"[-+]?[0-9]{1,19}", value):
                raise InvalidRequest(f"{name} must be an integer of 64 bits.", name)
            options[option] = int(value)
    # A damaged trace context starts a new trace, and never fails the call.
    if trace := {name: headers[name] for name in TRACE_HEADERS if _is_text(headers.get(name, ""))}:
        options["trace_headers"] = trace
    return options


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if request.app[SERVICE].settings.enable_request_id_headers:
        response.headers[REQUEST_ID] = request_id(request)


def _is_text(value: str) -> bool:
    return 0 < len(value) <= MAX_HEADER_CHARS and value.isprintable()
