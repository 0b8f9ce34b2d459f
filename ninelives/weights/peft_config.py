"""Reads a PEFT adapter's adapter_config.json, and refuses by name whatever is not plain LoRA."""

import math
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
import regex
from msgspec import Meta

from ninelives.errors import StartupError

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 1 << 20
MAX_MATCHING_S = 10.0  # for all of an adapter's patterns, which are anyone's regular expressions
MAX_PATTERN_CHARS = 1 << 14
MAX_REPEATS = 1000  # the product of a pattern's counts, as its compiler unrolls them

_MERGE = "merge the adapter into its model with merge_and_unload, and serve that"
_UNSERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "lora_bias": "a bias on B",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on parameters, such as routed experts",
    "layer_replication": "repeated layers",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's layers",
}
# These describe the training, or matter only beside a setting that is refused. PEFT itself sets
# fan_in_fan_out back for a linear layer.
_HARMLESS = frozenset({
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "loftq_config", "eva_config",
    "corda_config", "astra_config", "lora_ga_config",
})  # fmt: skip
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights when the adapter is loaded.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")

_Rank = Annotated[int, Meta(ge=1)]
_Names = list[str] | str | None


class _Fields(msgspec.Struct, kw_only=True):
    """The defaults are PEFT's."""

    peft_type: str
    task_type: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: _Names = None
    bias: str = "none"
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False


class PeftConfig:
    """Modules are named as in the model that the adapter was trained on. Every call raises StartupError."""

    def __init__(self, folder: Path) -> None:
        given = _read_json(folder / CONFIG_FILE)
        if (kind := given.get("peft_type")) != "LORA":
            raise StartupError(f"its peft_type is {kind!r:.40}, and only LORA is served.")
        _refuse_unserved(given)
        try:
            self._fields = fields = msgspec.convert(given, _Fields)
        except msgspec.ValidationError as error:
            raise StartupError(f"its {CONFIG_FILE} is not valid: {error}.") from None
        _refuse_values(fields)
        self.ties_weights = fields.ensure_weight_tying
        self._patterns: dict[str, regex.Pattern[str]] = {}
        self._left_s = MAX_MATCHING_S

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        fields = self._fields
        rank = int(self._for_module(fields.rank_pattern, module, fields.r))
        alpha = self._for_module(fields.alpha_pattern, module, fields.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if fields.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT gives this module factors. It would pass over the tensors of any other."""
        fields, names = self._fields, self._fields.target_modules
        if fields.exclude_modules and self._names(fields.exclude_modules, module):
            return False
        if not names or names == "all-linear" or (isinstance(names, list) and module in names):
            return True
        return self._names(names, module) and (isinstance(names, str) or self._is_in_layers(module))

    def _names(self, names: list[str] | str, module: str) -> bool:
        if isinstance(names, str):
            return self._match(names, module) is not None
        return f".{module}".endswith(tuple(f".{name}" for name in names))

    def _is_in_layers(self, module: str) -> bool:
        layers, lists = self._fields.layers_to_transform, self._fields.layers_pattern
        if layers is None or layers == []:
            return True
        for name in [lists] if isinstance(lists, str) and lists else lists or ["[^.]*"]:
            if found := self._match(rf"(?:.*?\.)??{name}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"] or -1) in ([layers] if isinstance(layers, int) else layers)
        return False

    def _for_module(self, values: dict[str, Any] | None, module: str, default: float) -> float:
        """The first key that matches the module's last words decides."""
        matching = (value for key, value in (values or {}).items() if self._match(rf"(.*\.)?({key})", module))
        return float(next(matching, default))

    def _match(self, pattern: str, module: str) -> regex.Match[str] | None:
        began = time.thread_time()
        try:
            if self._left_s <= 0:
                raise TimeoutError
            if pattern not in self._patterns:
                self._patterns[pattern] = _compile(pattern)
            return self._patterns[pattern].fullmatch(module, concurrent=True, timeout=self._left_s)
        except TimeoutError:
            raise StartupError(
                f"its patterns take more than {MAX_MATCHING_S:g} s to match, as {pattern!r:.80} does; "
                "simplify them."
            ) from None
        finally:
            self._left_s -= time.thread_time() - began


def _compile(pattern: str) -> regex.Pattern[str]:
    counts = (max(int(count[:9]), 1) for count in regex.findall(r"\{\s*0*(\d+)", pattern))
    if len(pattern) > MAX_PATTERN_CHARS or math.prod(counts) > MAX_REPEATS or "(?x" in pattern:
        raise StartupError(f"its pattern {pattern!r:.80} is too large; simplify it.")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, ValueError) as error:
        raise StartupError(f"its pattern {pattern!r:.80} is no regular expression: {error}.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise StartupError(f"it has no {CONFIG_FILE}; give the folder that PEFT's save_pretrained wrote.")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise StartupError(f"its {CONFIG_FILE} has more than {MAX_CONFIG_BYTES} bytes.")
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StartupError(f"its {CONFIG_FILE} cannot be read: {error}.") from None


def _refuse_unserved(given: dict[str, Any]) -> None:
    for key, value in given.items():
        is_set = bool(value) or (key in _UNSERVED and key.endswith("_config") and value is not None)
        if key in _UNSERVED and is_set:
            raise StartupError(f"it sets {key}, for {_UNSERVED[key]}, which is not served; {_MERGE}.")
        if is_set and key not in _HARMLESS and key not in _Fields.__struct_fields__:
            raise StartupError(
                f"it sets {key:.80}, which this release does not know; if that changes nothing, remove it "
                f"from {CONFIG_FILE}."
            )


def _refuse_values(fields: _Fields) -> None:
    if fields.task_type not in _TASKS:
        raise StartupError(f"its task_type is {fields.task_type:.40}, and only CAUSAL_LM is served.")
    if fields.bias != "none":
        raise StartupError(f"it sets bias to {fields.bias:.40}, and trained biases are not served; {_MERGE}.")
    init = fields.init_lora_weights
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise StartupError(
            f"its init_lora_weights is {init:.40}, which changes the base's weights; convert it with "
            f"path_initial_model_for_weight_conversion, or {_MERGE}."
        )
