"""The shapes of a vision tower, whatever its family."""

from typing import Annotated, Literal

import msgspec

MAX_HEAD_DIM = 128  # that the encoders' kernels take
# A tower works on so many patches at a time. The sizes are few, since backends reuse memory by its size.
CHUNK_PATCHES = (64, 256, 1024, 4096)
KEPT_QKV_PATCHES = 8192  # later ones are projected twice in a block, which is little beside their attention
Size = Annotated[int, msgspec.Meta(gt=0)]
_MODULES = ("visual.", "vision_model.", "connector.", "vision_tower.", "embed_vision.")


def is_in_tower(name: str) -> bool:
    """Tell whether a tensor or a module belongs to a vision tower, or to the projection of its output."""
    return name.removeprefix("model.").startswith(_MODULES)


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    processor: Literal["qwen", "smolvlm", "gemma4"]  # its module in `media.processors`
    num_layers: Size
    hidden_size: Size
    num_heads: Size
    num_kv_heads: Size
    head_dim: Size
    mlp_width: Size
    mlp_matrices: int = 2  # 3 if it is gated
    norm_eps: float = 1e-6
    rope_theta: float = 0.0  # of the tower's own rope, by row and column; 0 for none
    table_side: Size = 1  # the learned positions, along each side of a picture
    is_clipped: bool = False  # each projection of a block has bounds for its inputs and its outputs
    is_standardised: bool = False  # the pooled outputs are shifted and scaled
    patch_size: Size  # pixels on a side
    merge_size: Size  # so many patches on a side make one token
    max_span_tokens: int = 16384  # in the longest span that its processor makes
    frames_per_patch: Size = 1  # a still picture fills them all
    deepstack_layers: tuple[int, ...] = ()  # after each, the tower gives one more output for every token
    image_token: int  # the pad token, as is the next
    video_token: int | None = None  # None if the model takes no video
    # For each rotated pair of the language model's heads, the axis of its position: time, row or column.
    # It is empty if a picture's tokens count on as a text's do.
    rope_axes: tuple[int, ...] = ()
    is_bidirectional: bool = False  # a span's tokens see one another, so no chunk may end inside one

    @property
    def token_size(self) -> int:
        """Pixels on a side. A span's height and width are multiples of it."""
        return self.patch_size * self.merge_size

    @property
    def outputs(self) -> int:
        """How many rows of the language model's width the tower gives for each token."""
        return 1 + len(self.deepstack_layers)

    def flops(self, tokens: int) -> int:
        """Return the arithmetic of the tower's blocks for one span of this length."""
        patches, heads = tokens * self.merge_size**2, 2 * (self.num_heads + self.num_kv_heads)
        weights = self.hidden_size * (heads * self.head_dim + self.mlp_matrices * self.mlp_width)
        return self.num_layers * patches * (2 * weights + 4 * patches * self.num_heads * self.head_dim)
