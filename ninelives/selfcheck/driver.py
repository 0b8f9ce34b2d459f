"""Runs checks until all that a worker will use has passed, and replaces or refuses what fails."""

import importlib.util

import msgspec
from msgspec.structs import replace

from ninelives.config.memory import Memory
from ninelives.config.operations import provider
from ninelives.errors import StartupError
from ninelives.selfcheck import tasks
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.process import run_tasks
from ninelives.selfcheck.tasks import Answer, Task, TaskList
from ninelives.selfcheck.tuning import Tuner, remembered
from ninelives.specs.device import CUDA_BACKENDS, Backend, DeviceSpec, is_on_cuda
from ninelives.specs.tuning import Candidate
from ninelives.specs.worker import WorkerSpec

TASK_TIMEOUT_S = 600.0
FLASHINFER_TIMEOUT_S = 1800.0  # it builds its kernels with nvcc
# Under `auto`, a backend that cannot be opened is replaced whole, but only on the same device.
_FALLBACKS: dict[Backend, Backend] = {"flashinfer": "triton", "cpu": "reference"}


class Outcome(msgspec.Struct, frozen=True):
    """If `kernels` differs from the backend that was checked, it is a fallback that still needs its check."""

    kernels: Backend
    device: DeviceSpec
    notices: list[str]
    memory: Memory | None = None  # of a GPU
    has_tuned: bool = False  # in this start


async def self_check(spec: WorkerSpec, gpus: int) -> Outcome:
    """Raises StartupError for a failure that has no way round it."""
    if spec.kernels == "reference":
        return Outcome(spec.kernels, spec.device, [])
    return await _SelfCheck(spec, gpus).run()


class _SelfCheck:
    def __init__(self, spec: WorkerSpec, gpus: int) -> None:
        self._spec = spec
        self._gpus = gpus
        self._has_gpu = is_on_cuda(spec.kernels)
        self._cache = ResultCache(spec)
        self._unchecked: list[Task] = [*tasks.checks_for(spec)]
        if spec.kernels in CUDA_BACKENDS:
            self._unchecked.append(tasks.FUSIONS)
        if spec.device.outlives:
            self._unchecked.append(tasks.CHECKSUMS)
        self._values: dict[Task, list[int]] = {}
        self._notices: list[str] = []
        self._failed_graphs = 0
        self._must_tune, self._has_tuned = bool(spec.device.tuning_limit_s), False
        if known := remembered(self._cache, spec):
            self._choose(known.choices)

    async def run(self) -> Outcome:
        """The loop ends, because each failure either stops it or removes some kernels or a graph."""
        while (failure := await self._run_pending()) or self._must_tune:
            if failure is None:
                await self._tune()
                continue
            task, answer = failure
            if self._spec.device.choices and (
                isinstance(task, int) or task in (tasks.INVARIANCE, tasks.PROFILE)
            ):
                self._notices.append(
                    f"The tuned kernels failed in a step: {answer.problem}. The default kernels replace them."
                )
                self._choose(())
                continue
            self._refuse_if_hopeless(task, answer)
            if task == tasks.OPEN:
                return self._replace_backend(answer.problem)
            if task in (tasks.CHECKSUMS, tasks.OUTLIVING):
                self._stop_outliving(answer.problem)
            elif isinstance(task, int):
                self._drop_graph(task, answer.problem)
            elif self._spec.kernels == "cpu":
                return self._replace_cpu_backend(str(task), answer.problem)
            else:
                self._replace_library_kernel(str(task), answer.problem)
        spec = self._spec
        if not self._has_gpu:
            return Outcome(spec.kernels, spec.device, self._notices, has_tuned=self._has_tuned)
        free, total = self._values[tasks.MEMORY]
        (reserved,) = self._values[tasks.PROFILE]
        memory = Memory(
            total, free, is_dedicated=True, reserved_bytes=reserved, outlives=spec.device.outlives
        )
        return Outcome(spec.kernels, spec.device, self._notices, memory, self._has_tuned)

    async def _tune(self) -> None:
        """The default kernels have passed. What depends on the choices comes after this."""
        tuner = Tuner(self._spec, run_tasks)
        tuning = await tuner.run()
        self._cache.write(self._cache.tuning_key(self._spec), tuning)
        self._notices += tuner.notices
        self._has_tuned = True
        self._choose(tuning.choices)

    def _choose(self, choices: tuple[Candidate, ...]) -> None:
        self._spec = replace(self._spec, device=replace(self._spec.device, choices=choices))
        self._must_tune = False

    async def _run_pending(self) -> tuple[Task, Answer] | None:
        """Do what no earlier start has done, and return the first failure. A GPU's memory is always read."""
        spec, cache = self._spec, self._cache
        kernels_key, steps_key = cache.kernels_key(spec), cache.steps_key(spec)
        checks = [] if cache.read(kernels_key, list[int]) is not None else list(self._unchecked)
        steps = [] if self._must_tune else self._step_tasks()
        if steps and (known := cache.read(steps_key, list[int])) is not None:
            steps, self._values[tasks.PROFILE] = [], known
        must_kill = spec.device.outlives and cache.read(cache.machine_key(spec), list[int]) is None
        kills = [tasks.OUTLIVING] if must_kill else []
        if not (checks or steps or kills or self._has_gpu):
            return None
        memory = [tasks.MEMORY] if self._has_gpu else []
        order = TaskList(spec, self._gpus, [tasks.START, tasks.OPEN, *memory, *checks, *steps, *kills])
        answered = list(zip(order.tasks, await run_tasks(order, self._timeout_s), strict=False))
        passed = {task: answer.values for task, answer in answered if not answer.problem}
        self._values |= passed
        self._unchecked = [task for task in self._unchecked if task not in passed]
        if checks and not self._unchecked:
            cache.write(kernels_key, [])
        if len(passed) < len(order.tasks):
            return answered[-1]
        if kills:
            cache.write(cache.machine_key(spec), [])
        if steps:
            cache.write(steps_key, self._values.get(tasks.PROFILE, []))
        return None

    def _step_tasks(self) -> list[Task]:
        """Return the tasks that run whole steps, and so depend on which kernels tuning has chosen."""
        device = self._spec.device
        steps: list[Task] = [*reversed(device.graph_sizes)]
        if device.is_deterministic and self._spec.kernels in CUDA_BACKENDS:
            steps.insert(0, tasks.INVARIANCE)
        if self._has_gpu:
            steps.append(tasks.PROFILE)
        return steps

    def _timeout_s(self, task: Task) -> float:
        needs_nvcc = isinstance(task, str) and provider(self._spec, task) == "flashinfer"
        return FLASHINFER_TIMEOUT_S if needs_nvcc else TASK_TIMEOUT_S

    def _refuse_if_hopeless(self, task: Task, answer: Answer) -> None:
        if answer.is_shortage and not isinstance(task, int):
            advice = "free some"
            if task == tasks.PROFILE:
                advice += ", or lower --max-num-batched-tokens or --max-num-seqs"
            raise StartupError(f"There is too little memory for the self-check ({answer.problem}); {advice}.")
        if task == tasks.INVARIANCE:
            raise StartupError(f"--deterministic cannot be kept on this GPU: {answer.problem}; leave it out.")
        if task == tasks.MEMORY:
            raise StartupError(f"{answer.problem}.")
        if task in (tasks.START, tasks.PROFILE):
            what = "The self-check cannot start" if task == tasks.START else "The profiling step failed"
            raise StartupError(f"{what}: {answer.problem}.")

    def _replace_backend(self, problem: str) -> Outcome:
        spec, fallback = self._spec, _FALLBACKS.get(self._spec.kernels)
        if spec.device.is_named or fallback is None or spec.device.is_deterministic:
            is_told = spec.kernels == "cpu" or "--kernels cpu" in problem
            way_out = "" if is_told else "; to serve without the GPU, use --kernels cpu"
            raise StartupError(f"The {spec.kernels} kernels cannot run: {problem}{way_out}.")
        notice = f"The {fallback} kernels replace the {spec.kernels} kernels, which cannot run: {problem}."
        return Outcome(fallback, spec.device, [notice])

    def _replace_cpu_backend(self, operation: str, problem: str) -> Outcome:
        """One pass never mixes backends, so the reference takes all of it."""
        failure = f"The cpu kernel for {operation} failed its check: {problem}"
        if self._spec.device.is_named:
            raise StartupError(f"{failure}; use --kernels auto or reference.")
        if self._spec.device.is_deterministic:
            raise StartupError(f"{failure}; leave out --deterministic, and the reference kernels serve.")
        return Outcome(
            "reference", self._spec.device, [f"{failure}. The slower reference kernels replace them all."]
        )

    def _replace_library_kernel(self, operation: str, problem: str) -> None:
        """Triton's own kernels replace fla-core's, which is no backend and so was not named by the user."""
        device, failed = self._spec.device, provider(self._spec, operation)
        may_use_fla = self._has_gpu and not device.is_deterministic and importlib.util.find_spec("fla")
        is_fla = may_use_fla and operation == "recurrence" and operation not in device.replaced
        failure = f"The {'fla-core' if is_fla else failed} kernel for {operation} failed its check: {problem}"
        if not is_fla:
            way_out = (
                "to serve without the GPU, use --kernels cpu" if failed == "triton" else "use --kernels auto"
            )
            raise StartupError(f"{failure}; {way_out}.")
        self._notices.append(f"{failure}. The triton kernel replaces it.")
        self._spec = replace(self._spec, device=replace(device, replaced=(*device.replaced, operation)))

    def _stop_outliving(self, problem: str) -> None:
        self._notices.append(
            f"Memory cannot outlive a worker here: {problem}. A recovery loads the weights again, and "
            "recomputes the open requests."
        )
        self._unchecked = [task for task in self._unchecked if task != tasks.CHECKSUMS]
        self._spec = replace(self._spec, device=replace(self._spec.device, outlives=False))

    def _drop_graph(self, size: int, problem: str) -> None:
        """Each failure costs a new process, and a second one points to a cause that all sizes share."""
        device, failure = self._spec.device, f"The graph of {size} tokens failed its check: {problem}"
        if device.is_named:
            raise StartupError(f"{failure}; use --enforce-eager.")
        self._failed_graphs += 1
        sizes = tuple(one for one in device.graph_sizes if one != size and self._failed_graphs == 1)
        self._notices.append(f"{failure}. {'It is left out' if sizes else 'Steps run without graphs'}.")
        self._spec = replace(self._spec, device=replace(device, graph_sizes=sizes))
