"""What changes for a model that runs through transformers' code: no graphs, one rank, and no fixed bits."""

from msgspec.structs import replace

from ninelives.config.backend import DETERMINISTIC_VARIABLE, wants_determinism
from ninelives.config.findings import Findings
from ninelives.config.settings import EngineSettings
from ninelives.models.registry import TRANSFORMERS
from ninelives.models.transformers.structure import Structure
from ninelives.specs.model import ModelSpec
from ninelives.specs.worker import WorkerSpec


def check_model_code(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> None:
    """Raises StartupError at once for settings that cannot work, since later findings would mislead."""
    if spec.family != TRANSFORMERS:
        return
    structure = Structure.of(spec)
    subject = f"{structure.architecture} runs through transformers' code"
    if (ranks := settings.tensor_parallel_size) > 1:
        findings.problems.append(
            f"{subject}, on one rank and not on {ranks}; leave out --tensor-parallel-size, "
            "and use more GPUs through --data-parallel-size."
        )
    if wants_determinism(settings):
        findings.problems.append(
            f"{subject}, whose last bits depend on the batch; "
            f"leave out --deterministic and {DETERMINISTIC_VARIABLE}."
        )
    if findings.problems:
        raise findings.refusal()
    findings.notices.append(
        f"{subject}, with this engine's attention and linear layers, and is compared with transformers' own "
        "attention at start-up. Prefix caching, chunked prefill, preemption, n-gram drafts, grammars, "
        "quantisation and recovery hold. CUDA graphs, fused kernels, tensor parallelism and results that are "
        "the same to the bit in any batch do not."
    )
    if structure.has_long_rope:
        findings.notices.append(
            f"The context is at most {structure.max_length} tokens, because past that LongRoPE turns the "
            "earlier tokens otherwise, which cached keys cannot follow."
        )


def without_graphs(worker: WorkerSpec) -> WorkerSpec:
    """transformers' code may read the device between two kernels, which no graph can hold.

    A pooling model has no decode steps to capture.
    """
    if worker.model.family != TRANSFORMERS and not worker.model.pooling:
        return worker
    return replace(worker, device=replace(worker.device, graph_sizes=()))
