"""The operations of a model's forward pass, and the kernel that serves each."""

from ninelives.models.manifest import manifest
from ninelives.models.registry import TRANSFORMERS
from ninelives.specs import limits
from ninelives.specs.device import CUDA_BACKENDS, Backend, has_fp8_arithmetic
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import CODE_BITS
from ninelives.specs.worker import WorkerSpec

_TITLES = {code_type: code_type.upper() if "fp" in code_type else code_type for code_type in CODE_BITS}
# On `triton`, on `cpu` and on `reference`.
_KERNELS: dict[str, tuple[str, str, str]] = {
    "matmul": ("cuBLAS", "packed matmul", "torch matmul"),
    **{
        f"{code_type} matmul": (
            f"{title} widened in the kernel",
            f"packed matmul, {title} widened in the kernel",
            "torch, widened by slices",
        )
        for code_type, title in _TITLES.items()
    },
    "norm": ("row norm", "row norm", "torch norm"),
    "q/k norm": ("head norm", "head norm", "torch norm"),
    "rope": ("rotation, with the KV write", "in-place rotation", "torch rotation"),
    "attention": (
        "paged attention, split for decode",
        "paged attention",
        "torch attention over gathered pages",
    ),
    "encoder": (
        "attention in blocks, layer norm and GELU",
        "attention in blocks, layer norm and GELU",
        "torch attention by slices, layer norm and GELU",
    ),
    "gate": ("sigmoid gate", "sigmoid gate", "torch sigmoid"),
    "convolution": ("windowed convolution", "windowed convolution", "torch convolution"),
    "recurrence": (
        "gated delta rule, chunked for prefill",
        "gated delta rule in strips",
        "torch, token by token",
    ),
    "experts": ("grouped matmul", "grouped packed matmul", "torch, expert by expert"),
    "lora": ("low-rank products by slot", "packed low-rank products", "torch, slot by slot"),
    "sampling": ("keyed sampler", "keyed sampler", "torch keyed sampler"),
}
_INVARIANT = {
    "matmul": "matmul with no split",
    "attention": "paged attention in fixed splits",
    "recurrence": "gated delta rule, token by token",
}
_COLUMNS: tuple[Backend, ...] = ("triton", "cpu", "reference")


def operations(spec: ModelSpec, *, has_lora: bool = False) -> list[str]:
    """Return the operations that this model uses."""
    code_types = {tensor.code_type for tensor in manifest(spec) if tensor.held_bytes}
    is_used = {
        **{f"{code_type} matmul": code_type in code_types for code_type in CODE_BITS},
        **dict.fromkeys(("norm", "rope"), spec.family != TRANSFORMERS),  # its own code has them
        **dict.fromkeys(("norm", "rope", "attention", "sampling") if spec.is_encoder else (), False),
        "q/k norm": spec.qk_norm,
        "encoder": spec.vision is not None or spec.is_encoder,
        "gate": spec.attention_gate or spec.experts.shared_width > 0,
        "convolution": bool(spec.recurrent.layers),
        "recurrence": bool(spec.recurrent.layers),
        "experts": bool(spec.experts.layers),
        "lora": has_lora,
    }
    return [name for name in _KERNELS if is_used.get(name, True)]


def provider(worker: WorkerSpec, operation: str) -> Backend:
    """Return an operation's default backend. That is FlashInfer only if it is named and takes the shapes."""
    if worker.kernels != "flashinfer":
        return worker.kernels
    is_offered = operation in ("attention", "experts") and worker.device.is_named
    return "flashinfer" if is_offered and not objection(worker, operation) else "triton"


def objection(worker: WorkerSpec, operation: str) -> str | None:
    """Say why FlashInfer cannot serve this rank's attention or experts, or return None if it can."""
    if operation == "attention":
        objections = _attention_objections(worker)
        return objections[0] if objections and all(objections) else None
    kernel = _fused_experts(worker)
    return kernel if isinstance(kernel, str) else None


def padded_width(worker: WorkerSpec) -> int:
    """The width at which this rank holds an expert."""
    kernel, width = _fused_experts(worker), worker.local.experts.width
    is_fused = provider(worker, "experts") == "flashinfer"
    return kernel.padded(width) if is_fused and not isinstance(kernel, str) else width


def chosen_kernels(worker: WorkerSpec) -> dict[str, str]:
    """Name the kernel that this worker runs for each operation, unless tuning finds a faster one."""
    table, quant = {}, worker.model.quant
    for name in operations(worker.local, has_lora=worker.lora is not None):
        chosen = provider(worker, name)
        table[name] = _flashinfer_name(worker, name) if chosen == "flashinfer" else _name(name, chosen)
    if worker.kernels == "cpu" and worker.dtype != "float32":
        for code_type in _TITLES.keys() - {"fp8"}:
            if (name := f"{code_type} matmul") in table:
                table[name] = f"cpu: packed matmul, {_TITLES[code_type]} in integer products"
        if "int4 matmul" in table and quant and quant.act_order and worker.ranks > 1:
            table["int4 matmul"] += ", but widened where the ranks split the inputs"
    if worker.kernels in CUDA_BACKENDS:
        if worker.device.is_deterministic:
            table |= {name: f"triton: {kernel}" for name, kernel in _INVARIANT.items() if name in table}
        has_fp8_inputs = "fp8 matmul" in table and quant and quant.has_fp8_inputs
        if has_fp8_inputs and has_fp8_arithmetic(worker.device.capability, worker.dtype):
            table["fp8 matmul"] = "triton: FP8 arithmetic, with inputs quantised by group"
    return table


def _name(operation: str, backend: Backend) -> str:
    return f"{backend}: {_KERNELS[operation][_COLUMNS.index(backend)]}"


def _flashinfer_name(worker: WorkerSpec, operation: str) -> str:
    kernel = _fused_experts(worker)
    if operation == "attention" or isinstance(kernel, str):
        groups = zip(worker.local.attention_groups, _attention_objections(worker), strict=True)
        widths = dict.fromkeys(str(group.head_dim) for group, reason in groups if reason)
        others = f", and triton for heads of {' and '.join(widths)}" if widths else ""
        return f"flashinfer: paged attention (fa2){others}"
    width, padded = worker.local.experts.width, padded_width(worker)
    padding = f", width {width} padded to {padded}" if padded > width else ""
    return f"flashinfer: fused experts ({kernel.name}){padding}"


def _attention_objections(worker: WorkerSpec) -> list[str | None]:
    """Return FlashInfer's objection to each of the rank's attention groups."""
    return [
        "its fa2 kernels have no attention sinks"
        if worker.model.attention_sinks
        else limits.attention_objection(group.head_dim, worker.dtype, group.dtype or worker.dtype)
        for group in worker.local.attention_groups
    ]


def _fused_experts(worker: WorkerSpec) -> limits.FusedExperts | str:
    local, capability = worker.local, worker.device.capability
    return limits.fused_experts(
        local.hidden_size,
        local.experts.width,
        worker.dtype,
        capability,
        is_quantised=local.quant is not None or local.load_as is not None,
        has_biases=local.experts.has_biases,
        activation=local.activation,
    )
