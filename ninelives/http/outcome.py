"""How a call really ended, which its status does not tell once a stream has begun."""

import re
from dataclasses import dataclass

from aiohttp import web

from ninelives import Timings
from ninelives.http.errors import HttpError, translate

CLIENT_GONE = 499  # nobody sees it but the log and the metrics
MAX_REASON_CHARS = 300

# A message may go on to quote the client, or a library that does.
_QUOTATION = re.compile(r"""(?:^|\s)['"`]|: """)
_TYPE_OR_FIELD = re.compile(r"`([\w |]+)`")


@dataclass(slots=True)
class Outcome:
    status: int = 0  # the status that it would have had, had its end been known at its start
    reason: str = ""
    sent_status: int = 0
    timings: Timings | None = None  # if it reached the engine
    requests: int = 0  # the engine's id for its first request

    def fail(self, error: Exception) -> HttpError:
        """Record an error, unless the call has ended already, and return it as an HttpError."""
        failure = translate(error)
        self.end(failure.status, without_quotations(failure.message))
        return failure

    def end(self, status: int, reason: str = "") -> None:
        if not self.status:
            self.status, self.reason = status, reason

    def fields(self) -> dict[str, object]:
        """The fields of the call's line in the log."""
        ended = "disconnected" if self.status == CLIENT_GONE else "failed" if self.status >= 400 else "ok"
        fields: dict[str, object] = {"status": self.status, "ended": ended}
        if self.reason:
            fields["reason"] = self.reason
        if self.sent_status not in (0, self.status):
            fields["sent_status"] = self.sent_status
        if timings := self.timings:
            names = ("queue_s", "prefill_s", "decode_s", "paused_s")
            fields |= {name: round(getattr(timings, name), 3) for name in names}
            fields |= {"request": self.requests, "incidents": timings.incidents}
        return fields


_OUTCOME = web.RequestKey("outcome", Outcome)


def outcome_of(request: web.Request) -> Outcome:
    if _OUTCOME not in request:
        request[_OUTCOME] = Outcome()
    return request[_OUTCOME]


def without_quotations(message: str) -> str:
    """Cut a message before any quotation, as no log may hold a user's text. msgspec's types are kept."""
    if re.match(r"Invalid \w+: Expected `", message):
        return _TYPE_OR_FIELD.sub(r"\1", message.partition(" - at ")[0])[:MAX_REASON_CHARS]
    return _QUOTATION.split(message[:MAX_REASON_CHARS], maxsplit=1)[0]
