"""The shapes that the GPU's kernels take, as data, so that the rest is routed before any weight loads."""

import msgspec

from ninelives.specs.model import DTYPE_BYTES, Activation, AttentionSpec, Dtype, KvDtype
from ninelives.specs.rounding import round_up

# Triton's attention holds in shared memory all the queries of a token that share a KV head.
WIDE_HEAD, MAX_HEAD_DIM = 256, 512  # a head that is wider than the first has tiles of its own
WIDE_QUERIES_BYTES = 32 << 10

# The rest are FlashInfer's.
ATTENTION_DTYPES: tuple[Dtype, ...] = ("bfloat16", "float16")
ATTENTION_HEAD_DIMS = (64, 128, 256)
MAX_PADDED_SHARE = 1.5  # padding is held and read like weights, so past this Triton is the better choice


class FusedExperts(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    capabilities: tuple[int, ...]
    dtypes: tuple[Dtype, ...]  # of the activations; the weights are held in the same
    hidden_multiple: int
    width_multiple: int

    def padded(self, width: int) -> int:
        return round_up(width, self.width_multiple)


# This kernel's weights lie in blocks of 64 values, but its launcher asks for widths of twice that.
BLOCK_EXPERTS = FusedExperts(
    name="trtllm", capabilities=(100, 103), dtypes=("bfloat16",), hidden_multiple=128, width_multiple=128
)
CUTLASS_EXPERTS = FusedExperts(
    name="cutlass",
    capabilities=(89, 90, 120, 121),
    dtypes=("bfloat16", "float16"),
    hidden_multiple=8,
    width_multiple=8,
)


def triton_attention_objection(group: AttentionSpec, dtype: Dtype) -> str | None:
    """Say why Triton's kernels do not take these heads, if they do not."""
    if group.head_dim > MAX_HEAD_DIM:
        return f"they take heads of up to {MAX_HEAD_DIM} values, and not {group.head_dim}"
    sharing = group.num_heads // group.num_kv_heads
    most = WIDE_QUERIES_BYTES // (MAX_HEAD_DIM * DTYPE_BYTES[dtype])
    if group.head_dim > WIDE_HEAD and sharing > most:
        return f"in {dtype} up to {most} heads of {group.head_dim} may share a KV head, and not {sharing}"
    return None


def attention_objection(head_dim: int, dtype: Dtype, kv_dtype: KvDtype) -> str | None:
    """Say why FlashInfer does not take this attention, if it does not."""
    if dtype not in ATTENTION_DTYPES:
        return f"it takes no {dtype}"
    if kv_dtype not in (dtype, "float8_e4m3fn"):
        return f"it takes no KV cache in {kv_dtype} with queries in {dtype}"
    if head_dim not in ATTENTION_HEAD_DIMS:
        widths = ", ".join(map(str, ATTENTION_HEAD_DIMS))
        return f"it is used for heads of {widths} values, and not {head_dim}"
    return None


def fused_experts(
    hidden: int,
    width: int,
    dtype: Dtype,
    capability: int,
    *,
    is_quantised: bool,
    has_biases: bool,
    activation: Activation,
) -> FusedExperts | str:
    """Return the kernel for experts of this per-rank width, or why there is none.

    For a GPU that is not known, that is the kernel with the strictest limits.
    """
    if is_quantised:
        return "it is used only for unquantised experts"
    if has_biases:
        return "it is used only for experts without biases"
    if activation != "silu":
        return f"its experts are used only with silu, and not with {activation}"
    kernels = [
        one for one in (BLOCK_EXPERTS, CUTLASS_EXPERTS) if not capability or capability in one.capabilities
    ]
    if not kernels:
        return f"it has no kernel for compute capability {capability / 10}"
    kernel = next((one for one in kernels if dtype in one.dtypes), None)
    if kernel is None:
        return f"it takes no {dtype}"
    if hidden % kernel.hidden_multiple:
        return f"the hidden size {hidden} is not a multiple of {kernel.hidden_multiple}"
    if kernel.padded(width) > MAX_PADDED_SHARE * width:
        return f"the width {width} would have to be padded to {kernel.padded(width)}"
    return kernel
