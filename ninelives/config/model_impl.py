"""What changes for a model that runs through transformers' code: no graphs, one rank, and no fixed bits."""

import os

from msgspec.structs import replace

from ninelives.config.backend import DETERMINISTIC_VARIABLE
from ninelives.config.findings import Findings
from ninelives.config.settings import EngineSettings
from ninelives.models.registry import TRANSFORMERS
from ninelives.models.transformers.structure import Structure
from ninelives.specs.model import ModelSpec
from ninelives.specs.worker import WorkerSpec


def check_model_code(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> None:
    """Raises StartupError, as nothing that is worked out for such settings would be true."""
    if spec.family != TRANSFORMERS:
        return
    structure = Structure.of(spec)
    subject = f"{structure.architecture} runs through transformers' code"
    if (ranks := settings.tensor_parallel_size) > 1:
        findings.problems.append(
            f"{subject}, on one rank and not on {ranks}; leave out --tensor-parallel-size, "
            "and use more GPUs through --data-parallel-size."
        )
    is_in_environment = os.environ.get(DETERMINISTIC_VARIABLE, "").strip() == "1"
    if is_in_environment if settings.deterministic is None else settings.deterministic:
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
