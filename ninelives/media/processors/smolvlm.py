"""SmolVLM's images: square tiles row by row, and then the whole image as one more."""

import math

from PIL import Image
from transformers.image_utils import SizeDict
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from ninelives.media.processors import Processed, as_span, channels_first
from ninelives.media.protocol import check_tokens
from ninelives.specs.media import SmolVlmImages
from ninelives.specs.vision import VisionSpec

PAD = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = f"{_AROUND}<global-img>{PAD}{_AROUND}"


class Images:
    def __init__(self, sizes: SmolVlmImages, vision: VisionSpec) -> None:
        self._processor = Idefics3ImageProcessorPil()
        self._sizes = sizes
        self._side = sizes.tile_size - sizes.tile_size % vision.token_size  # the tower never reads the rest
        self._tile_tokens = sizes.max_span_tokens(vision)

    def __call__(self, picture: Image.Image, max_tokens: int) -> Processed:
        processor, sizes, pixels = self._processor, self._sizes, channels_first(picture)
        tile, resample = sizes.tile_size, Image.Resampling(sizes.resample)
        count = self._count_tiles(*get_resize_output_image_size(pixels, sizes.longest_edge))
        check_tokens(count * self._tile_tokens, max_tokens)
        pixels = processor.resize(pixels, SizeDict(longest_edge=sizes.longest_edge), resample)
        if sizes.do_image_splitting:
            pixels = processor.resize_for_vision_encoder(pixels, tile, resample)
        else:
            pixels = processor.resize(pixels, SizeDict(height=tile, width=tile), resample)
        tiles, rows, columns = processor.split_images(pixels, {"longest_edge": tile}, resample)
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{PAD}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" + _WHOLE if lines else _WHOLE
        return Processed(PAD, text, [as_span(one[:, : self._side, : self._side]) for one in tiles])

    def _count_tiles(self, height: int, width: int) -> int:
        """The long side is stretched to whole tiles, and the short one follows before it is stretched too."""
        tile, ratio = self._sizes.tile_size, width / height
        along = math.ceil(max(height, width) / tile)
        short_side = int(along * tile / ratio if width >= height else along * tile * ratio)
        count = along * math.ceil(short_side / tile)
        return count + 1 if count > 1 and self._sizes.do_image_splitting else 1
