"""Resolves the flags and vLLM's variables for pictures and videos."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from yarl import URL

from ninelives.config.declarations import Seconds, flag
from ninelives.config.findings import Findings
from ninelives.config.memory import GIB
from ninelives.config.processors import resolve_sizes
from ninelives.config.settings import EngineSettings
from ninelives.specs.media import KindLimits, MediaKind, MediaSpec, PositiveInt, Processing, QwenVideos, Rate
from ninelives.specs.vision import VisionSpec

DEFAULT_PER_PROMPT = 999
MAX_FILE_MIB: dict[MediaKind, int] = {"image": 64, "video": 256}

_Count = Annotated[int, Meta(ge=0)]
_Byte = Annotated[int, Meta(ge=0, le=255)]
_FLAGS = ("mm_processor_kwargs", "media_io_kwargs", "allowed_media_domains", "allowed_local_media_path")


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Limit(_Strict, frozen=True):
    """The sizes only shape vLLM's dummy inputs for profiling."""

    count: _Count = DEFAULT_PER_PROMPT
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    length: int | None = None


class _Limits(_Strict, frozen=True):
    image: _Count | _Limit = DEFAULT_PER_PROMPT
    video: _Count | _Limit = DEFAULT_PER_PROMPT
    audio: _Count | _Limit = 0


class _ImageIo(_Strict, frozen=True):
    rgba_background_color: tuple[_Byte, _Byte, _Byte] = (255, 255, 255)


class _VideoIo(_Strict, frozen=True):
    num_frames: Annotated[int, Meta(ge=-1)] = -1  # -1 keeps the processor's own
    fps: Rate | None = None


class _MediaIo(_Strict, frozen=True):
    image: _ImageIo = _ImageIo()
    video: _VideoIo = _VideoIo()


class _Variables(msgspec.Struct, frozen=True, rename=lambda name: f"VLLM_{name.upper()}"):
    image_fetch_timeout: Seconds = 10.0
    video_fetch_timeout: Seconds = 30.0
    media_url_allow_redirects: bool = True
    max_media_download_size_mb: PositiveInt | None = None
    max_image_pixels: PositiveInt = 1 << 26


def resolve_media(
    folder: Path, vision: VisionSpec | None, settings: EngineSettings, findings: Findings
) -> MediaSpec | None:
    """Return None if the model or the limits take no media, and also after reporting a problem."""
    counts = _counts(settings, findings) if vision else {}
    if vision is None or not (counts["image"] or (counts["video"] and vision.video_token is not None)):
        idle = given_media_flags(settings)
        if vision is None and settings.limit_mm_per_prompt:
            idle.append(flag("limit_mm_per_prompt"))
        findings.notices += [f"{name} has no effect: only text is served." for name in idle]
        return None
    io = findings.read_keys("--media-io-kwargs", settings.media_io_kwargs or {}, _MediaIo) or _MediaIo()
    variables = _variables(findings)
    images, videos = resolve_sizes(folder, vision, settings, findings)
    if images is None:
        return None
    fetch_s = {"image": variables.image_fetch_timeout, "video": variables.video_fetch_timeout}
    return MediaSpec(
        processing=Processing(
            vision=vision,
            images=images,
            videos=videos and _with_io(videos, io.video, findings),
            background=io.image.rgba_background_color,
            max_source_pixels=variables.max_image_pixels,
        ),
        limits={
            kind: KindLimits(
                per_prompt=counts[kind],
                file_bytes=(variables.max_media_download_size_mb or MAX_FILE_MIB[kind]) << 20,
                fetch_s=fetch_s[kind],
            )
            for kind in MAX_FILE_MIB
            if kind == "image" or videos
        },
        allowed_domains=frozenset(_domain(name, findings) for name in settings.allowed_media_domains),
        allowed_folder=_folder(settings.allowed_local_media_path, findings),
        follows_redirects=variables.media_url_allow_redirects,
        cache_bytes=int(settings.mm_processor_cache_gb * GIB),
    )


def given_media_flags(settings: EngineSettings) -> list[str]:
    return [flag(name) for name in _FLAGS if getattr(settings, name)]


def tower_for(media: MediaSpec | None, max_length: int) -> VisionSpec | None:
    """A tower is loaded only if media may come, and planned for the longest span that can."""
    if media is None:
        return None
    return replace(media.processing.vision, max_span_tokens=min(media.max_span_tokens, max_length))


def host_of(url: URL) -> str:
    """The one spelling by which a host is compared with --allowed-media-domains."""
    host = (url.raw_host or "").lower().removesuffix(".")
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    return host


def _counts(settings: EngineSettings, findings: Findings) -> dict[str, int]:
    name = "--limit-mm-per-prompt"
    limits = findings.read_keys(name, settings.limit_mm_per_prompt or {}, _Limits) or _Limits()
    given: dict[str, Any] = settings.limit_mm_per_prompt or {}
    sizes = [f"{kind}.{key}" for kind, one in given.items() if isinstance(one, dict) for key in one]
    counts = {
        kind: one.count if isinstance(one, _Limit) else one
        for kind, one in msgspec.structs.asdict(limits).items()
    }
    idle = [key for key in sizes if not key.endswith(".count")] + ["audio"] * bool(counts["audio"])
    findings.note_idle_keys(name, idle)
    return counts


def _variables(findings: Findings) -> _Variables:
    given = {name: text for name in _Variables.__struct_encode_fields__ if (text := os.environ.get(name))}
    try:
        return msgspec.convert(given, _Variables, strict=False)
    except msgspec.ValidationError as error:
        findings.problems.append(f"An environment variable cannot be used: {str(error).replace('$.', '')}.")
        return _Variables()


def _with_io(videos: QwenVideos, io: _VideoIo, findings: Findings) -> QwenVideos:
    if not io.num_frames:
        findings.problems.append("--media-io-kwargs has 0 for video.num_frames; use a count, or -1.")
    if io.num_frames > 0:
        videos = replace(videos, max_frames=io.num_frames)
    return replace(videos, fps=io.fps, frame_list_fps=io.fps) if io.fps else videos


def _domain(name: str, findings: Findings) -> str:
    with suppress(ValueError):
        if "*" not in name and (host := host_of(URL.build(scheme="http", host=name.strip("[]")))):
            return host
    findings.problems.append(
        f"--allowed-media-domains has {name!r:.80}; give each host's whole name or address, with no scheme, "
        "port or wildcard."
    )
    return name


def _folder(name: str | None, findings: Findings) -> str | None:
    if not name:
        return None
    path = os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.path.isdir(path):  # noqa: PTH112
        findings.problems.append(f"--allowed-local-media-path is {name}, which is not a folder.")
    return path
