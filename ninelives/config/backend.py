"""What depends on the device: the kernels, and the size of a step."""

from ninelives.config.pools import Findings
from ninelives.config.settings import EngineSettings
from ninelives.specs.device import Backend
from ninelives.specs.worker import WorkerSpec

CPU_STEP_TOKENS = 256


def choose_kernels(settings: EngineSettings) -> Backend:
    return "reference" if settings.kernels == "reference" else "cpu"


def default_step_tokens(settings: EngineSettings) -> int:
    return CPU_STEP_TOKENS


def fit_to_backend(worker: WorkerSpec, settings: EngineSettings, findings: Findings) -> WorkerSpec:
    """Settle what only the backend decides."""
    if settings.kernels in ("triton", "flashinfer"):
        findings.problems.append(f"The {settings.kernels} kernels are not built yet; use cpu or reference.")
    return worker
