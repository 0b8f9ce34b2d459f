"""Sorts a traced model's parameters: the kernels', torch's, and those that text never uses."""

from itertools import takewhile
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ninelives.models.transformers.structure import Experts, Matrix, Plain, Refusal
from ninelives.models.transformers.tracing import Pass, Tracer
from ninelives.specs.model import Activation

HEAD = "lm_head"  # the name by which the formats know it
_GATE_INPUTS = torch.linspace(-200, 200, 4001)  # far enough out to meet any clamp


class Inventory:
    """Raises Refusal."""

    def __init__(self, tracer: Tracer, first: Pass) -> None:
        self._tracer, self._head = tracer, first.last_product
        modules = {module: name for name, module in tracer.model.named_modules()}
        # A parameter among the layers counts as used, since it may be an expert's that no token went to.
        callers = [modules[call.module].split(".")[:-1] for call in first.attention]
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*callers, strict=False))
        self._layers = "".join(f"{part}." for part, *_ in shared)
        if not self._head:
            raise Refusal("its head is no linear layer")
        self.vocab_size, self.hidden_size = self._vocabulary(first)
        self.matrices = tuple(
            self._matrix(name)
            for name in tracer.tensors
            if tracer.is_matrix(name) and name not in tracer.touched and self._is_used(name)
        )
        idle = {one: 0 for one, name in modules.items() if _is_experts(one) and name.startswith(self._layers)}
        self.experts = self._alike(
            [
                _read_experts(modules[module], module, calls)
                for module, calls in (idle | first.experts).items()
            ]
        )
        taken = {name for matrix in self.matrices for name in (*matrix.parameters, matrix.bias)}
        taken.update(*(experts.parameters for experts in self.experts))
        rest = {
            name: Plain(tracer.names[name], tuple(tensor.shape))
            for name, tensor in tracer.tensors.items()
            if name not in taken and tensor.numel()
        }
        self.plain = tuple(plain for name, plain in rest.items() if self._is_used(name))
        self.unused = tuple(plain for name, plain in rest.items() if not self._is_used(name))
        for name, *_ in (plain.parameters for plain in self.plain):
            if not tracer.tensors[name].is_floating_point():
                raise Refusal(f"its tensor {name} holds integers")

    def _is_used(self, name: str) -> bool:
        tracer = self._tracer
        if name in tracer.touched or name in tracer.products or name.startswith(self._layers):
            return True
        return any(use.bias is tracer.tensors[name] for uses in tracer.products.values() for use in uses)

    def _vocabulary(self, first: Pass) -> tuple[int, int]:
        """The logits may be fewer than the head's rows, which the worker then pads them to."""
        tracer = self._tracer
        vocab_size = tracer.tensors[self._head].shape[0]
        rows, width = tracer.model.get_input_embeddings().weight.shape
        if not first.logits.shape[-1] <= vocab_size <= rows or first.logits.ndim != 3:
            raise Refusal("its logits are not those of the tokens that it embeds")
        return vocab_size, width

    def _matrix(self, name: str) -> Matrix:
        tracer = self._tracer
        owners = [tracer.owner(alias) for alias in tracer.names[name]]
        is_table = any(isinstance(owner, nn.Embedding) for owner in owners)
        is_transposed, is_head = isinstance(owners[0], Conv1D), name == self._head
        out_features, in_features = tracer.tensors[name].shape[:: -1 if is_transposed else 1]
        for use in tracer.products.get(name, ()):
            if use.is_transposed != is_transposed or not (
                use.is_lookup == is_table or (is_table and is_head)
            ):
                raise Refusal(f"it uses {name} in more ways than one")
        if is_table and is_head and in_features != self.hidden_size:
            raise Refusal("its head is tied to another embedding than its tokens'")
        return Matrix(
            name=HEAD if is_head and not is_table else name.removesuffix(".weight"),
            parameters=tracer.names[name],
            out_features=out_features,
            in_features=in_features,
            bias="" if is_table else self._bias_of(name),
            is_table=is_table,
            is_head=is_head,
            is_transposed=is_transposed,
        )

    def _bias_of(self, name: str) -> str:
        """The kernel adds a bias that is its module's alone, and that every product adds."""
        tracer = self._tracer
        bias = getattr(tracer.owner(name), "bias", None)
        own = tracer.name_of(bias)
        if not own or own in tracer.touched or len(tracer.names[own]) + len(tracer.names[name]) > 2:
            return ""
        return own if all(use.bias is bias for use in tracer.products.get(name, ())) else ""

    def _alike(self, found: list[Experts]) -> tuple[Experts, ...]:
        """A spec has one shape of experts for the kernel. Any others run one by one."""

        def kind(one: Experts) -> tuple[object, ...]:
            return one.count, one.hidden, one.width, one.activation

        fit = [kind(one) for one in found if one.activation and one.hidden == self.hidden_size]
        return tuple(one if kind(one) in fit[:1] else replace(one, activation=None) for one in found)


def _is_experts(module: nn.Module) -> bool:
    """transformers marks the modules that go through its experts interface with these."""
    return hasattr(module, "has_gate") and hasattr(module, "is_concatenated")


def _read_experts(name: str, module: Any, calls_before: int) -> Experts:
    count, hidden, width = module.down_proj.shape
    if module.is_transposed:
        hidden, width = width, hidden
    is_plain = module.has_gate and not module.has_bias and not module.has_post_expert_norm
    return Experts(
        name=name,
        layer=max(calls_before - 1, 0),
        count=count,
        hidden=hidden,
        width=width,
        has_gate=module.has_gate,
        is_transposed=module.is_transposed,
        activation=_activation(module, width) if is_plain else None,
    )


def _activation(module: Any, width: int) -> Activation | None:
    """Tell it by its values, as a model may name it under any key, or write its own."""
    if sum(1 for _ in module.parameters()) > 2:  # it is learned
        return None
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(len(_GATE_INPUTS), (max(8, 8192 // width), 2 * width), generator=generator)
    gate, up = (both := _GATE_INPUTS[places]).chunk(2, 1)
    known: dict[Activation, torch.Tensor] = {
        "silu": functional.silu(gate),
        "gelu_tanh": functional.gelu(gate, approximate="tanh"),
    }
    result = module._apply_gate(both)
    return next((name for name, one in known.items() if result.allclose(one * up, 1e-5, 1e-4)), None)
