"""Runs a model that has no weights, and notes what it does with each parameter and asks of attention.

Every product is stood in for by a cheap function of its row, so a pass takes no memory whatever the model's
size, and still shows which inputs reach which results.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface, DynamicCache
from transformers.pytorch_utils import Conv1D

from ninelives.models.transformers import skeleton
from ninelives.models.transformers.skeleton import Product
from ninelives.models.transformers.structure import Refusal

MAX_PLAIN_VALUES = 1 << 26  # of one parameter that torch, and no kernel, computes with
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of the batch, head, query and key
_METADATA = ("dtype", "device", "shape")  # what a matrix that the kernels hold can still tell
_MASK_ATTRIBUTE = "traced_function"


class AttentionCall(NamedTuple):
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]

    @property
    def mask_function(self) -> MaskFunction | None:
        """The function behind the mask, or None if transformers' masking functions did not make it."""
        return getattr(self.mask, _MASK_ATTRIBUTE, None)


@dataclass
class Pass:
    attention: list[AttentionCall] = field(default_factory=list)
    experts: dict[nn.Module, int] = field(default_factory=dict)  # with the attention calls before each
    last_product: str = ""  # its weight
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    def by_token(self) -> Tensor:
        """All that the pass computed for each token, as one row."""
        heads = (one.transpose(1, 2) for call in self.attention for one in call[1:4])
        tokens = self.logits[..., 0].numel()
        return torch.cat([one.reshape(tokens, -1) for one in (*heads, self.logits)], 1).nan_to_num()


class ForgetfulCache(DynamicCache):
    """Keeps nothing, and claims to have seen so many tokens."""

    def __init__(self, config: Any, seen: int = 0) -> None:
        super().__init__(config=config)
        self._seen = seen

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._seen


def _traced_mask(batch_size: int, q_length: int, mask_function: MaskFunction, **_: Any) -> Tensor:
    mask = torch.zeros(batch_size, 1, q_length, q_length)
    setattr(mask, _MASK_ATTRIBUTE, mask_function)
    return mask


AttentionMaskInterface.register(skeleton.MASKED, _traced_mask)


class Tracer(TorchFunctionMode):
    """Takes the model over. Each tensor goes by the first of its names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        skeleton.compute_buffers(model, torch.device("cpu"))
        tied = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tied[id(tensor)].append((name, tensor))
        self.names = {own[0][0]: tuple(name for name, _ in own) for own in tied.values()}
        self.tensors = {own[0][0]: _hollow(own[0][1]) for own in tied.values()}
        for name, tensor in self.tensors.items():
            for alias in self.names[name]:
                skeleton.put(model, alias, tensor)
        self._by_id = {id(tensor): name for name, tensor in self.tensors.items()}
        self.products: dict[str, list[Product]] = defaultdict(list)  # by their weights
        self.touched: set[str] = set()  # by anything else, but for being a product's bias
        self._pass = Pass()

    def name_of(self, tensor: object) -> str | None:
        return self._by_id.get(id(tensor))

    def owner(self, name: str) -> nn.Module:
        module: nn.Module = self.model.get_submodule(name.rpartition(".")[0])
        return module

    def is_matrix(self, name: str | None) -> bool:
        """Whether it is the weight of a kind of module that the kernels serve."""
        return bool(name and name.endswith(".weight")) and isinstance(
            self.owner(name or ""), nn.Linear | nn.Embedding | Conv1D
        )

    def run(self, attention: str, **inputs: Any) -> Pass:
        self._pass = Pass()
        skeleton.use_attention(self.model, attention)
        with skeleton.calling_back(self), self:
            self._pass.logits = self.model(**inputs, return_dict=True).logits
        return self._pass

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """No token sees another."""
        self._pass.attention.append(AttentionCall(module, query, key, value, mask, options))
        self._touch(options.values())
        if (
            key.shape[2] != query.shape[2]
            or query.shape[1] % key.shape[1]
            or value.shape[:3] != key.shape[:3]
        ):
            raise Refusal("its attention has other keys than one for each token and group of heads")
        return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2).contiguous()

    def run_experts(self, module: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        self._pass.experts[module] = len(self._pass.attention)
        return x.sin() * topk_weights.sum(1, keepdim=True)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        product = skeleton.read_product(func, args, kwargs)
        if product and (name := self.name_of(product.weight)) and self.is_matrix(name):
            self._touch([product.x])
            self.products[name].append(product)
            self._pass.last_product = name
            return _stand_in(product)
        if getattr(getattr(func, "__self__", None), "__name__", None) not in _METADATA:
            self._touch([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def _touch(self, values: Any) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._touch(value)
            elif name := self.name_of(value):
                if value.numel() > MAX_PLAIN_VALUES:
                    raise Refusal(
                        f"it uses {name} outside a linear layer and transformers' experts interface"
                    )
                self.touched.add(name)


def _hollow(tensor: Tensor) -> Tensor:
    """One value in the tensor's shape."""
    one = torch.full((), 0.5 if tensor.is_floating_point() else 1, dtype=tensor.dtype).expand(tensor.shape)
    return nn.Parameter(one, requires_grad=False) if isinstance(tensor, nn.Parameter) else one


def _stand_in(product: Product) -> Tensor:
    rows, width = product.weight.shape[:: -1 if product.is_transposed else 1]
    if not product.is_lookup:
        outputs = torch.arange(rows)
        return (product.x[..., outputs % width] + outputs).sin()
    if product.x.numel() and not 0 <= product.x.min() <= product.x.max() < rows:
        raise IndexError(f"an embedding of {rows} rows is asked for the row {int(product.x.max())}")
    return (product.x[..., None] + 0.1 * torch.arange(width)).sin()
