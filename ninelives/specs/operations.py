"""The operations of a model's forward pass, and the kernel that a backend has for each."""

from ninelives.specs.device import Backend
from ninelives.specs.model import ModelSpec
from ninelives.specs.tensors import manifest

_KERNELS: dict[str, dict[Backend, str]] = {
    "matmul": {"cpu": "panel matmul", "reference": "torch matmul"},
    "fp8 matmul": {"cpu": "panel matmul, FP8 widened in the kernel", "reference": "torch, widened by slices"},
    "int4 matmul": {
        "cpu": "panel matmul, int4 widened in the kernel",
        "reference": "torch, widened by slices",
    },
    "norm": {"cpu": "row norm", "reference": "torch norm"},
    "q/k norm": {"cpu": "head norm", "reference": "torch norm"},
    "rope": {"cpu": "in-place rotation", "reference": "torch rotation"},
    "attention": {"cpu": "paged attention", "reference": "torch attention over gathered pages"},
    "gate": {"cpu": "sigmoid gate", "reference": "torch sigmoid"},
    "convolution": {"cpu": "windowed convolution", "reference": "torch convolution"},
    "recurrence": {"cpu": "gated delta rule in strips", "reference": "torch, token by token"},
    "experts": {"cpu": "grouped panel matmul", "reference": "torch, expert by expert"},
    "sampling": {"cpu": "keyed sampler", "reference": "torch keyed sampler"},
}


def kernel_table(spec: ModelSpec, backend: Backend) -> dict[str, str]:
    """Name the kernel for each operation that this model uses."""
    roles = {tensor.role for tensor in manifest(spec) if tensor.held_bytes}
    is_used = {
        "fp8 matmul": "fp8" in roles,
        "int4 matmul": "int4" in roles,
        "q/k norm": spec.qk_norm,
        "gate": spec.attention_gate or spec.experts.shared_width > 0,
        "convolution": bool(spec.recurrent.layers),
        "recurrence": bool(spec.recurrent.layers),
        "experts": bool(spec.experts.layers),
    }
    return {name: f"{backend}: {of[backend]}" for name, of in _KERNELS.items() if is_used.get(name, True)}
