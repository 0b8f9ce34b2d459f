"""The kernels' projections, experts and attention, as transformers' code calls them: on torch tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ninelives.errors import InvariantError
from ninelives.kernels.batch import Array, ForwardBatch
from ninelives.kernels.interface import AttentionOptions, Kernels, T
from ninelives.kernels.projections import Routing
from ninelives.models.interface import KvLayer
from ninelives.models.loader import Loader
from ninelives.models.transformers import skeleton
from ninelives.models.transformers.structure import Attention, Experts, Matrix, shape_in
from ninelives.specs.model import ModelSpec


class Bridge(Generic[T]):
    """Converts between a backend's activations and tensors. Only a backend without torch needs copies."""

    def __init__(self, kernels: Kernels[T]) -> None:
        self.kernels = kernels
        self.dtype: torch.dtype = getattr(kernels, "dtype", torch.float32)  # of the activations
        self._launch: Callable[[T], Tensor] | None = getattr(kernels, "as_tensor", None)

    @cached_property
    def _sample(self) -> T:
        return self.kernels.upload(np.zeros((1, 1), np.float32))

    @property
    def is_torch(self) -> bool:
        return isinstance(self._sample, Tensor)

    @property
    def device(self) -> torch.device:
        return self._sample.device if isinstance(self._sample, Tensor) else torch.device("cpu")

    def tensor(self, x: T) -> Tensor:
        if self._launch:
            return self._launch(x)
        return x if isinstance(x, Tensor) else torch.from_numpy(self.kernels.download(x))

    def rows(self, matrix: Tensor) -> T:
        matrix = matrix.to(self.dtype)
        return cast(T, matrix.contiguous()) if self.is_torch else self.kernels.upload(matrix.numpy())

    def integers(self, array: Array) -> Tensor:
        """Read an array of the batch, once the queue has written it."""
        if not isinstance(array, Tensor):
            array = torch.from_numpy(self.kernels.fetch(array).wait()[0])
        return cast(Tensor, array).long()

    def ids(self, tokens: Tensor) -> T:
        return self.kernels.ids(tokens.int() if self._launch else tokens.int().numpy())


class Packed(Generic[T]):
    """Stands in a module for a weight that the kernels hold, and for the bias that they add."""

    def __init__(self, spec: ModelSpec, load: Loader[T], bridge: Bridge[T], matrix: Matrix) -> None:
        self._bridge = bridge
        self._rows, width = shape_in(spec, matrix)
        self.shape = torch.Size((width, self._rows) if matrix.is_transposed else (self._rows, width))
        self.dtype = bridge.dtype
        self._lookup: Callable[[T], T]
        self._multiply: Callable[[T], T]
        if matrix.is_table and matrix.is_head:
            self._lookup, self._multiply = load.vocabulary(matrix.name, None)
        elif matrix.is_table:
            self._lookup = load.table(matrix.name, self._rows, width)
        else:
            self._multiply = load.linear({matrix.name: self._rows}, width, bias=bool(matrix.bias))

    @property
    def device(self) -> torch.device:
        return self._bridge.device

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        product = skeleton.read_product(function, args, kwargs or {})
        if product is None or not isinstance(product.weight, Packed):
            raise InvariantError(f"the model calls {function.__name__} on a weight that the kernels hold")
        return product.weight._compute(product)

    def _compute(self, product: skeleton.Product) -> Tensor:
        bridge, x = self._bridge, product.x
        if product.is_lookup:
            # The kernels check no id, and the tokens that no row has may hold any.
            ids = bridge.ids(x.flatten().clamp(0, self._rows - 1))
            return bridge.tensor(self._lookup(ids)).reshape(*x.shape, -1)
        if not x.numel():  # as for an expert that has no token
            return x.new_empty(*x.shape[:-1], self._rows)
        y = bridge.tensor(self._multiply(bridge.rows(x.reshape(-1, x.shape[-1]))))
        y = y.to(x.dtype).reshape(*x.shape[:-1], self._rows)
        return y.add_(product.bias) if isinstance(product.bias, Tensor) else y


class FusedExperts(Generic[T]):
    """The model has routed. So each pair of a token and an expert is a row that can choose only that one."""

    def __init__(self, load: Loader[T], bridge: Bridge[T], experts: Experts) -> None:
        self._bridge, self._count = bridge, experts.count
        routing = Routing(top_k=1, scoring="softmax", renormalise=True, num_experts=experts.count)
        self._experts = load.experts(experts.name, routing, experts.activation or "silu")

    def __call__(self, module: Any, x: Tensor, topk_ids: Tensor) -> Tensor:
        """Return a row for each pair."""
        bridge, pairs = self._bridge, x.repeat_interleave(topk_ids.shape[1], 0)
        logits = x.new_zeros(len(pairs), self._count).scatter_(1, topk_ids.reshape(-1, 1), 1)
        return bridge.tensor(self._experts(bridge.rows(pairs), bridge.rows(logits), None))


class LoopedExperts(Generic[T]):
    """Runs experts one by one, where the model has its own activation, bias or norm between projections."""

    def __init__(self, load: Loader[T], bridge: Bridge[T], experts: Experts) -> None:
        self._bridge = bridge
        *inward, down = experts.parts
        self._projections = [
            (
                load.linear({f"{name}.{part}": experts.width for part in inward}, experts.hidden),
                load.linear({f"{name}.{down}": experts.hidden}, experts.width),
            )
            for name in (f"{experts.name}.{number}" for number in range(experts.count))
        ]

    def __call__(self, module: Any, x: Tensor, topk_ids: Tensor) -> Tensor:
        bridge, ids = self._bridge, topk_ids.flatten()
        y = x.new_empty(len(ids), x.shape[1])
        for number in ids.unique().tolist():  # type: ignore[no-untyped-call]
            inward, down = self._projections[number]
            (pairs,) = torch.where(ids == number)
            inner = bridge.tensor(inward(bridge.rows(x[pairs // topk_ids.shape[1]])))
            if module.has_bias:
                inner += (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[number]
            inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
            outer = bridge.tensor(down(bridge.rows(inner)))
            y[pairs] = (outer + module.down_proj_bias[number] if module.has_bias else outer).to(y.dtype)
        return module._apply_post_expert_norm(y, ids) if module.has_post_expert_norm else y


class PagedAttention(Generic[T]):
    """Every token is a sequence of its own to the model, and only the cache knows which belong together."""

    def __init__(self, bridge: Bridge[T], layer: Attention, kv_scales: Sequence[float]) -> None:
        self._bridge, self._layer = bridge, layer
        self.kv_scales = kv_scales
        self._options: AttentionOptions | None = None

    def __call__(
        self, qkv: Sequence[Tensor], given: dict[str, Any], batch: ForwardBatch, cache: KvLayer[T]
    ) -> Tensor:
        bridge, width = self._bridge, self._layer.head_dim
        query, _, value = qkv
        options = self._options = self._options or self._read_options(given, query.shape[3])
        parts = [
            one if one.shape[3] == width else functional.pad(one, (0, width - one.shape[3]))
            for one in (qkv[:1] if options.is_shared else qkv)
        ]
        y = bridge.tensor(cache.attend(bridge.rows(torch.cat(parts, 1).flatten(1)), batch, options))
        return y.reshape(len(query), 1, -1, width)[..., : value.shape[3]].to(query.dtype).contiguous()

    def _read_options(self, given: dict[str, Any], key_width: int) -> AttentionOptions:
        """The probe has seen to it that they are the same in every step."""
        sinks = next((given[key] for key in skeleton.SINK_KEYS if given.get(key) is not None), None)
        return AttentionOptions(
            scale=key_width**-0.5 if given.get("scaling") is None else float(given["scaling"]),
            soft_cap=self._layer.soft_cap,
            sinks=None if sinks is None else self._bridge.kernels.send(sinks.flatten().float().cpu().numpy()),
            k_scale=self.kv_scales[0],
            v_scale=self.kv_scales[1],
            is_shared=self._layer.source is not None,
        )
