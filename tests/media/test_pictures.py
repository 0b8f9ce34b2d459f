"""Pictures as people save them, and broken ones, through the real sandbox."""

import base64
import io
import struct
import zlib
from contextlib import aclosing

import numpy as np
import pytest
import pytest_asyncio
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from ninelives.errors import InvalidRequest, TooLarge
from tests.support.media import FIELD, data_url, load, media_loader, noise, pixels_of, saved

pytestmark = pytest.mark.asyncio(loop_scope="module")

BACKGROUND = (10, 200, 250)
COLOURS = [[(255, 0, 0), (0, 255, 0), (0, 0, 255)], [(0, 0, 0), (255, 255, 0), (128, 128, 128)]]
PICTURE = Image.fromarray(np.array(COLOURS, np.uint8).repeat(32, 0).repeat(32, 1))
LEVELS = np.array([[0, 4, 64], [128, 200, 255]]).repeat(32, 0).repeat(32, 1)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def loader(tmp_path_factory):
    """It leaves a picture of whole tokens at its size."""
    settings = {
        "mm_processor_kwargs": {"min_pixels": 1024},
        "media_io_kwargs": {"image": {"rgba_background_color": BACKGROUND}},
    }
    async with aclosing(media_loader(tmp_path_factory.mktemp("model"), **settings)) as loader:
        yield loader


async def seen(loader, source):
    """The colour in the middle of each square."""
    return pixels_of(await load(loader, source))[0][0, 16::32, 16::32].astype(int)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("form", "mode", "error"),
    [
        *[(form, "RGB", 0) for form in ("PNG", "GIF", "BMP", "TIFF")],
        *[(form, "RGB", 6) for form in ("JPEG", "WEBP", "AVIF")],
        ("JPEG", "CMYK", 3),
        ("TIFF", "CMYK", 0),
        ("TIFF", "LAB", 0),
        ("PNG", "P", 0),
        ("PNG", "RGBA", 0),
    ],
)
async def test_each_format_reads_as_it_looks_whatever_its_mime_type(loader, form, mode, error):
    picture = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    wanted = np.asarray(picture.convert("RGB"))[::32, ::32] if mode == "LAB" else COLOURS  # LAB rounds them
    for source in (data_url(saved(picture, form), "text/plain"), picture):
        assert np.abs(await seen(loader, source) - wanted).max() <= error


async def test_the_first_frame_of_several_is_read(loader):
    for form in ("GIF", "PNG", "WEBP", "MPO", "TIFF"):
        file = saved(PICTURE, form, save_all=True, append_images=[ImageOps.invert(PICTURE)])
        assert np.abs(await seen(loader, file) - COLOURS).max() <= 6


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
async def test_exif_turns_a_picture_once(loader, form):
    for orientation in range(1, 9):
        turned = PICTURE.copy()
        turned.info["exif"] = exif_with(orientation).tobytes()
        wanted = np.asarray(ImageOps.exif_transpose(turned))[16::32, 16::32]
        file = saved(PICTURE, form, exif=exif_with(orientation))
        for source in (file, Image.open(io.BytesIO(file))):
            assert np.abs(await seen(loader, source) - wanted).max() <= 6


async def test_broken_exif_and_a_broken_profile_are_ignored(loader):
    for options in ({"exif": b"Exif\0\0nonsense"}, {"exif": exif_with(77)}, {"icc_profile": b"nonsense"}):
        for form in ("PNG", "JPEG", "WEBP"):
            file = saved(PICTURE, form, **options)
            for source in (file, Image.open(io.BytesIO(file))):
                assert np.abs(await seen(loader, source) - COLOURS).max() <= 6


async def test_megabytes_of_an_editors_metadata_do_no_harm(loader):
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 300_000, zip=True)
    assert np.array_equal(await seen(loader, saved(PICTURE, pnginfo=info)), COLOURS)


async def test_the_background_shows_through_transparency(loader):
    clear = PICTURE.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 32, 32, 64))
    palette = PICTURE.quantize()
    grey, wide = (
        Image.fromarray(LEVELS[::-1].astype(np.uint8)),
        Image.fromarray(LEVELS[::-1].astype(np.uint16) * 257),
    )
    for file in (
        saved(clear),
        saved(clear.convert("LA")),
        saved(clear.quantize()),
        saved(clear, "WEBP", lossless=True),
        saved(palette, "GIF", transparency=palette.getpixel((0, 32))),
        saved(PICTURE, transparency=(0, 0, 0)),
        saved(grey, transparency=0),
        saved(wide, transparency=0),
    ):
        for source in (file, Image.open(io.BytesIO(file))):
            is_background = (await seen(loader, source) == BACKGROUND).all(2)
            assert is_background.tolist() == [[False] * 3, [True, False, False]]
    half = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8))
    wanted = Image.alpha_composite(Image.new("RGBA", half.size, BACKGROUND), half).convert("RGB")
    assert np.array_equal(pixels_of(await load(loader, saved(half)))[0][0], wanted)


async def test_wide_greys_are_scaled(loader):
    wide = Image.fromarray(LEVELS.astype(np.uint16) * 257)
    whole, real = (
        Image.fromarray(LEVELS.astype(np.int32) * 257),
        Image.fromarray(LEVELS.astype(np.float32) / 255),
    )
    for source in (
        saved(wide),
        saved(wide, "TIFF"),
        saved(whole, "TIFF"),
        saved(real, "TIFF"),
        wide,
        whole,
        real,
    ):
        assert np.array_equal(await seen(loader, source), LEVELS[::32, ::32, None].repeat(3, 2))


async def test_a_profile_is_applied_and_that_of_srgb_changes_nothing(loader):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(
        pixels_of(await load(loader, saved(noise(32, 32), icc_profile=srgb)))[0][0], noise(32, 32)
    )
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    for picture in (PICTURE, PICTURE.convert("RGBA"), PICTURE.quantize()):
        file = saved(picture, icc_profile=swapped)
        for source in (file, Image.open(io.BytesIO(file))):
            assert np.abs(await seen(loader, source) - np.array(COLOURS)[..., ::-1]).max() <= 1


async def test_base64_may_be_wrapped_unpadded_or_for_urls(loader):
    file = saved(noise(32, 32)) + b"."
    wanted = await load(loader, file)
    for text in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
        assert await load(loader, "DATA:image/png;charset=utf-8;BASE64," + text.decode()) == wanted


async def test_a_photo_of_twelve_megapixels_is_ordinary(loader):
    photo = saved(noise(1008, 756).resize((4032, 3024), 0), "JPEG", exif=exif_with(6))
    (span,) = (await load(loader, data_url(photo))).inputs
    assert (span.height, span.width, span.length) == (4032, 3008, 11844)


async def test_equal_bytes_in_another_shape_have_another_digest(loader):
    wide, tall = [(await load(loader, Image.new("RGB", size))).inputs[0] for size in ((64, 32), (32, 64))]
    assert wide.pixels == tall.pixels
    assert wide.digest != tall.digest


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
async def test_a_cut_file_is_refused(loader, form):
    file = saved(noise(96, 64), form)
    for size in (20, len(file) // 2, len(file) - 100):
        with pytest.raises(InvalidRequest, match="is cut short or damaged"):
            await load(loader, file[:size])


async def test_a_webp_is_measured_before_its_canvas_is_made(loader):
    for options, at, size in [
        ({}, 26, struct.pack("<HH", 16383, 16000)),
        ({"lossless": True}, 21, struct.pack("<I", 16382 | 15999 << 14)),
        ({"exif": exif_with(1)}, 24, (16382 | 15999 << 24).to_bytes(6, "little")),
    ]:
        file = saved(PICTURE, "WEBP", **options)
        with pytest.raises(TooLarge, match="16383 x 16000 pixels"):
            await load(loader, file[:at] + size + file[at + len(size) :])


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        (
            with_size(saved(PICTURE), 60000, 50000),
            TooLarge,
            "60000 x 50000 pixels, and the limit is 67,108,864",
        ),
        (saved(PICTURE, "EPS"), InvalidRequest, "not an image in a format that is read; send one of JPEG"),
        (saved(PICTURE, "PPM"), InvalidRequest, "not an image in a format"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", InvalidRequest, "not an image in a format"),
        (b"<svg/>", InvalidRequest, "not an image in a format"),
        (b"", InvalidRequest, "is empty"),
        ("data:image/png;base64,", InvalidRequest, "is empty"),
        ("data:image/png;base64,a\ud800$$", InvalidRequest, "not valid base64"),
        ("data:image/png,abc", InvalidRequest, "not in base64"),
        (7, InvalidRequest, "of the type int"),
        (Image.new("RGB", (0, 3)), InvalidRequest, "has no pixels"),
        (Image.open(io.BytesIO(saved(noise(64, 64))[:999])), InvalidRequest, "cut short"),
    ],
    ids=lambda value: None if isinstance(value, type) else type(value).__name__,
)
async def test_a_refusal_names_the_field_and_the_cause(loader, source, kind, words):
    with pytest.raises(InvalidRequest, match=words) as caught:
        await load(loader, source)
    assert (type(caught.value), caught.value.param) == (kind, FIELD)
    assert str(caught.value).startswith(FIELD)
