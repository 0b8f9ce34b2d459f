"""The actor that turns reports into metrics, log events and spans."""

from collections import deque
from collections.abc import Callable, Sequence

from ninelives.actors.report import describe
from ninelives.messages.base import Message
from ninelives.messages.reports import Arrived, Ended, Incident, Progress, SpansEncoded
from ninelives.observe.log import log
from ninelives.observe.metrics import Metrics

RECENT_INCIDENTS = 100


class Recorder:
    accepts = (Arrived, Progress, SpansEncoded, Ended, Incident)

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.incidents: deque[Incident] = deque(maxlen=RECENT_INCIDENTS)
        self.logs_requests = False
        self.trace: Callable[[Sequence[Ended]], None] | None = None
        self._choices: dict[int, list[Ended]] = {}  # by a prompt's first request, until its last has ended

    def handle(self, message: Message) -> list[Message]:
        try:
            self._record(message)
        except Exception as error:  # a lost measurement must not cost a stream
            log.error("recorder raised", error=describe(error))
        return []

    def _record(self, message: Message) -> None:
        match message:
            case Progress():
                self._metrics.record_progress(message)
            case SpansEncoded():
                self._metrics.record_spans(message)
            case Arrived() if self.logs_requests:
                _log_arrival(message)
            case Ended():
                self._end(message)
            case Incident():
                self.incidents.append(message)
                self._metrics.record_incident(message)
                _log_incident(message)

    def _end(self, ended: Ended) -> None:
        first = ended.arrived.request - ended.arrived.sample
        choices = self._choices.setdefault(first, [])
        choices.append(ended)
        if ended.is_last_choice:
            del self._choices[first]
            self._metrics.record_choices(choices)
        self._metrics.record_end(ended)
        if self.logs_requests:
            _log_end(ended)
        if self.trace and ended.is_last_choice:
            self.trace(choices)


def _log_arrival(arrived: Arrived) -> None:
    log.info(
        "request arrived",
        request_id=arrived.label,
        request=arrived.request,
        tenant=arrived.tenant,
        prompt_tokens=arrived.prompt_tokens,
        max_tokens=arrived.max_tokens,
        n=arrived.samples,
        temperature=arrived.temperature,
        top_p=arrived.top_p,
        top_k=arrived.top_k,
    )


def _log_end(ended: Ended) -> None:
    log.info(
        "request ended",
        request_id=ended.arrived.label,
        request=ended.arrived.request,
        tenant=ended.arrived.tenant,
        reason=ended.reason,
        replica=ended.replica,
        cached_tokens=ended.cached_tokens,
        output_tokens=ended.output_tokens,
        queued_s=round(ended.queued_s, 3),
        prefill_s=round(ended.prefill_s, 3),
        decode_s=round(ended.decode_s, 3),
    )


def _log_incident(incident: Incident) -> None:
    log.warning(
        "fault",
        incident=incident.id,
        cause=incident.cause,
        detail=incident.detail,
        replica=incident.replica,
        requests=incident.requests,
        requests_touched=incident.requests_touched,
        recovery_s=incident.recovery_s and round(incident.recovery_s, 3),
    )
