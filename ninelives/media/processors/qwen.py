"""The images and videos of Qwen3.5 and Qwen3-VL: a span for an image, and for each pair of frames.

transformers' processor for video needs torchvision, so its steps are written here.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from ninelives.media.processors import Array, Processed, as_span, channels_first
from ninelives.media.protocol import Refused, check_tokens
from ninelives.specs.media import MAX_ASPECT_RATIO, QwenImages, QwenVideos
from ninelives.specs.vision import VisionSpec

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


class Images:
    def __init__(self, sizes: QwenImages, vision: VisionSpec) -> None:
        self._processor = Qwen2VLImageProcessorPil()
        self._sizes = sizes
        self._token_size = vision.token_size

    def __call__(self, picture: Image.Image, max_tokens: int) -> Processed:
        sizes, side = self._sizes, self._token_size
        _check_aspect(*picture.size)
        height, width = smart_resize(picture.height, picture.width, side, sizes.min_pixels, sizes.max_pixels)
        check_tokens(height * width // side**2, max_tokens)
        areas = SizeDict(shortest_edge=sizes.min_pixels, longest_edge=sizes.max_pixels)
        resized = self._processor.resize(channels_first(picture), areas, sizes.resample, side)
        return Processed(IMAGE, IMAGE, [as_span(resized)])


class Videos:
    def __init__(self, sizes: QwenVideos, vision: VisionSpec) -> None:
        self.sizes = sizes
        self._vision = vision

    def sample(self, total: int, fps: float) -> list[int]:
        """Which of so many frames to take, evenly from the first to the last."""
        sizes = self.sizes
        count = sizes.num_frames or max(int(total / fps * sizes.fps), sizes.min_frames)
        return [round(index) for index in np.linspace(0, total - 1, min(count, sizes.max_frames, total))]

    def frame_size(self, count: int, width: int, height: int, max_tokens: int) -> tuple[int, int]:
        """The width and height at which so many frames share the budget of pixels."""
        vision, side = self._vision, self._vision.token_size
        spans = math.ceil(count / vision.frames_per_patch)
        frames = spans * vision.frames_per_patch
        least, most = self.sizes.min_pixels, self.sizes.pixel_budget(count, vision)
        _check_aspect(width, height)
        if min(width, height) < side:
            scale = side / min(width, height)
            width, height = int(width * scale), int(height * scale)
        grid = [round(length / side) for length in (width, height)]
        if (pixels := frames * math.prod(grid) * side**2) > most:
            shrink = math.sqrt(frames * height * width / most)
            grid = [max(math.floor(length / shrink / side), 1) for length in (width, height)]
        elif pixels < least:
            stretch = math.sqrt(least / (frames * height * width))
            grid = [math.ceil(length * stretch / side) for length in (width, height)]
        check_tokens(spans * math.prod(grid), max_tokens)
        return grid[0] * side, grid[1] * side

    def resize(self, frame: Image.Image, size: tuple[int, int]) -> Array:
        return np.asarray(frame.resize(size, self.sizes.resample))

    def join(self, frames: Sequence[Array], times_s: Sequence[float]) -> Processed:
        """The last frame fills up the last span. Each span comes after its time, which is ordinary text."""
        step, last = self._vision.frames_per_patch, len(frames) - 1
        groups = [[min(first + at, last) for at in range(step)] for first in range(0, len(frames), step)]
        text = "".join(
            f"<{(times_s[group[0]] + times_s[group[-1]]) / 2:.1f} seconds>{VIDEO}" for group in groups
        )
        return Processed(VIDEO, text, [np.stack([frames[at] for at in group]) for group in groups])


def _check_aspect(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise Refused(
            f"has {width} x {height} pixels, and this model takes no side that is over {MAX_ASPECT_RATIO} "
            "times the other; crop or pad it"
        )
