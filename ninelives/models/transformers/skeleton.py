"""Builds transformers' model without its weights, and has it call back for attention and experts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization
from transformers.integrations.moe import ExpertsInterface
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ninelives.models.transformers.structure import Refusal

PAGED = "ninelives"  # transformers knows no mask for it, and so builds none
MASKED = "ninelives_masked"  # the same attention, with the masks that the probe registers
SINK_KEYS = ("s_aux", "sinks")
# These could make transformers fetch code, or replace modules.
_DROPPED_KEYS = ("auto_map", "quantization_config", "fusion_config", "attn_implementation")
_LAYER_KINDS = {
    "chunked_attention": "chunked attention",
    "indexed_attention": "sparse attention, in which an indexer picks the keys",
    "linear_attention": "linear attention or state-space layers",
    "hybrid": "layers with a recurrent state",
    "hybrid_sliding": "layers with a recurrent state",
    "conv": "convolutions over the tokens",
}
_SERVED_KINDS = ("full_attention", "sliding_attention")


class Callbacks(Protocol):
    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """Take [batch, heads, tokens, width], and return [batch, tokens, heads, width]."""

    def run_experts(self, module: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor: ...


_callbacks: ContextVar[Callbacks] = ContextVar("callbacks")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _callbacks.get().attend(module, query, key, value, attention_mask, options), None


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _callbacks.get().run_experts(module, hidden_states, top_k_index, top_k_weights)


transformers.AttentionInterface.register(PAGED, _attend)
transformers.AttentionInterface.register(MASKED, _attend)
ExpertsInterface.register(PAGED, _run_experts)


@contextmanager
def calling_back(callbacks: Callbacks) -> Iterator[None]:
    token = _callbacks.set(callbacks)
    try:
        with torch.no_grad():
            yield
    finally:
        _callbacks.reset(token)


def read_config(text: str) -> Any:
    """Complete config.json as `from_pretrained` does. Raises Refusal."""
    values = _cleaned(transformers.PreTrainedConfig._decode_special_floats(json.loads(text)))
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise Refusal(f"transformers {transformers.__version__} does not know the model_type {kind!s:.60}")
    config = CONFIG_MAPPING[kind](**values)
    if config.is_encoder_decoder:
        raise Refusal("it has an encoder")
    language = config.get_text_config(decoder=True)
    if getattr(language, "prefix_lm", False):
        raise Refusal("its attention is bidirectional over the prompt")
    kinds = getattr(language, "layer_types", None) or ()
    if other := next((one for one in kinds if one not in _SERVED_KINDS), None):
        raise Refusal(f"it has {_LAYER_KINDS.get(other, f'layers of the kind {other}')}")
    return config


def _cleaned(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in values.items()
        if key not in _DROPPED_KEYS and not key.startswith(("_attn_impl", "_experts_impl"))
    }


def _model_class(config: Any) -> Any:
    """Only a class that transformers itself generates text with, and the very one that config.json names."""
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    offered = [table[config.model_type] for table in tables if config.model_type in table]
    named = str(config.architectures[0]) if config.architectures else "".join(offered[:1])
    if same := [name for name in offered if name.lower() == named.lower()]:
        return getattr(transformers, same[0])
    if named in tables[1].values() and isinstance(config, getattr(transformers, named).config_class):
        return getattr(transformers, named)  # the text part of a larger model, saved alone
    if offered:
        raise Refusal(f"the decoder that transformers has for {config.model_type} is {offered[0]}")
    raise Refusal(f"transformers has no decoder for the model_type {config.model_type}")


class AbsentTower(nn.Module):
    """Takes the place of a vision tower that would need timm, which text has no use for."""

    @classmethod
    def _from_config(cls, config: Any, **options: Any) -> "AbsentTower":
        return cls()


def build(config: Any, dtype: torch.dtype) -> Any:
    """Return the model with its parameters and buffers on the meta device. Raises Refusal."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model_class, text = _model_class(config), config.get_text_config(decoder=True)
    if not isinstance(config, model_class.config_class) and isinstance(text, model_class.config_class):
        config = text
    for tower in (getattr(config, key, None) for key in config.sub_configs):
        if modeling_auto.MODEL_MAPPING_NAMES.get(getattr(tower, "model_type", "")) == "TimmWrapperModel":
            transformers.AutoModel.register(type(tower), AbsentTower, exist_ok=True)
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = model_class._from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    for own in _configs(model):
        own._experts_implementation = PAGED
    for module in model.modules():
        if type(module).__name__ == "FalconLinear":  # the same product, written so that it is not seen as one
            module.forward = partial(nn.Linear.forward, module)
    return model.eval()


def use_attention(model: Any, name: str) -> None:
    for config in _configs(model):
        config._attn_implementation = name


def _configs(model: Any) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return list({id(one): one for one in found if isinstance(one, transformers.PreTrainedConfig)}.values())


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill the buffers that no checkpoint holds, such as rope's frequencies, while the rest is still meta."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    names = [name for name, _ in model.named_non_persistent_buffers()]
    for name in names:
        put(model, name, torch.zeros_like(model.get_buffer(name), device="cpu"))
    model.initialize_weights()
    for name in names:
        put(model, name, model.get_buffer(name).to(device))


def put(model: nn.Module, name: str, value: object) -> None:
    """Replace a parameter or a buffer. What is no tensor becomes a plain attribute."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(value, Tensor):
        setattr(module, leaf, value)
    else:
        vars(module).pop(leaf, None)
        module._parameters.pop(leaf, None)
        module._buffers.pop(leaf, None)
        vars(module)[leaf] = value


class Product(NamedTuple):
    """A call of torch that a kernel can stand in for."""

    x: Tensor  # the rows to multiply, or the ids to look up
    weight: Any
    bias: Any = None
    is_lookup: bool = False
    is_transposed: bool = False


def read_product(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    if function is functional.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return Product(named["input"], named["weight"], named.get("bias"))
    if function is torch.addmm and not kwargs:  # as GPT-2's Conv1D calls it
        return Product(args[1], args[2], args[0], is_transposed=True)
    if function is functional.embedding and kwargs.get("max_norm") is None:
        return Product(args[0], args[1], is_lookup=True)
    return None


def describe_error(error: Exception) -> str:
    """Another library's complaint, cut down to end one sentence of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"
