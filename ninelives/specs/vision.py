"""The shapes of a vision tower, whatever its family."""

from typing import Literal

import msgspec


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    processor: Literal["qwen", "smolvlm", "gemma4"]  # its module in `media.processors`
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    mlp_matrices: int = 2  # 3 if it is gated
    patch_size: int  # pixels on a side
    merge_size: int  # so many patches on a side make one token
    max_span_tokens: int = 16384  # in the longest span that its processor makes
    frames_per_patch: int = 1  # a still picture fills them all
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
        """Of the language model's width, for each token."""
        return 1 + len(self.deepstack_layers)

    def flops(self, tokens: int) -> int:
        """Of the tower's blocks, for one span."""
        patches, heads = tokens * self.merge_size**2, 2 * (self.num_heads + self.num_kv_heads)
        weights = self.hidden_size * (heads * self.head_dim + self.mlp_matrices * self.mlp_width)
        return self.num_layers * patches * (2 * weights + 4 * patches * self.num_heads * self.head_dim)
