"""The media flags and the processor's files."""

import json
import threading

import pytest

from ninelives.cli.values import counts
from ninelives.config.fingerprint import fingerprint
from ninelives.config.media import tower_for
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.specs.media import QwenImages, QwenVideos, SmolVlmImages
from tests.support.media import media_spec


def write(folder, name, **keys):
    (folder / f"{name}_config.json").write_text(json.dumps(keys))


def test_the_flags_win_over_the_files_and_the_newer_file_over_the_older(tmp_path):
    def sizes(*family, **settings):
        processing = media_spec(tmp_path, *family, **settings)[0].processing
        return processing.images, processing.videos

    assert sizes() == (QwenImages(), QwenVideos())
    assert sizes("smolvlm") == (SmolVlmImages(tile_size=512, longest_edge=2048), None)
    write(tmp_path, "preprocessor", size={"shortest_edge": 10, "longest_edge": 20}, image_mean=[0.5] * 3)
    write(tmp_path, "video_preprocessor", size={"shortest_edge": 30, "longest_edge": 40}, num_frames=8)
    assert sizes() == (
        QwenImages(min_pixels=10, max_pixels=20),
        QwenVideos(min_pixels=30, max_pixels=40, num_frames=8),
    )
    write(tmp_path, "processor", image_processor={"max_pixels": 70_000, "size": {"shortest_edge": 5}})
    assert sizes()[0] == QwenImages(min_pixels=5, max_pixels=70_000)
    flag = {"size": {"longest_edge": 99}, "fps": 1, "do_sample_frames": True}
    flag |= {"videos_kwargs": {"size": {"longest_edge": 77}}}
    assert sizes(mm_processor_kwargs=flag, media_io_kwargs={"video": {"num_frames": 6}}) == (
        QwenImages(min_pixels=5, max_pixels=99),
        QwenVideos(min_pixels=30, max_pixels=77, fps=1, max_frames=6),
    )


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        (
            "qwen",
            {"mm_processor_kwargs": {"num_crops": 4, "do_resize": False}},
            "honour num_crops, do_resize;",
        ),
        ("qwen", {"mm_processor_kwargs": {"images_kwargs": {"fps": 1}}}, "honour images_kwargs.fps;"),
        ("qwen", {"mm_processor_kwargs": {"size": {"height": 9}}}, "honour size.height;"),
        ("qwen", {"mm_processor_kwargs": {"max_pixels": "many"}}, "max_pixels"),
        (
            "smolvlm",
            {"mm_processor_kwargs": {"max_pixels": 9}},
            "takes size.longest_edge, do_image_splitting",
        ),
        ("gemma4", {"mm_processor_kwargs": {"max_soft_tokens": 100}}, "max_soft_tokens"),
        (
            "qwen",
            {"media_io_kwargs": {"video": {"video_backend": "opencv"}}},
            "--media-io-kwargs .*video_backend",
        ),
        ("qwen", {"media_io_kwargs": {"video": {"num_frames": 0}}}, "video.num_frames"),
        ("qwen", {"limit_mm_per_prompt": {"images": 1}}, "--limit-mm-per-prompt .*images"),
        ("qwen", {"allowed_media_domains": ["*.a.test"]}, "whole name"),
        ("qwen", {"allowed_media_domains": ["https://a.test"]}, "whole name"),
        ("qwen", {"allowed_media_domains": ["a.test:80"]}, "whole name"),
        ("qwen", {"allowed_local_media_path": "/no/such/folder"}, "not a folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, family, settings, words):
    with pytest.raises(StartupError, match=words):
        media_spec(tmp_path, family, **settings)


def test_files_and_variables_that_cannot_be_honoured_are_refused(tmp_path, monkeypatch):
    write(tmp_path, "preprocessor", image_std=[0.2] * 3)
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "soon")
    with pytest.raises(StartupError, match=r"VLLM_IMAGE_FETCH_TIMEOUT.*image_std.*--language-model-only"):
        media_spec(tmp_path)


def test_the_tower_is_planned_for_what_the_flags_allow(tmp_path):
    def longest(*family, max_length=10**6, **settings):
        tower = tower_for(media_spec(tmp_path, *family, **settings)[0], max_length)
        return tower and tower.max_span_tokens

    assert [longest(family) for family in ("qwen", "smolvlm", "gemma4")] == [16384, 64, 280]
    assert longest(max_length=4096) == 4096
    assert longest(limit_mm_per_prompt=counts("image=0")) == 12288
    assert longest(limit_mm_per_prompt={"video": 0}, mm_processor_kwargs={"max_pixels": 1 << 20}) == 1024
    assert longest("gemma4", limit_mm_per_prompt=counts("image=0, audio=0")) is None


def test_a_key_or_a_flag_that_changes_nothing_gets_a_notice(tmp_path):
    _, (notice,) = media_spec(tmp_path, limit_mm_per_prompt={"image": {"count": 1, "width": 9}, "audio": 1})
    assert notice.endswith("have no effect: audio, image.width.")
    _, notices = media_spec(tmp_path, "text", allowed_media_domains="a.test")
    assert notices == ["--allowed-media-domains has no effect: only text is served."]


@pytest.mark.parametrize(
    ("family", "settings", "flag"),
    [
        ("text", {"media_io_kwargs": {"audio": {}}}, "--media-io-kwargs"),
        ("text", {"limit_mm_per_prompt": {"images": 1}}, "--limit-mm-per-prompt"),
        (
            "gemma4",
            {"limit_mm_per_prompt": {"image": 0}, "media_io_kwargs": {"video": {"video_backend": "opencv"}}},
            "--media-io-kwargs",
        ),
    ],
)
def test_a_server_of_text_alone_starts_whatever_its_media_flags_hold(tmp_path, family, settings, flag):
    assert media_spec(tmp_path, family, **settings) == (None, [f"{flag} has no effect: only text is served."])


def test_all_that_changes_pixels_is_in_a_fingerprint_that_text_does_not_depend_on(tmp_path):
    def made(**settings):
        own = media_spec(tmp_path, **settings)[0].processing.fingerprint
        flags = EngineSettings(load_format="dummy", **settings)
        return own, fingerprint(tmp_path, flags, {}, b"", threading.Event())

    assert made() == made(mm_processor_cache_gb=0, allowed_media_domains=("a.test",))
    prints = [made(), made(mm_processor_kwargs={"fps": 1}), made(media_io_kwargs={"video": {"fps": 3}})]
    for resample, name in enumerate(("preprocessor", "video_preprocessor")):
        write(tmp_path, name, resample=resample)
        prints.append(made())
    assert [len(set(column)) for column in zip(*prints, strict=True)] == [5, 1]
