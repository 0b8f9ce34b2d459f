"""The actor that turns reports into metrics and log events."""

from collections import deque

from ninelives.actors.report import describe
from ninelives.messages.base import Message
from ninelives.messages.reports import Ended, Incident, Progress
from ninelives.observe.log import log
from ninelives.observe.metrics import Metrics

RECENT_INCIDENTS = 100
MAX_NAMED_REQUESTS = 256


class Recorder:
    accepts = (Progress, Ended, Incident)

    def __init__(self, metrics: Metrics) -> None:
        self.incidents: deque[Incident] = deque(maxlen=RECENT_INCIDENTS)
        self.resumed = 0
        self.quarantined = 0
        self._metrics = metrics

    def handle(self, message: Message) -> list[Message]:
        try:
            self._record(message)
        except Exception as error:  # a lost figure must not cost a stream
            log.error("recorder raised", error=describe(error))
        return []

    def _record(self, message: Message) -> None:
        match message:
            case Progress():
                self.resumed += message.resumed
                self._metrics.record_progress(message)
            case Ended():
                self._metrics.record_end(message)
            case Incident():
                self.quarantined += message.cause == "request quarantined"
                self.incidents.append(message)
                self._metrics.record_incident(message)
                log.warning(
                    "fault",
                    cause=message.cause,
                    detail=message.detail,
                    requests=message.requests[:MAX_NAMED_REQUESTS],
                    requests_touched=len(message.requests),
                    recovery_s=message.recovery_s and round(message.recovery_s, 3),
                )
