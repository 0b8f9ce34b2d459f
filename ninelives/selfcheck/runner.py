"""Carries out the self-check's tasks."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch

from ninelives.kernels import cuda, open_chosen
from ninelives.kernels.interface import Kernels
from ninelives.selfcheck import tasks
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.checksums import check_checksums
from ninelives.selfcheck.invariance import check_invariance
from ninelives.selfcheck.outliving import check_outliving
from ninelives.selfcheck.profile import Meter, ProfileRun
from ninelives.selfcheck.shapes import reference
from ninelives.specs.device import CUDA_BACKENDS, is_on_cuda
from ninelives.specs.tuning import Candidate
from ninelives.specs.worker import WorkerSpec

if TYPE_CHECKING:
    from ninelives.selfcheck.trials import Trials

GPU_THREADS = 4  # a GPU is checked with more rows


class TaskRunner:
    def __init__(self, spec: WorkerSpec, gpus: int) -> None:
        self._spec = spec
        self._gpus = gpus
        self._reference, self._fp8_reference = reference(), reference(spec.dtype)
        self._integer_references = {bits: reference(None, bits) for bits in (0, 8, 16)}
        # The checks are small, and threads that spin for each other take minutes on a busy machine.
        torch.set_num_threads(min(torch.get_num_threads(), GPU_THREADS if is_on_cuda(spec.kernels) else 1))
        self._kernels: Kernels[Any] | None = None
        self._meter: Meter | None = None
        self._free_bytes = 2**62

    def answer(self, task: tasks.Task) -> tasks.Answer:
        if task == tasks.CANDIDATES:
            return tasks.Answer(candidates=self._trials.candidates())
        return tasks.Answer(self._run(task))

    def _run(self, task: tasks.Task) -> list[int]:
        match task:
            case Candidate():
                return [self._trials.run(task)]
            case tasks.FUSIONS:
                from ninelives.selfcheck.fusions import check_fusions  # it imports Triton

                check_fusions(self._spec, cast(Any, self._kernels), self._reference)
            case tasks.INVARIANCE:
                check_invariance(self._spec)
            case tasks.START:
                pass
            case tasks.OPEN:
                self._kernels = open_chosen(self._spec)
            case tasks.MEMORY:
                # The first GPU comes last, and so is left the current one.
                sizes = [cuda.free_and_total(index) for index in reversed(range(self._gpus))]
                self._meter, self._free_bytes = cuda.Meter(), sizes[-1][0]
                return [min(both) for both in zip(*sizes, strict=True)]
            case tasks.PROFILE:
                return [self._profile_run.reserved_bytes()]
            case tasks.CHECKSUMS:
                check_checksums(self._spec, self._kernels or open_chosen(self._spec))
            case tasks.OUTLIVING:
                check_outliving(self._spec)
            case int():
                self._profile_run.capture(task)
            case _:
                kernels = self._kernels or open_chosen(self._spec)
                check(task, self._spec, kernels, self._reference_for(kernels))
        return []

    def _reference_for(self, kernels: Kernels[Any]) -> Kernels[Any]:
        if self._spec.kernels == "cpu":
            return self._integer_references[cast(Any, kernels.context).int8_input_bits]
        has_fp8 = self._spec.kernels in CUDA_BACKENDS and cast(Any, kernels.context).has_fp8_arithmetic
        return self._fp8_reference if has_fp8 else self._reference

    @cached_property
    def _trials(self) -> "Trials":
        from ninelives.selfcheck.trials import Trials  # it imports Triton

        kernels: Any = self._kernels or open_chosen(self._spec)
        return Trials(self._spec, kernels, self._reference_for(kernels))

    @cached_property
    def _profile_run(self) -> ProfileRun:
        self._kernels = None  # what the checks left on the GPU is no part of a worker
        return ProfileRun(self._spec, self._meter, self._free_bytes)
