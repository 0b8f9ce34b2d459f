"""How a deployment reads pictures and videos, as data. Sizes have the names of transformers' processors."""

import hashlib
import math
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ninelives.specs.vision import VisionSpec

MAX_ASPECT_RATIO = 200  # of Qwen's pictures and frames

MediaKind = Literal["image", "video"]
PositiveInt = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Rate = Annotated[float, Meta(ge=1e-3, le=1e3)]  # frames a second
Filter = Annotated[int, Meta(ge=0, le=5)]  # one of Pillow's `Resampling`


class QwenImages(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    min_pixels: PositiveInt = 65_536
    max_pixels: PositiveInt = 16_777_216
    resample: Filter = 3

    def max_span_tokens(self, vision: VisionSpec) -> int:
        return _qwen_tokens(self.min_pixels, self.max_pixels, vision)


class SmolVlmImages(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    tile_size: PositiveInt
    longest_edge: PositiveInt
    do_image_splitting: bool = True
    resample: Filter = 1

    def max_span_tokens(self, vision: VisionSpec) -> int:
        return (self.tile_size // vision.token_size) ** 2


class Gemma4Images(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    resample: Filter = 3

    def max_span_tokens(self, vision: VisionSpec) -> int:
        return self.max_soft_tokens


class QwenVideos(msgspec.Struct, frozen=True, kw_only=True):
    min_pixels: PositiveInt = 4096  # of all the sampled frames together, as is the next
    max_pixels: PositiveInt = 25_165_824
    fps: Rate = 2.0
    num_frames: PositiveInt | None = None  # takes the place of `fps`
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 768  # for one frame, under that cap
    resample: Filter = 3
    frame_list_fps: Rate = 1.0  # of a video that comes as a list of pictures

    def pixel_budget(self, frames: int, vision: VisionSpec) -> int:
        if not self.cap_pixels_per_frame:
            return self.max_pixels
        per_frame = min(self.max_video_tokens * vision.token_size**2, self.max_pixels // frames)
        return frames * max(per_frame, int(self.min_pixels * 1.05))

    def max_span_tokens(self, vision: VisionSpec) -> int:
        frames = vision.frames_per_patch
        return _qwen_tokens(self.min_pixels / frames, self.pixel_budget(frames, vision) / frames, vision)


class Processing(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a file's pixels, and so all that the sandbox is told."""

    vision: VisionSpec
    images: QwenImages | SmolVlmImages | Gemma4Images
    videos: QwenVideos | None
    background: tuple[int, int, int]  # shows through transparent pixels
    max_source_pixels: int  # of a picture or a frame, as its file holds it

    @property
    def fingerprint(self) -> str:
        """It is separate from the model's fingerprint, since a call with no media does not depend on it."""
        encoded = msgspec.json.encode([self.images, self.videos, self.background])
        return hashlib.sha256(encoded).hexdigest()[:32]


class KindLimits(msgspec.Struct, frozen=True, kw_only=True):
    per_prompt: int
    file_bytes: int
    fetch_s: float


class MediaSpec(msgspec.Struct, frozen=True, kw_only=True):
    processing: Processing
    limits: dict[MediaKind, KindLimits]  # for each kind that the model takes
    allowed_domains: frozenset[str]  # empty for any public host
    allowed_folder: str | None  # with no links in it
    follows_redirects: bool
    cache_bytes: int

    @property
    def kinds(self) -> tuple[MediaKind, ...]:
        """The kinds of media that a prompt may have."""
        return tuple(kind for kind, limits in self.limits.items() if limits.per_prompt)

    @property
    def max_span_tokens(self) -> int:
        own = self.processing
        sizes = {"image": own.images, "video": own.videos}
        taken = [sizes[kind] for kind in self.kinds]
        return max(one.max_span_tokens(own.vision) for one in taken if one)


def _qwen_tokens(min_pixels: float, max_pixels: float, vision: VisionSpec) -> int:
    """A thin picture's short side stays one token, and a small picture's sides are both rounded up."""
    least, most = min_pixels / vision.token_size**2, max_pixels / vision.token_size**2
    rounded_up = least + math.sqrt(least * MAX_ASPECT_RATIO) + math.sqrt(least / MAX_ASPECT_RATIO) + 1
    return int(max(most, math.sqrt(most * MAX_ASPECT_RATIO), rounded_up))
