"""Decides whether a model generates, embeds or scores, and how it pools, from its files and the flags."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ninelives.config.findings import Findings
from ninelives.config.sentence_transformers import Files, read_files, read_modules
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.reading import architecture_of, native_families
from ninelives.specs.model import ModelSpec, Size
from ninelives.specs.pooling import Dense, PoolingMethod, PoolingSpec, PoolingTask

Config = dict[str, Any]

_CLASSIFIER = "ForSequenceClassification"
_ENDINGS = (_CLASSIFIER, "ForCausalLM", "ForMaskedLM", "Model")
_CONVERTED: dict[str, PoolingTask] = {"embed": "embed", "classify": "score"}
_METHODS: dict[str, PoolingMethod] = {"CLS": "cls", "MEAN": "mean", "LAST": "last"}


class _PoolerConfig(msgspec.Struct, forbid_unknown_fields=True):
    """`--pooler-config`. vLLM has had several names for the first two."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    dimensions: Size | None = None


class _Keys(msgspec.Struct):
    """The keys of config.json that bear on pooling."""

    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    classifier_from_token: list[str] | None = None
    matryoshka_dimensions: list[Size] | None = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


def pooling_task(folder: Path, config: Config, settings: EngineSettings) -> PoolingTask | None:
    """Return None for a model that generates. Raises StartupError."""
    architecture, converted = architecture_of(config), _CONVERTED.get(settings.convert)
    has_no_head = architecture.endswith("Model") and _native(architecture, "embed") is not None
    if settings.runner == "generate":
        if converted:
            raise StartupError(f"--convert {settings.convert} makes a pooling model; use --runner pooling.")
        if has_no_head or architecture.endswith(_CLASSIFIER):
            raise StartupError(f"{architecture} cannot generate; leave out --runner generate.")
        return None
    if converted:
        return converted
    kinds = {module.kind for module in read_modules(folder)}
    if "Pooling" in kinds or has_no_head:
        return "embed"
    if architecture.endswith(_CLASSIFIER):
        return "score"
    if settings.runner == "pooling":
        return "score" if "LogitScore" in kinds or config.get("classifier_from_token") else "embed"
    return None


def backbone(config: Config, task: PoolingTask, settings: EngineSettings) -> Config:
    """The configuration, under the architecture by which a native family knows it."""
    architecture = architecture_of(config)
    if (native := _native(architecture, task)) is None:
        raise StartupError(
            f"{architecture} cannot be served to {task}; that takes BERT, RoBERTa, XLM-RoBERTa or a decoder "
            "with a native family, such as Qwen3, in a checkpoint for text alone."
        )
    if settings.model_impl == "transformers":
        raise StartupError("A pooling model runs only natively; leave out --model-impl transformers.")
    return config | {"architectures": [native]}


def with_pooling(
    spec: ModelSpec, task: PoolingTask, folder: Path, config: Config, settings: EngineSettings
) -> ModelSpec:
    findings, files = Findings(), read_files(folder)
    flag = findings.read_keys("--pooler-config", settings.pooler_config or {}, _PoolerConfig)
    keys = findings.read_keys("config.json", config, _Keys)
    if flag is None or keys is None:
        raise findings.refusal()
    own = spec.pooling or PoolingSpec(task=task, method="last")
    pooling = _embedder(own, files, keys) if task == "embed" else _scorer(own, files, keys, spec)
    activations = (flag.use_activation, flag.normalize, flag.activation, pooling.use_activation)
    prompts = {name: text or "" for name, text in files.model.prompts.items()}
    pooling = replace(
        pooling,
        method=_METHODS.get(flag.pooling_type or flag.seq_pooling_type or "", pooling.method),
        use_activation=next(one for one in activations if one is not None),
        dimensions=flag.dimensions or pooling.dimensions,
        max_length=files.max_length and min(files.max_length, spec.max_length),
        lower_case=files.transformer.do_lower_case,
        adds_generation_prompt=files.transformer.processing_kwargs.chat_template.add_generation_prompt,
        prompts=tuple(prompts.items()),
        default_prompt=prompts.get(files.model.default_prompt_name or "", ""),
    )
    _check(pooling, spec)
    # A decoder whose logits are never read is loaded as if it were tied, and so without its own head.
    is_tied = spec.tie_embeddings or not (spec.is_encoder or pooling.label_tokens)
    return replace(spec, pooling=pooling, tie_embeddings=is_tied, vision=None)


def _native(architecture: str, task: PoolingTask) -> str | None:
    ending = next((one for one in _ENDINGS if architecture.endswith(one)), None)
    stem = architecture.removesuffix(ending or "")
    names = (stem + (_CLASSIFIER if task == "score" else "Model"), f"{stem}ForCausalLM")
    return next((name for name in names if name in native_families()), None)


def _embedder(own: PoolingSpec, files: Files, keys: _Keys) -> PoolingSpec:
    """With no files to say otherwise, the defaults are vLLM's."""
    return replace(
        own,
        method=files.method or own.method,
        includes_prompt=files.includes_prompt,
        head=files.dense,
        use_activation=files.normalises or not files.method,
        dimensions=files.model.truncate_dim,
        matryoshka_dimensions=tuple(keys.matryoshka_dimensions or ()),
        uses_template="message" in files.transformer.modality_config,
    )


def _scorer(own: PoolingSpec, files: Files, keys: _Keys, spec: ModelSpec) -> PoolingSpec:
    if files.method or files.dense:
        raise StartupError(
            "A reranker with Pooling or Dense modules is not supported; it needs a classifier."
        )
    labels = () if spec.is_encoder else tuple(keys.classifier_from_token or files.label_tokens)
    count = keys.num_labels or len(keys.id2label or ()) or 2
    if len(labels) > 2 or (not labels and count != 1):
        raise StartupError(
            f"A score needs a classifier with one label, and this model has {len(labels) or count}; for "
            """a language model, give --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
        )
    named = (
        files.model.activation_fn
        or (keys.sentence_transformers or {}).get("activation_fn")
        or keys.sbert_ce_default_activation_function
    )
    if (activation := str(named or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(f"The scores' activation must be Sigmoid or Identity, and not {activation}.")
    score = Dense(name="score", in_features=spec.hidden_size, out_features=1, has_bias=False)
    head = () if labels else own.head or (score,)
    return replace(own, head=head, label_tokens=labels, has_sigmoid=activation == "Sigmoid")


def _check(pooling: PoolingSpec, spec: ModelSpec) -> None:
    if not spec.is_encoder and pooling.method != "last":
        raise StartupError(
            f"A decoder is pooled by its last token, and {pooling.method} pooling is not supported."
        )
    width = spec.hidden_size
    for dense in pooling.head:
        if dense.in_features != width:
            raise StartupError(f"{dense.name} takes {dense.in_features} values, but is given {width}.")
        width = dense.out_features
    if (pooling.dimensions or 0) > pooling.width(spec.hidden_size):
        raise StartupError(
            f"dimensions is {pooling.dimensions}, and the model gives only {pooling.width(spec.hidden_size)}."
        )


def check_pooling(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> None:
    """Raises StartupError for flags that leave nothing to plan."""
    if not spec.pooling:
        if settings.pooler_config:
            findings.problems.append("--pooler-config is for a pooling model; add --runner pooling.")
        return
    if settings.speculative_config:
        findings.problems.append("A pooling model has no tokens to draft; leave out --speculative-config.")
    if spec.is_encoder and (ranks := settings.tensor_parallel_size) > 1:
        findings.problems.append(
            f"An encoder runs on one rank, and not on {ranks}; use --data-parallel-size in place of "
            "--tensor-parallel-size."
        )
    if findings.problems:
        raise findings.refusal()
    is_sized = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
    if spec.is_encoder and (is_sized or settings.kv_cache_dtype != "auto"):
        findings.notices.append("An encoder has no KV cache, so the flags for that have no effect.")
