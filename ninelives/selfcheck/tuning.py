"""Has the candidates checked and timed until the time is up, and picks the fastest that are right."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import chain

import anyio
import msgspec
from msgspec.structs import replace
from tqdm import tqdm

from ninelives.errors import StartupError
from ninelives.selfcheck import tasks
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.process import OnAnswer
from ninelives.selfcheck.tasks import Answer, Task, TaskList
from ninelives.specs.tuning import Candidate
from ninelives.specs.worker import WorkerSpec

CANDIDATE_TIMEOUT_S = 90.0  # FlashInfer's candidates have none, since nvcc may have to build them

RunTasks = Callable[[TaskList, Callable[[Task], float], OnAnswer], Awaitable[list[Answer]]]
_Case = tuple[str, str, int]


class Tuning(msgspec.Struct, frozen=True):
    choices: tuple[Candidate, ...]
    untried: int  # candidates that the time or the memory did not allow
    limit_s: float


def remembered(cache: ResultCache, spec: WorkerSpec) -> Tuning | None:
    """Return what an earlier start chose, unless it ran out of time and this start allows more."""
    known = cache.read(cache.tuning_key(spec), Tuning)
    limit_s = spec.device.tuning_limit_s
    return known if known and limit_s and not (known.untried and known.limit_s < limit_s) else None


def fastest(timed: Iterable[Candidate]) -> tuple[Candidate, ...]:
    """A shape's weights are held in one layout: that whose best times have the least geometric mean."""
    shapes: dict[tuple[str, str], dict[str, dict[int, Candidate]]] = defaultdict(lambda: defaultdict(dict))
    for one in sorted(timed, key=lambda one: one.time_ns):
        shapes[one.operation, one.shape][one.layout].setdefault(one.rows, one)
    chosen: list[Candidate] = []
    for layouts in shapes.values():
        rows = set(chain.from_iterable(layouts.values()))
        whole = [best for layout, best in layouts.items() if best.keys() == rows or not layout]
        best = min(whole, key=lambda best: _cost(best, rows), default={})
        chosen += best.values()
    return tuple(sorted(chosen, key=_case))


def _cost(best: dict[int, Candidate], rows: set[int]) -> float:
    return sum(math.log(max(best[one].time_ns, 1)) if one in best else math.inf for one in rows)


def _case(candidate: Candidate) -> _Case:
    return candidate.operation, candidate.shape, candidate.rows


def _needs_nvcc(candidate: Candidate) -> bool:
    return candidate.kernel.startswith("FlashInfer")


class Tuner:
    """A candidate that fails ends its process, and the others go on in a new one."""

    def __init__(self, spec: WorkerSpec, run_tasks: RunTasks) -> None:
        self.notices: list[str] = []
        self._spec = spec
        self._run_tasks = run_tasks
        self._pending: list[Candidate] | None = None
        self._defaults: set[Candidate] = set()
        self._timed: list[Candidate] = []
        self._failures: dict[Candidate, Answer] = {}
        self._unjudged = 0
        self._bar = tqdm(desc="Tuning kernels", unit="kernel", disable=None)

    async def run(self) -> Tuning:
        """Raises StartupError if a default kernel is wrong, and no other can stand in for it."""
        limit_s = self._spec.device.tuning_limit_s
        with self._bar, anyio.move_on_after(limit_s):
            while self._pending != []:
                order = [tasks.START, tasks.OPEN, tasks.CANDIDATES, *(self._pending or ())]
                await self._run_tasks(TaskList(self._spec, 1, order), self._timeout_s, self._note)
        choices = fastest(
            one for one in self._timed if replace(one, time_ns=0) in self._defaults or self._is_trusted(one)
        )
        for failed, answer in self._failures.items():
            if failed in self._defaults and not answer.is_late and _case(failed) not in map(_case, choices):
                way_out = "to serve without the GPU, use --kernels cpu"
                if self._spec.device.is_deterministic:
                    way_out = "leave out --deterministic"
                raise StartupError(
                    f"The {failed.kernel} kernel for {failed.operation} failed its check: "
                    f"{answer.problem}; {way_out}."
                )
        untried = 1 if self._pending is None else len(self._pending)
        if untried:
            self.notices.append(
                f"Tuning stopped after {limit_s:g} s, with kernels left to try; a larger --tuning-time-limit "
                "tunes again."
            )
        return Tuning(choices, untried + self._unjudged, limit_s)

    def _timeout_s(self, task: Task) -> float:
        return CANDIDATE_TIMEOUT_S if isinstance(task, Candidate) and not _needs_nvcc(task) else math.inf

    def _note(self, task: Task, answer: Answer) -> None:
        if isinstance(task, Candidate):
            self._note_trial(task, answer)
        elif answer.problem:
            raise StartupError(f"The kernels cannot be tuned: {answer.problem}; use --tuning-time-limit 0.")
        elif task == tasks.CANDIDATES and self._pending is None:
            self._pending = self._in_order(answer.candidates)
            self._bar.reset(len(self._pending))

    def _note_trial(self, candidate: Candidate, answer: Answer) -> None:
        if answer.problem:
            self._unjudged += answer.is_shortage or answer.is_late
            if not answer.is_shortage:
                self._failures[candidate] = answer
            self.notices.append(
                f"The {candidate.kernel} kernel for {candidate.operation} is left out: {answer.problem}."
            )
        else:
            self._timed.append(replace(candidate, time_ns=answer.values[0]))
        before = self._pending or []
        self._pending = [
            one for one in before if one != candidate and (one in self._defaults or self._is_trusted(one))
        ]
        if answer.problem and candidate in self._defaults:  # its stand-ins must not wait for their turn
            self._pending.sort(key=lambda one: _needs_nvcc(one) or _case(one) != _case(candidate))
        self._bar.update(len(before) - len(self._pending))

    def _is_trusted(self, candidate: Candidate) -> bool:
        """A kernel that has failed at one size is not used at another."""
        return not any(
            (one.operation, one.kernel) == (candidate.operation, candidate.kernel) for one in self._failures
        )

    def _in_order(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Each case's default, then each one's second and so on, so that a time limit cuts all alike."""
        ranks, counts = {}, defaultdict[_Case, int](int)
        for one in candidates:
            ranks[one] = counts[_case(one)]
            counts[_case(one)] += 1
        self._defaults = {one for one, rank in ranks.items() if not rank}
        return sorted(ranks, key=lambda one: (_needs_nvcc(one), ranks[one]))
