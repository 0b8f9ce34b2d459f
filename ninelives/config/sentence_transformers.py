"""Reads what sentence-transformers saves beside a model, in its old layout and in its new one."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from ninelives.errors import StartupError
from ninelives.specs.model import Size
from ninelives.specs.pooling import Dense, PoolingMethod

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = "sentence_*_config.json"
TOKENIZER_FILE = "tokenizer_config.json"
CONFIGURED = ("Pooling", "Dense", "LogitScore")  # the modules that have a config.json

_METHODS: dict[str, PoolingMethod] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_OLD_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
_ORDER = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")
_POOLED = "sentence_embedding"

_File = TypeVar("_File")


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of the model's own goes by its whole name, and so is never taken for the library's."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class ModelFile(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


class _TemplateOptions(msgspec.Struct, forbid_unknown_fields=True):
    add_generation_prompt: bool = False


class _Processing(msgspec.Struct, forbid_unknown_fields=True):
    chat_template: _TemplateOptions = msgspec.field(default_factory=_TemplateOptions)


class TransformerFile(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: _Processing = msgspec.field(default_factory=_Processing)


class _TokenizerFile(msgspec.Struct):
    model_max_length: float | None = None  # "no limit" is written as 1e30


class _DenseFile(msgspec.Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = _POOLED


class _LogitScoreFile(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


class Files(NamedTuple):
    method: PoolingMethod | None
    includes_prompt: bool
    dense: tuple[Dense, ...]
    normalises: bool
    label_tokens: tuple[int, ...]
    max_length: int | None
    transformer: TransformerFile
    model: ModelFile


def read_modules(folder: Path) -> list[Module]:
    """Raises StartupError."""
    path = folder / MODULES_FILE
    modules = _read(path, list[Module]) if path.exists() else []
    if strays := [one.path for one in modules if one.path == ".." or "/" in one.path or "\0" in one.path]:
        raise StartupError(f"{path} names {strays[0]!r}, which is not a folder beside it.")
    return modules


def read_files(folder: Path) -> Files:
    modules = [one for one in read_modules(folder) if one.kind != "Dropout"]
    _check_modules(modules)
    configs = {
        kind: [folder / one.path / "config.json" for one in modules if one.kind == kind] for kind in _ORDER
    }
    transformer = next((_read(one, TransformerFile) for one in sorted(folder.glob(TRANSFORMER_FILES))), None)
    transformer = transformer or TransformerFile()
    model = _read(folder / MODEL_FILE, ModelFile) if (folder / MODEL_FILE).exists() else ModelFile()
    has_prompts = any(model.prompts.values())
    method, includes_prompt = next((_pooling(path, has_prompts) for path in configs["Pooling"]), (None, True))
    return Files(
        method=method,
        includes_prompt=includes_prompt,
        dense=tuple(map(_dense, configs["Dense"])),
        normalises=bool(configs["Normalize"]),
        label_tokens=next(map(_label_tokens, configs["LogitScore"]), ()),
        max_length=transformer.max_seq_length or _tokenizer_limit(folder / TOKENIZER_FILE),
        transformer=transformer,
        model=model,
    )


def _check_modules(modules: list[Module]) -> None:
    kinds = [one.kind for one in modules]
    if unknown := [kind for kind in kinds if kind not in _ORDER]:
        raise StartupError(
            f"{MODULES_FILE} lists the module {unknown[0]}; the supported ones are {', '.join(_ORDER)}."
        )
    if kinds != sorted(kinds, key=_ORDER.index):
        raise StartupError(
            f"{MODULES_FILE} lists {', '.join(kinds)}; the only supported order is {', '.join(_ORDER)}."
        )


def _pooling(path: Path, has_prompts: bool) -> tuple[PoolingMethod, bool]:
    """The method, and whether it takes in the tokens of a prompt."""
    config = _read(path, dict[str, Any])
    flagged = (key for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set)
    modes = config.get("pooling_mode") or [
        _OLD_MODES.get(key, key.removeprefix("pooling_mode_")) for key in flagged
    ]
    mode = " and ".join(map(str, modes if isinstance(modes, list) else [modes])) or "mean"
    if mode not in _METHODS:
        raise StartupError(f"{path} asks for {mode} pooling; only one of {', '.join(_METHODS)} is supported.")
    includes_prompt = config.get("include_prompt") is not False or mode == "lasttoken"
    if has_prompts and not includes_prompt:
        raise StartupError(
            f"{path} leaves the prompt out of the pooling (include_prompt), which is not supported."
        )
    return _METHODS[mode], includes_prompt


def _dense(path: Path) -> Dense:
    config, inner = _read(path, _DenseFile), path.parent.name
    activation = config.activation_function.rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise StartupError(
            f"{path} asks for the activation {activation}; only Tanh and Identity are supported."
        )
    if config.use_residual or config.module_input_name != _POOLED:
        raise StartupError(f"{path} sets use_residual or module_input_name, which are not supported.")
    return Dense(
        name=f"{inner}.linear",
        in_features=config.in_features,
        out_features=config.out_features,
        has_bias=config.bias,
        has_tanh=activation == "Tanh",
        folder=inner,
    )


def _label_tokens(path: Path) -> tuple[int, ...]:
    config = _read(path, _LogitScoreFile)
    return tuple(one for one in (config.false_token_id, config.true_token_id) if one is not None)


def _tokenizer_limit(path: Path) -> int | None:
    limit = _read(path, _TokenizerFile).model_max_length if path.exists() else None
    return int(limit) if limit and 0 < limit < 2**31 else None


def _read(path: Path, kind: type[_File]) -> _File:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be used: {error}.") from None
