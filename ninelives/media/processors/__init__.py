"""One module for each `VisionSpec.processor`: from a decoded image to its spans' pixels and its text.

They run only in the sandbox. Each has a class `Images`, which resizes with transformers' own processor and
stops at the 8-bit pixels, as the tower scales them and cuts the patches on its device.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[np.uint8]


class Processed(NamedTuple):
    placeholder: str
    text: str
    spans: list[Array]  # each [frames, height, width, 3]


def channels_first(picture: Image.Image) -> Array:
    """As transformers holds an image."""
    return np.asarray(picture).transpose(2, 0, 1)


def as_span(resized: Array) -> Array:
    return resized.transpose(1, 2, 0)[None]
