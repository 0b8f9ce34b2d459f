"""Resolves the settings as they are given, or else in the nearest way that can run.

Under `-dp N --enable-expert-parallel`, vLLM spreads the experts over all N, so its command lines ask this of
models that no replica could hold. Replicas are kept where they fit, as each can fail alone.
"""

from pathlib import Path

from msgspec.structs import replace

from ninelives.config.media import given_media_flags
from ninelives.config.memory import Memory
from ninelives.config.resolve import Deployment, resolve
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec


def place(model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, memory: Memory) -> Deployment:
    """A model that can run only without its tower serves text alone, unless a flag has asked for media."""
    try:
        return _place_replicas(model, folder, spec, settings, memory)
    except StartupError as error:
        if spec.vision is None or settings.language_model_only:
            raise
        refusal = error
    try:
        deployment = _place_replicas(model, folder, spec, replace(settings, language_model_only=True), memory)
    except StartupError:
        raise refusal from None
    if settings.limit_mm_per_prompt or given_media_flags(settings):
        raise StartupError(f"{refusal} With --language-model-only, text alone can be served.")
    notice = f"Only text is served, as with --language-model-only. With the vision tower: {refusal}"
    return replace(deployment, notices=[notice, *deployment.notices])


def _place_replicas(
    model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, memory: Memory
) -> Deployment:
    """Resolve the settings, or else the same GPUs as one replica. Then the first notice says so."""
    replicas, ranks = settings.data_parallel_size, settings.tensor_parallel_size
    try:
        return resolve(model, folder, spec, settings, memory)
    except StartupError:
        if not (
            replicas > 1 and settings.enable_expert_parallel and spec.experts.layers and memory.is_dedicated
        ):
            raise
    as_one = replace(settings, data_parallel_size=1, tensor_parallel_size=replicas * ranks)
    try:
        deployment = resolve(model, folder, spec, as_one, memory)
    except StartupError as error:
        raise StartupError(
            f"Neither {replicas} replicas nor one of {replicas * ranks} ranks can run. As one: {error}"
        ) from None
    notice = (
        f"{replicas} whole replicas do not fit, so one spreads the experts over all {replicas * ranks} GPUs, "
        f"as with --tensor-parallel-size {replicas * ranks}."
    )
    return replace(deployment, notices=[notice, *deployment.notices])
