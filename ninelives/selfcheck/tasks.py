"""What the host asks of the self-check, and its answers. They cross as JSON, an answer a line."""

import msgspec

from ninelives.config.operations import operations
from ninelives.specs.tuning import Candidate
from ninelives.specs.worker import WorkerSpec

ANSWER_MARK = b"\0"  # before each answer, since a sitecustomize may have printed first

# Any other string is an operation to check, an integer is the size of a graph to capture, and a
# candidate is checked and gives its time in nanoseconds.
START = "start"  # import the reference
OPEN = "open"  # the backend
MEMORY = "memory"  # gives the least free and total bytes among the GPUs
ROWS = "rows"  # check the batch and the moving of rows, which everything else relies on
ELEMENTWISE = "elementwise"  # check the activations, scales and soft caps
PROFILE = "profile"  # gives the bytes that a worker takes beside its weights and pools
CHECKSUMS = "checksums"  # this and the next are what it takes for memory to outlive a worker
OUTLIVING = "outliving"
FUSIONS = "fusions"  # check the chains that the Triton kernels run as one launch
CANDIDATES = "candidates"  # list the kernels that tuning may time
INVARIANCE = "invariance"  # compare a request's bits under many schedules

Task = str | int | Candidate


def checks_for(spec: WorkerSpec) -> list[str]:
    """Return the checks that a worker's kernels must pass. The recurrence's includes the convolution."""
    names = operations(spec.local, has_lora=spec.lora is not None)
    return [ROWS, ELEMENTWISE, *(name for name in names if name != "convolution")]


class TaskList(msgspec.Struct, frozen=True):
    spec: WorkerSpec
    gpus: int
    tasks: list[Task]


class Answer(msgspec.Struct, frozen=True):
    """The answer to one task. The process ends at its first problem, which may have spoilt its device."""

    values: list[int] = []
    problem: str = ""
    is_shortage: bool = False  # of memory, which is no kernel's fault
    is_late: bool = False
    candidates: list[Candidate] = []
