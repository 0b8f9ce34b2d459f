"""The access log and the http_ metrics: one line and one count for each call."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from aiohttp import hdrs, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from ninelives.config.server_settings import ServerSettings
from ninelives.http.headers import request_id
from ninelives.http.keys import TENANT
from ninelives.http.outcome import CLIENT_GONE, Outcome, outcome_of
from ninelives.http.service import ACCOUNT, SERVICE, route_of
from ninelives.observe.exposition import Family, Histogram, labels
from ninelives.observe.log import server_log
from ninelives.observe.process import ProcessMetrics

MAX_PATH_CHARS = 200

# These are polled many times a second, so they are not counted, and are logged only at the level debug.
POLLED_PATHS = frozenset(
    {"/health", "/ready", "/ping", "/metrics", "/version", "/load", "/get_load", "/engine"}
)

# The names and edges of prometheus-fastapi-instrumentator, which vLLM mounts.
CALLS = Family("http_requests_total", "counter", "Calls, by handler, method and how they ended, such as 5xx.")
DURATIONS = Family("http_request_duration_seconds", "histogram", "A call's time, by handler and method.")
FINE_DURATIONS = Family("http_request_duration_highr_seconds", "histogram", "The same, in finer buckets.")
_EDGES_S = (0.1, 0.5, 1)
_FINE_EDGES_S = (
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.25,
    0.5,
    0.75,
    *(n / 2 for n in range(2, 11)),
    7.5,
    10,
    30,
    60,
)


class AccessLog:
    def __init__(self, settings: ServerSettings) -> None:
        level = settings.uvicorn_log_level
        self._is_logging = not settings.disable_uvicorn_access_log and level in ("info", "debug", "trace")
        listed = (
            path.strip() for word in settings.disable_access_log_for_endpoints for path in word.split(",")
        )
        self._unlogged = frozenset(listed) | (POLLED_PATHS if level == "info" else frozenset())
        self._calls = Counter[tuple[str, str, int]]()
        self._durations: dict[tuple[str, str], Histogram] = {}
        self._fine_durations = Histogram(_FINE_EDGES_S)
        self._process = ProcessMetrics()

    def record(self, request: web.Request, duration_s: float) -> None:
        route, outcome = route_of(request), outcome_of(request)
        status = outcome.status
        is_refused = status in (401, 403)  # worth knowing on any route
        if is_refused or route not in POLLED_PATHS:
            # A client chooses no label, or it could grow the metrics without bound.
            key = route or "none", request.method if request.method in hdrs.METH_ALL else "OTHER"
            if key not in self._durations:
                self._durations[key] = Histogram(_EDGES_S, handler=key[0], method=key[1])
            self._calls[*key, status // 100] += 1
            self._durations[key].observe(duration_s)
            self._fine_durations.observe(duration_s)
        if self._is_logging and (is_refused or self._unlogged.isdisjoint((route, request.path))):
            server_log.info(
                "call",
                method=request.method,
                path=request.rel_url.raw_path[:MAX_PATH_CHARS],  # the query may hold a key
                **outcome.fields(),
                duration_s=round(duration_s, 3),
                client=request.remote,
                tenant=request.get(TENANT),
                request_id=request_id(request),
            )

    def record_background(self, tenant: str, call_id: str, outcome: Outcome) -> None:
        """Log the end of a background response, which comes after the line for its call."""
        if self._is_logging:
            server_log.info("background response", **outcome.fields(), tenant=tenant, request_id=call_id)

    def render(self) -> str:
        return (
            CALLS.render(self._call_lines())
            + DURATIONS.render(one.render(DURATIONS.name) for one in self._durations.values())
            + FINE_DURATIONS.render([self._fine_durations.render(FINE_DURATIONS.name)])
            + self._process.render()
        )

    def _call_lines(self) -> Iterator[str]:
        for (handler, method, kind), count in self._calls.items():
            yield f"{CALLS.name}{labels(handler=handler, method=method, status=f'{kind}xx')} {count}.0\n"


ACCESS = web.AppKey("access", AccessLog)


def install(app: web.Application) -> None:
    app[ACCESS] = AccessLog(app[SERVICE].settings)
    app.middlewares.append(_record_call)
    app.on_response_prepare.append(_note_status)
    logging.getLogger("aiohttp.server").addFilter(_redact_bad_request)


@web.middleware
async def _record_call(request: web.Request, handler: Handler) -> web.StreamResponse:
    began, outcome = time.monotonic(), outcome_of(request)
    try:
        response = await handler(request)
        if not response.prepared and response.status != CLIENT_GONE:  # a Writer records the outcome itself
            outcome.end(response.status)
        return response
    finally:
        if not outcome.status and ACCOUNT in request and (error := request[ACCOUNT].error):
            outcome.fail(error)
        outcome.end(CLIENT_GONE, "The connection was closed before the reply had been sent.")
        request.app[ACCESS].record(request, time.monotonic() - began)


async def _note_status(request: web.Request, response: web.StreamResponse) -> None:
    outcome_of(request).sent_status = response.status


def _redact_bad_request(record: logging.LogRecord) -> bool:
    """aiohttp logs what is not HTTP as an error of its own, quoting the line, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        server_log.info("a client sent what is not HTTP", fault=type(error).__name__)
        return False
    return True
