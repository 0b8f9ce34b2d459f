"""Where each of a core's requests stands."""

from ninelives.messages.requests import Job


class RequestTable:
    """A request is held, or with the scheduler, or on its way back from a recall.

    A request is held while the core cannot run it: it has no worker, or a suspect is running alone.
    The table outlives the scheduler, so that a new epoch knows which requests to recall.
    """

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}  # of every live request, as last submitted
        self.held: dict[int, Job] = {}
        self.scheduled: dict[int, None] = {}  # this and `waiting` are ordered sets
        self.waiting: dict[int, None] = {}  # those of the scheduled that hold no lease

    @property
    def running(self) -> int:
        return len(self.scheduled) - len(self.waiting)

    def add(self, job: Job) -> None:
        self.jobs[job.request] = self.held[job.request] = job

    def schedule(self, requests: list[int]) -> list[Job]:
        """Stop holding these, and return the jobs to give the scheduler."""
        for request in requests:
            self.scheduled[request] = self.waiting[request] = None
        return [self.held.pop(request) for request in requests]

    def note_admission(self, request: int) -> None:
        self.waiting.pop(request, None)

    def note_recall(self, request: int) -> None:
        self.scheduled.pop(request, None)
        self.waiting.pop(request, None)

    def recall_all(self) -> list[int]:
        """Return the requests that the scheduler had."""
        requests, self.scheduled, self.waiting = list(self.scheduled), {}, {}
        return requests

    def remove(self, request: int) -> None:
        for place in (self.jobs, self.held, self.scheduled, self.waiting):
            place.pop(request, None)
