"""The sandbox's pixels and texts, against transformers' whole processors."""

from contextlib import aclosing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from transformers import Gemma4ImageProcessorPil, Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

from ninelives.errors import InvalidRequest, TooLarge
from ninelives.media.processors import smolvlm
from ninelives.media.protocol import Refused
from ninelives.specs.media import SmolVlmImages
from tests.support.media import VISIONS, data_url, load, media_loader, noise, pixels_of, saved

SHAPES = [(1, 1), (3, 1), (1, 3), (3, 3), (333, 217), (48, 400), (2000, 10), (3, 600)]
RAW = {"do_rescale": False, "do_normalize": False}


async def loaded(loader, picture):
    """Its tokens are also known to the last before it is resized."""
    media = await load(loader, data_url(saved(picture)))
    tokens = sum(one.length for one in media.inputs)
    assert tokens <= len(media.inputs) * loader._spec.max_span_tokens
    with pytest.raises(TooLarge, match=f"takes {tokens} tokens, and the prompt has room for {tokens - 1}"):
        await load(loader, saved(picture), max_tokens=tokens - 1)
    return media


def expanded(media, pad):
    assert media.text.count(pad) == len(media.inputs)
    return media.text.replace(pad, pad * media.inputs[0].length)


async def test_qwen_has_the_pixels_of_transformers(tmp_path):
    size = {"shortest_edge": 65536, "longest_edge": 70000}
    oracle = Qwen2VLImageProcessorPil(patch_size=16, size=dict(size))
    async with aclosing(media_loader(tmp_path, mm_processor_kwargs={"size": size})) as loader:
        for shape in [*SHAPES, (640, 480), (272, 240)]:
            media, wanted = await loaded(loader, noise(*shape)), oracle(noise(*shape), **RAW)
            (pixels,), ((_, rows, columns),) = pixels_of(media), wanted["image_grid_thw"]
            blocks = pixels.reshape(rows // 2, 2, 16, columns // 2, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5)
            assert np.array_equal(
                blocks.reshape(-1, 3, 256), wanted["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0]
            )
            assert media.inputs[0].length == rows * columns // 4
            assert media.text == media.placeholder == "<|vision_start|><|image_pad|><|vision_end|>"
        with pytest.raises(InvalidRequest, match=r"201 x 1 pixels, .* over 200 times"):
            await load(loader, saved(noise(201, 1)))


def check_smolvlm(spans, text, picture, **sizes):
    oracle = Idefics3ImageProcessorPil(max_image_size={"longest_edge": 512}, **sizes)
    wanted = oracle(picture, return_row_col_info=True, **RAW)
    assert np.array_equal(np.concatenate(spans).transpose(0, 3, 1, 2), wanted["pixel_values"][0])
    names = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        image_token="<image>",
        global_image_tag="<global-img>",
        image_seq_len=64,
    )
    assert text == Idefics3Processor.replace_image_token(names, wanted, 0)


async def test_smolvlm_has_the_tiles_and_the_text_of_transformers(tmp_path):
    async with aclosing(media_loader(tmp_path, "smolvlm")) as loader:
        for shape in [(1, 1), (640, 480), (5000, 1), (3, 600)]:
            media = await loaded(loader, noise(*shape))
            check_smolvlm(
                pixels_of(media), expanded(media, "<image>"), noise(*shape), size={"longest_edge": 2048}
            )


@pytest.mark.parametrize(("edge", "is_split"), [(512, True), (700, True), (1100, True), (700, False)])
def test_smolvlm_follows_its_settings(edge, is_split):
    sizes = SmolVlmImages(tile_size=512, longest_edge=edge, do_image_splitting=is_split)
    images = smolvlm.Images(sizes, VISIONS["smolvlm"])
    for shape in [(1, 3), (333, 217), (48, 400)]:
        _, text, spans = images(noise(*shape), 10**6)
        text = text.replace("<image>", "<image>" * 64)
        check_smolvlm(spans, text, noise(*shape), size={"longest_edge": edge}, do_image_splitting=is_split)
        with pytest.raises(Refused, match=f"takes {64 * len(spans)} tokens"):
            images(noise(*shape), 63)


def test_smolvlm_leaves_out_the_edge_that_fills_no_patch():
    vision = replace(VISIONS["smolvlm"], patch_size=14, merge_size=3)
    images = smolvlm.Images(SmolVlmImages(tile_size=384, longest_edge=384), vision)
    (span,) = images(noise(384, 384), 81).spans
    assert np.array_equal(span[0], noise(384, 384).crop((0, 0, 378, 378)))


async def test_gemma4_has_the_pixels_and_the_text_of_transformers(tmp_path):
    oracle = Gemma4ImageProcessorPil(max_soft_tokens=70)
    names = SimpleNamespace(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>")
    async with aclosing(
        media_loader(tmp_path, "gemma4", mm_processor_kwargs={"max_soft_tokens": 70})
    ) as loader:
        for shape in [*SHAPES, (5000, 1), (480, 336)]:
            media, wanted = await loaded(loader, noise(*shape)), oracle(noise(*shape), **RAW)
            ((pixels,),) = pixels_of(media)
            patches = pixels.reshape(len(pixels) // 16, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 768)
            assert np.array_equal(patches, wanted["pixel_values"][0, : len(patches)])
            assert expanded(media, "<|image|>") == Gemma4Processor.replace_image_token(names, wanted, 0)
