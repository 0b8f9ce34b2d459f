"""Where each of a core's requests stands."""

from ninelives.messages.requests import Job


class Roster:
    """A request is in the lobby, or with the scheduler, or on its way back from a recall.

    The lobby holds requests while the core cannot run them: it has no worker, or a suspect is running alone.
    The roster outlives the scheduler, so that a new epoch knows whom to recall.
    """

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}  # of every live request, as last submitted
        self.lobby: dict[int, Job] = {}
        self.scheduled: dict[int, None] = {}  # an ordered set, as is the next
        self.waiting: dict[int, None] = {}  # those of the scheduled that hold no lease

    @property
    def running(self) -> int:
        return len(self.scheduled) - len(self.waiting)

    def add(self, job: Job) -> None:
        self.jobs[job.request] = self.lobby[job.request] = job

    def schedule(self, requests: list[int]) -> list[Job]:
        """Take these out of the lobby, and return the jobs to give the scheduler."""
        for request in requests:
            self.scheduled[request] = self.waiting[request] = None
        return [self.lobby.pop(request) for request in requests]

    def note_admission(self, request: int) -> None:
        self.waiting.pop(request, None)

    def note_recall(self, request: int) -> None:
        self.scheduled.pop(request, None)
        self.waiting.pop(request, None)

    def recall_all(self) -> list[int]:
        """Return those that the scheduler had."""
        requests, self.scheduled, self.waiting = list(self.scheduled), {}, {}
        return requests

    def remove(self, request: int) -> None:
        for place in (self.jobs, self.lobby, self.scheduled, self.waiting):
            place.pop(request, None)
