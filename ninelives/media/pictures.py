"""Decodes an image's file to the 8-bit RGB that a viewer would show. It runs only in the sandbox."""

import importlib
import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from ninelives.media.protocol import DAMAGED, Refused, check_pixels
from ninelives.specs.media import Processing

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none of them runs another program

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # by EXIF orientation; Pillow's own function also rewrites the tags, and fails on odd ones


def prepare() -> None:
    """A fork can open no file, so all of Pillow's parts are loaded first."""
    Image.init()
    importlib.import_module("PIL.ImageColor")
    warnings.simplefilter("ignore")  # PYTHONWARNINGS must not make an error of odd metadata
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # a thread for each core would count against a fork's memory
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's metadata can pass its 1 MiB
    Image.MAX_IMAGE_PIXELS = None  # `check_pixels` takes its place


def read_picture(data: bytes, processing: Processing) -> Image.Image:
    """The first frame, upright, in sRGB and on the background. Raises Refused or MemoryError."""
    try:
        if size := _webp_size(data):
            check_pixels(*size, processing.max_source_pixels)
        image: Image.Image = Image.open(io.BytesIO(data), formats=_formats())
        check_pixels(*image.size, processing.max_source_pixels)
        image.load()
        transpose, profile = _transpose_of(image), image.info.get("icc_profile")
        image = _in_eight_bits(image)
        alpha = None
        if image.has_transparency_data:
            image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
            alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
        image = _in_srgb(image, profile)
    except (Refused, MemoryError):
        raise
    except UnidentifiedImageError:
        raise _unidentified(data) from None
    except Exception:
        raise Refused(DAMAGED) from None
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, processing.background), alpha)
    return image if transpose is None else image.transpose(transpose)


def _formats() -> list[str]:
    return [name for name in FORMATS if name in Image.OPEN]


def _webp_size(data: bytes) -> tuple[int, int] | None:
    """Read a WebP's size from its header, since Pillow allocates the canvas before it tells the size."""
    match data[8:16] if len(data) >= 30 else None:
        case b"WEBPVP8X":
            return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
        case b"WEBPVP8L":
            bits = int.from_bytes(data[21:25], "little")
            return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
        case b"WEBPVP8 ":
            bits = int.from_bytes(data[26:30], "little")
            return bits & 0x3FFF, bits >> 16 & 0x3FFF
    return None


def _unidentified(data: bytes) -> Refused:
    """Pillow gives the same error for a format that it does not know and for a header that is cut."""
    is_heic = data[4:8] == b"ftyp" and data[8:12] not in (b"avif", b"avis")  # it may have AVIF's signature
    signatures = [Image.OPEN[name][1] for name in _formats()]
    if not is_heic and any(accepts and accepts(data[:16]) is True for accepts in signatures):
        return Refused(DAMAGED)
    return Refused(f"is not an image in a format that is read; send one of {', '.join(_formats())}")


def _transpose_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # a viewer ignores broken EXIF too
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or floating-point grey image to 8 bits. Pillow's own conversion would clip it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        white = 2 ** getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:  # these have no range of their own, so the least usual one that holds the values is taken
        values = np.nan_to_num(values, posinf=0, neginf=0)
        brightest = values.max()
        white = next((level for level in (1, 255, 65535) if brightest <= level), brightest)
    grey = Image.fromarray((values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if (hidden := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != hidden))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert to sRGB.

    A profile that is broken or of another mode is ignored, and so is sRGB's, which would only add rounding.
    """
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(own).startswith("sRGB"):
                transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), image.mode, "RGB")
                image = transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")
