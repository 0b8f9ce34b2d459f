"""The memory that a rank needs for pictures, beside the tower's weights."""

from typing import NamedTuple

from ninelives.specs.encoder import cache_tokens, lane_tokens
from ninelives.specs.model import DTYPE_BYTES, Dtype, ModelSpec
from ninelives.specs.vision import CHUNK_PATCHES, KEPT_QKV_PATCHES, VisionSpec

# The CPU holds activations in fp32. A GPU holds 16 bits, but a deferred result also keeps its input alive.
_WIDEST_BYTES = 4
# Two lanes may each keep KEPT_QKV_PATCHES rows, and all the shorter lanes together keep fewer than that.
_KEEPING_LANES = 3


class VisionBytes(NamedTuple):
    peak: int = 0  # of the tower, with the longest span of every lane under way
    encodings: int = 0


NO_VISION = VisionBytes()


def vision_bytes(local: ModelSpec, dtype: Dtype, step_tokens: int, *, is_narrow: bool) -> VisionBytes:
    """`local` is the rank's spec. Activations are in `dtype` if `is_narrow`, and otherwise in fp32."""
    if (vision := local.vision) is None:
        return NO_VISION
    value_bytes = DTYPE_BYTES[dtype] if is_narrow else _WIDEST_BYTES
    row_bytes = vision.outputs * local.hidden_size * value_bytes
    tokens, cached = lane_tokens(vision.max_span_tokens), cache_tokens(local)
    # The outputs are held in chunks and then whole. A step's rows are likewise taken, and then stacked.
    peak = _blocks_bytes(vision, tokens * vision.merge_size**2, dtype) + 2 * tokens * row_bytes
    return VisionBytes(peak, (cached + 2 * min(step_tokens, cached)) * row_bytes)


def _blocks_bytes(vision: VisionSpec, patches: int, dtype: Dtype) -> int:
    width, kv = vision.hidden_size, 2 * vision.num_kv_heads * vision.head_dim
    qkv, pixels = vision.num_heads * vision.head_dim + kv, 3 * vision.frames_per_patch * vision.patch_size**2
    scratch = 2 * (pixels + qkv) + 4 * width + vision.mlp_matrices * vision.mlp_width
    values = (
        patches * width
        + min(patches, _KEEPING_LANES * KEPT_QKV_PATCHES) * qkv
        + min(patches, CHUNK_PATCHES[-1]) * scratch
    )
    return _WIDEST_BYTES * values + patches * (kv * DTYPE_BYTES[dtype] + pixels)
