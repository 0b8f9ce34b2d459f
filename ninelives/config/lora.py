"""Resolves the LoRA flags: the worker's slots, the adapters to load at the start, and what the host holds."""

import msgspec

from ninelives.config.declarations import flag
from ninelives.config.findings import Findings
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.lora import adaptable_modules
from ninelives.models.registry import TRANSFORMERS
from ninelives.specs.lora import LoraSpec
from ninelives.specs.model import Dtype, ModelSpec

MAX_NAME_CHARS = 256
ADAPTERS_PER_SLOT = 4  # that the host holds by default

_DEPENDENT = (
    "lora_modules",
    "max_loras",
    "max_lora_rank",
    "max_cpu_loras",
    "lora_dtype",
    "lora_target_modules",
)


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # vLLM only shows it


def resolve_lora(
    spec: ModelSpec, settings: EngineSettings, names: tuple[str, ...], dtype: Dtype, findings: Findings
) -> LoraSpec | None:
    if not settings.enable_lora:
        defaults = EngineSettings()
        if settings.lora_modules:
            findings.problems.append("--lora-modules needs --enable-lora.")
        elif given := [
            flag(name) for name in _DEPENDENT if getattr(settings, name) != getattr(defaults, name)
        ]:
            findings.notices.append(f"Without --enable-lora, {' and '.join(given)} can have no effect.")
        return None
    lora = LoraSpec(
        slots=settings.max_loras,
        rank=settings.max_lora_rank,
        dtype=settings.lora_dtype or dtype,
        targets=settings.lora_target_modules,
    )
    is_served = spec.family != TRANSFORMERS and spec.pooling is None
    every = adaptable_modules(spec, msgspec.structs.replace(lora, targets=())) if is_served else {}
    if not every:
        findings.problems.append(
            "--enable-lora needs a generating model of a native family; merge the adapter into the weights."
        )
        return None
    known = sorted({name.split(".")[-1] for name in every})
    if unknown := [name for name in lora.targets if name not in known]:
        findings.problems.append(f"--lora-target-modules cannot be {unknown[0]:.80}; use {', '.join(known)}.")
    _check_modules(settings, names, findings)
    return lora


def initial_adapters(settings: EngineSettings) -> list[tuple[str, str]]:
    """The name and the path of each of `--lora-modules`. Raises StartupError."""
    return [_read_module(text) for text in settings.lora_modules]


def max_host_adapters(settings: EngineSettings) -> int:
    return settings.max_cpu_loras or max(ADAPTERS_PER_SLOT * settings.max_loras, len(settings.lora_modules))


def name_problem(name: str, served: tuple[str, ...]) -> str | None:
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        return f"An adapter's name must have from 1 to {MAX_NAME_CHARS} printable characters."
    return f"{name} is a name of the model; give the adapter another." if name in served else None


def _check_modules(settings: EngineSettings, served: tuple[str, ...], findings: Findings) -> None:
    try:
        names = [name for name, _ in initial_adapters(settings)]
    except StartupError as error:
        findings.problems.append(str(error))
        return
    findings.problems += filter(None, (name_problem(name, served) for name in names))
    if repeated := [name for name in names if names.count(name) > 1]:
        findings.problems.append(f"--lora-modules names {repeated[0]:.80} twice; give each its own name.")
    if (needed := max(len(names), settings.max_loras)) > max_host_adapters(settings):
        findings.problems.append(
            f"--max-cpu-loras is {settings.max_cpu_loras}, and must cover --max-loras and --lora-modules; "
            f"raise it to {needed}."
        )


def _read_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(text, type=_Module)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(f"--lora-modules cannot be {text!r:.200}: {error}.") from None
        name, path = module.name, module.path
    if not (name and path):
        raise StartupError(
            f"""--lora-modules cannot be {text!r:.200}; use NAME=PATH or {{"name": ..., "path": ...}}."""
        )
    return name, path
