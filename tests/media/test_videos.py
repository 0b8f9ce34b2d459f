"""Videos through the real sandbox. The oracle is the code of transformers' processor, less its resizing."""

import base64
import io
import itertools
from contextlib import aclosing
from types import SimpleNamespace

import av
import numpy as np
import pytest
import pytest_asyncio
import torch
from PIL import Image
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

from ninelives.errors import InvalidRequest, TooLarge
from ninelives.media import videos
from ninelives.media.processors.qwen import Videos
from ninelives.media.protocol import Refused
from ninelives.specs.media import QwenVideos
from tests.support.media import VISIONS, data_url, load, media_loader, noise, pixels_of, saved, video_file

in_module_loop = pytest.mark.asyncio(loop_scope="module")

RAMP = [Image.new("RGB", (96, 64), (6 * index,) * 3) for index in range(36)]
QWEN = Videos(QwenVideos(), VISIONS["qwen"])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def loader(tmp_path_factory):
    async with aclosing(media_loader(tmp_path_factory.mktemp("model"))) as loader:
        yield loader


def sampled(total, fps):
    own = SimpleNamespace(fps=2, min_frames=4, max_frames=768)
    return Qwen3VLVideoProcessor.sample_frames(own, SimpleNamespace(total_num_frames=total, fps=fps)).tolist()


def text_of(indices, fps):
    """For spans of one token."""
    own = SimpleNamespace(
        video_processor=SimpleNamespace(merge_size=1, temporal_patch_size=2),
        vision_start_token="<|vision_start|>",
        video_token="<|video_pad|>",
        vision_end_token="<|vision_end|>",
        _calculate_timestamps=lambda *given: Qwen3VLProcessor._calculate_timestamps(None, *given),
    )
    inputs = {
        "video_grid_thw": np.array([[(len(indices) + 1) // 2, 1, 1]]),
        "video_metadata": [SimpleNamespace(fps=fps, frames_indices=list(indices))],
    }
    return Qwen3VLProcessor.replace_video_token(own, inputs, 0)


def frame_list(frames):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(one).decode() for one in frames)


def test_frames_are_sampled_and_sized_as_in_transformers():
    for total, fps in itertools.product([2, 3, 5, 36, 301, 90_000], [0.5, 10, 29.97]):
        assert QWEN.sample(total, fps) == sampled(total, fps)
    sides = [1, 7, 31, 48, 80, 199, 1080, 4000]
    for count, width, height in itertools.product([2, 5, 768], sides, sides):
        if max(width, height) <= 200 * min(width, height):
            size = QWEN.frame_size(count, width, height, 10**9)
            assert size[::-1] == smart_resize(count, height, width, 2, 32, 4096, 25_165_824)
            assert size[0] * size[1] // 1024 <= QWEN.sizes.max_span_tokens(VISIONS["qwen"])


def test_frames_are_resized_as_torch_does_it():
    """torchvision makes this call. It rounds otherwise than Pillow, by a level or two."""
    frame = noise(150, 90)
    pixels = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[None]
    wanted = torch.nn.functional.interpolate(pixels, (64, 96), mode="bicubic", antialias=True)
    assert np.abs(QWEN.resize(frame, (96, 64)) - wanted[0].permute(1, 2, 0).int().numpy()).max() <= 2


@in_module_loop
@pytest.mark.parametrize(
    ("form", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("mp4", "libsvtav1"),
        ("webm", "libvpx-vp9"),
        ("webm", "libvpx"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("avi", "mjpeg"),
        ("gif", "gif"),
    ],
)
async def test_each_format_gives_its_sampled_frames_and_their_times_unless_it_is_cut(loader, form, codec):
    sound = {"mp4": "aac", "webm": "libopus"}.get(form)
    file, indices = video_file(RAMP, form, codec, sound=sound), sampled(36, 10)
    media = await load(loader, data_url(file, "video/mp4"), "video")
    with av.open(io.BytesIO(file)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(np.concatenate(pixels_of(media)), [frames[at] for at in [*indices, indices[-1]]])
    assert media.text == text_of(indices, 10)
    assert [(one.frames, one.length) for one in media.inputs] == [(2, 6)] * 4
    for size in (14, len(file) // 2, len(file) * 9 // 10):
        with pytest.raises(InvalidRequest, match="is cut short or damaged"):
            await load(loader, file[:size], "video")


@in_module_loop
async def test_a_file_that_is_cut_between_frames_is_refused_though_its_index_comes_first(loader, tmp_path):
    with (
        av.open(io.BytesIO(video_file(RAMP))) as source,
        av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in itertools.islice(source.demux(), 36):
            packet.stream, last_bytes = stream, packet.size
            copy.mux(packet)
    file = (tmp_path / "a.mp4").read_bytes()
    assert len((await load(loader, file, "video")).inputs) == 4
    with pytest.raises(InvalidRequest, match="is cut short"):
        await load(loader, file[:-last_bytes], "video")


@in_module_loop
@pytest.mark.parametrize("first", [15, 30])
async def test_a_clip_that_was_trimmed_at_an_open_group_of_frames_is_read(loader, first):
    frames = [noise(8, 8, at // 5).resize((64, 64)).rotate(at) for at in range(60)]
    whole = video_file(frames, options={"x264-params": "keyint=15:scenecut=0:open-gop=1"})
    with av.open(io.BytesIO(whole)) as source, av.open(file := io.BytesIO(), "w", "mp4") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        packets = (one for one in source.demux() if one.size)
        for packet in itertools.dropwhile(lambda one: one.pts * one.time_base * 10 != first, packets):
            packet.stream = stream
            copy.mux(packet)
    seen = pixels_of(await load(loader, file.getvalue(), "video"))
    for frame, wanted in ((seen[0][0], frames[first]), (seen[-1][-1], frames[-1])):
        assert np.abs(frame - np.asarray(wanted, int)).mean() < 10


@in_module_loop
@pytest.mark.parametrize("degrees", [90, 180, -90])
async def test_a_video_is_turned_as_a_player_turns_it(loader, degrees):
    frame = Image.new("RGB", (96, 64))
    frame.paste((255, 255, 255), (0, 0, 32, 32))
    (pair,) = pixels_of(await load(loader, video_file([frame], rotation=degrees), "video"))
    assert np.abs(pair - np.asarray(frame.rotate(degrees, expand=True), int)).max() < 40


@in_module_loop
async def test_frames_at_an_unsteady_rate_have_their_own_times(loader):
    file = video_file(RAMP[:4], "webm", "libvpx-vp9", times_ms=[0, 200, 400, 1800])
    media = await load(loader, file, "video")
    assert media.text == text_of([0, 2, 4, 18], 10)


@in_module_loop
async def test_a_list_of_frames_is_taken_whole_at_one_a_second(loader):
    frames = [noise(64, 96, seed) for seed in range(5)]
    media = await load(loader, frame_list(map(saved, frames)), "video")
    assert np.array_equal(np.concatenate(pixels_of(media)), [*frames, frames[-1]])
    assert media.text == text_of(range(5), 1)
    assert media.placeholder == "<|vision_start|><|video_pad|><|vision_end|>"


@in_module_loop
async def test_a_refusal_names_the_cause(loader, tmp_path):
    (tmp_path / "a.mp4").write_bytes(file := video_file(RAMP))
    for source, words in [
        (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{tmp_path}/a.mp4\n".encode(),
            "not a video in a format",
        ),
        (f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode(), "not a video in a format"),
        (saved(RAMP[0]), "not a video in a format that is read; send one of MP4"),
        (video_file(RAMP, "matroska", "ffv1"), "has a codec that is not read; send one of h264"),
        (frame_list([saved(RAMP[0]), saved(noise(64, 64))[:999]]), "a frame, at index 1, that is cut short"),
        (frame_list([b"a"] * 769), "has 769 frames, and the limit is 768"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            await load(loader, source, "video")
    with pytest.raises(TooLarge, match="takes 24 tokens, and the prompt has room for 23"):
        await load(loader, file, "video", max_tokens=23)


def test_a_file_past_a_limit_is_refused_before_it_is_decoded(monkeypatch):
    file = video_file(RAMP)
    monkeypatch.setattr(videos, "_decode", None)
    with pytest.raises(Refused, match="96 x 64 pixels, and the limit is 6,000"):
        videos.read_video(file, QWEN, 6000, 99)
    for name, limit in (("MAX_FRAMES", 35), ("MAX_TOTAL_PIXELS", 20 * 96 * 64)):
        monkeypatch.setattr(videos, name, limit)
        with pytest.raises(Refused, match=r"has more than (35|20) frames"):
            videos.read_video(file, QWEN, 10**6, 99)


async def test_without_pyav_a_file_is_refused_with_the_extras_name(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['av'] = None")
    monkeypatch.syspath_prepend(tmp_path)
    async with aclosing(media_loader(tmp_path)) as loader:
        with pytest.raises(InvalidRequest, match=r"install ninelives\[video\]"):
            await load(loader, video_file(RAMP), "video")
        assert (await load(loader, frame_list([saved(RAMP[0])]), "video")).inputs
