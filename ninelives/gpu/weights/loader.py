"""Turns named tensors into a backend's operations, and reports the progress."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from ninelives.errors import StartupError
from ninelives.gpu.kernels.interface import Expert, Experts, Floats, Kernels, Linear, T
from ninelives.gpu.weights.checkpoint import Checkpoint
from ninelives.gpu.weights.quantised import Fp8, Int4, Weight
from ninelives.gpu.weights.stored import Stored
from ninelives.specs.model import ExpertsSpec
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec

_Loaded = TypeVar("_Loaded")


class Loader(Generic[T]):
    """Each module's format follows from the tensors that it has, never from a list or another module."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quant: QuantSpec | None,
        kernels: Kernels[T],
        on_progress: Callable[[int, int], None],
    ) -> None:
        self.kernels = kernels
        self._checkpoint = checkpoint
        self._quant = quant
        self._on_progress = on_progress
        self._total_bytes = checkpoint.left_bytes

    def has(self, name: str) -> bool:
        return self._checkpoint.has(name)

    def embedding(self, name: str, vocab_size: int, width: int) -> Linear[T]:
        weight = self._checkpoint.take(f"{name}.weight", vocab_size, width)
        return self._reported(self.kernels.linear([weight], []))

    def linear(self, widths: Mapping[str, int], depth: int, *, bias: bool = False) -> Linear[T]:
        """Load one projection whose output is that of the named modules, side by side."""
        return self._reported(self.kernels.linear(*self._modules(widths, depth, bias)))

    def swiglu(self, gate: str, up: str, width: int, depth: int, *, bias: bool) -> Callable[[T], T]:
        return self._reported(self.kernels.swiglu(*self._modules({gate: width, up: width}, depth, bias)))

    def experts(self, name: str, spec: ExpertsSpec, hidden: int) -> Experts[T]:
        """Load experts that are stored fused, one by one, or with one projection each way."""
        take, count, width = self._checkpoint.take, spec.count, spec.width
        both: list[Weight] = []
        downs: list[Weight] = []
        if self.has(f"{name}.gate_up_proj"):
            both += take(f"{name}.gate_up_proj", count, 2 * width, hidden).matrices(width)
        else:
            names = (f"{name}.{expert}.{part}_proj" for expert in range(count) for part in ("gate", "up"))
            both += self._modules(dict.fromkeys(names, width), hidden, bias=False)[0]
        if self.has(f"{name}.down_proj"):
            downs += take(f"{name}.down_proj", count, hidden, width).matrices(hidden)
        else:
            names = (f"{name}.{expert}.down_proj" for expert in range(count))
            downs += self._modules(dict.fromkeys(names, hidden), width, bias=False)[0]
        experts = [Expert(*parts) for parts in zip(both[::2], both[1::2], downs, strict=True)]
        return self._reported(self.kernels.experts(experts, spec.per_token, spec.renormalise))

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Callable[[T], T]:
        return self.kernels.rms_norm(self.floats(f"{name}.weight", width) + offset, eps)

    def floats(self, name: str, *shape: int) -> Floats:
        return self._reported(self._checkpoint.take(name, *shape).widened())

    def _modules(
        self, widths: Mapping[str, int], depth: int, bias: bool
    ) -> tuple[list[Weight], list[Stored]]:
        weights, biases = [], []
        for name, width in widths.items():
            weights.append(self._weight(name, width, depth))
            if bias:
                biases.append(self._checkpoint.take(f"{name}.bias", width))
            elif isinstance(weights[-1], Int4) and self.has(f"{name}.bias"):
                self._drop_zero_bias(f"{name}.bias", width)
        return weights, biases

    def _drop_zero_bias(self, name: str, width: int) -> None:
        """Some GPTQ tools give every module a bias, whether or not the model has one."""
        if self._checkpoint.take(name, width).widened().any():
            raise StartupError(
                f"The tensor {name} is not zero, but the model in config.json has no such bias."
            )

    def _weight(self, name: str, width: int, depth: int) -> Weight:
        take = self._checkpoint.take
        if self.has(f"{name}.weight_scale_inv"):
            quant, groups = self._format(name, "fp8", depth, multiple=2)
            codes = take(f"{name}.weight", width, depth, dtypes=["float8_e4m3fn"])
            return Fp8(quant, codes, take(f"{name}.weight_scale_inv", -(-width // quant.block_rows), groups))
        if not self.has(f"{name}.qweight"):
            return take(f"{name}.weight", width, depth)
        quant, groups = self._format(name, "gptq", depth, multiple=INPUTS_PER_WORD)
        has_order = quant.act_order or self.has(f"{name}.g_idx")
        return Int4(
            name,
            quant,
            take(f"{name}.qweight", depth // INPUTS_PER_WORD, width, dtypes=["int32"]),
            take(f"{name}.scales", groups, width, dtypes=["float16", "bfloat16"]),
            take(f"{name}.qzeros", groups, -(-width // INPUTS_PER_WORD), dtypes=["int32"]),
            take(f"{name}.g_idx", depth, dtypes=["int32"]) if has_order else None,
        )

    def _format(self, name: str, method: str, depth: int, multiple: int) -> tuple[QuantSpec, int]:
        """Return the declared format of a quantised module, and its number of groups."""
        quant = self._quant
        if quant is None or quant.method != method:
            raise StartupError(
                f"{name} is stored as {method}, but config.json has no such quantization_config."
            )
        if depth % multiple:
            raise StartupError(f"{name} has {depth} inputs, but {method} needs a multiple of {multiple}.")
        return quant, -(-depth // quant.group_for(depth))

    def _reported(self, loaded: _Loaded) -> _Loaded:
        self._on_progress(self._total_bytes - self._checkpoint.left_bytes, self._total_bytes)
        return loaded
