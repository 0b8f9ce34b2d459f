"""Gemma 4's images: one span, as large as its budget of tokens allows."""

from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from ninelives.media.processors import Processed, as_span, channels_first
from ninelives.media.protocol import check_tokens
from ninelives.specs.media import Gemma4Images
from ninelives.specs.vision import VisionSpec

PAD = "<|image|>"


class Images:
    def __init__(self, sizes: Gemma4Images, vision: VisionSpec) -> None:
        self._processor = Gemma4ImageProcessorPil()
        self._resample = Image.Resampling(sizes.resample)
        self._token_size = vision.token_size
        self._budget = vision.patch_size, sizes.max_soft_tokens * vision.merge_size**2, vision.merge_size

    def __call__(self, picture: Image.Image, max_tokens: int) -> Processed:
        height, width = get_aspect_ratio_preserving_size(picture.height, picture.width, *self._budget)
        check_tokens(height * width // self._token_size**2, max_tokens)
        resized = self._processor.aspect_ratio_preserving_resize(
            channels_first(picture), *self._budget, self._resample
        )
        return Processed(PAD, f"<|image>{PAD}<image|>", [as_span(resized)])
