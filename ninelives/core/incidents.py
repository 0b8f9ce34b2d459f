"""The faults that one core has not yet recovered from."""

from collections.abc import Callable

import msgspec

from ninelives.messages.base import Message
from ninelives.messages.reports import Incident, Interrupted

MAX_OPEN_INCIDENTS = 32


class Incidents:
    """Each method returns the incidents that it closed, for the caller to report."""

    def __init__(self, replica: int, clock: Callable[[], float]) -> None:
        self.open: list[tuple[float, Incident]] = []  # with the time that each began
        self._replica = replica
        self._clock = clock

    def add(self, cause: str, detail: str, requests: list[int]) -> list[Message]:
        dropped = self.close(recovered=False) if len(self.open) >= MAX_OPEN_INCIDENTS else []
        incident = Incident(cause, detail, requests, None, replica=self._replica)
        self.open.append((self._clock(), incident))
        return [*dropped, Interrupted(incident.id, requests)]

    def close(self, *, recovered: bool) -> list[Incident]:
        closed, self.open, now = self.open, [], self._clock()
        return [
            msgspec.structs.replace(incident, recovery_s=now - began if recovered else None)
            for began, incident in closed
        ]
