"""Decodes the frames of a video that a model is to see. It runs only in the sandbox, and needs PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import av
from av.container import InputContainer
from av.video import VideoFrame, VideoStream
from PIL import Image

from ninelives.media.processors import Array, Processed
from ninelives.media.processors.qwen import Videos
from ninelives.media.protocol import Refused, check_pixels

MAX_FRAMES = 108_000  # in a file: an hour at 30 a second
MAX_TOTAL_PIXELS = 40_000_000_000  # of all those frames, as all are decoded: ten minutes of that in 1080p
UNKNOWN_FPS = 24.0
CONTAINERS = {"mov": "MP4, MOV", "matroska": "WebM, MKV", "avi": "AVI", "gif": "GIF"}  # and no playlist
CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg", "prores", "gif")

_DECODERS = ",".join((*CODECS, "libdav1d"))
_DAMAGED = "is cut short or damaged; send the whole file"


class _Timing(NamedTuple):
    frames: int
    seconds: float  # 0 if the file does not tell


def read_video(data: bytes, videos: Videos, max_pixels: int, max_tokens: int) -> Processed:
    """Raises Refused or MemoryError."""
    try:
        timing = _measure(data, max_pixels)
        for _ in range(2):  # in a few files, not every packet is one frame
            frames, times_s, count = _decode(data, timing, videos, max_pixels, max_tokens)
            if count == timing.frames:
                return videos.join(frames, times_s)
            if not count:
                break
            timing = timing._replace(frames=count)
    except (Refused, MemoryError):
        raise
    except Exception:
        pass
    raise Refused(_DAMAGED)


@contextmanager
def _open(data: bytes, max_pixels: int) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container is told by its first bytes, so FFmpeg tries none of its other readers."""
    options = {"protocol_whitelist": "none", "codec_whitelist": _DECODERS, "threads": "1"}
    with av.open(
        io.BytesIO(data), "r", _container(data), options, metadata_errors="ignore", io_open=_open_nothing
    ) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream):
            raise Refused("has no video track")
        if not stream.codec_context or stream.codec_context.codec.canonical_name not in CODECS:
            raise Refused(f"has a codec that is not read; send one of {', '.join(CODECS)}")
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}  # or it would paint over what is damaged
        if stream.width or stream.height:
            check_pixels(stream.width, stream.height, max_pixels)
        yield container, stream


def _container(data: bytes) -> str:
    if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return "mov"
    if data.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    if data.startswith(b"RIFF") and data[8:12] == b"AVI ":
        return "avi"
    if data.startswith(b"GIF8"):
        return "gif"
    raise Refused(f"is not a video in a format that is read; send one of {', '.join(CONTAINERS.values())}")


def _open_nothing(*what: object) -> NoReturn:
    raise Refused("refers to another file; send a video that holds its own frames")


def _measure(data: bytes, max_pixels: int) -> _Timing:
    """Go through the packets and decode none, so that a cut or overlong file is refused at once."""
    with _open(data, max_pixels) as (container, stream):
        most = min(MAX_FRAMES, MAX_TOTAL_PIXELS // max(stream.width * stream.height, 1))
        frames, first_s, last_s = 0, float("inf"), 0.0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Refused(_DAMAGED)
            if not packet.size:
                continue
            start_s = float((packet.pts or packet.dts or 0) * packet.time_base)
            stop_s = start_s + float((packet.duration or 0) * packet.time_base)
            if not packet.is_discard:
                frames, first_s, last_s = frames + 1, min(first_s, start_s), max(last_s, stop_s)
            if frames > most:
                raise Refused(
                    f"has more than {most:,} frames, which is the limit at {stream.width} x {stream.height} "
                    "pixels; send a shorter or smaller video",
                    is_too_large=True,
                )
        if not frames or _is_cut(data, stream):
            raise Refused(_DAMAGED)
        return _Timing(frames, last_s - first_s)


def _is_cut(data: bytes, stream: VideoStream) -> bool:
    """FFmpeg takes the end of the bytes for the end of the video, so this asks what the header promised."""
    match _container(data):
        case "mov":
            return any(entry.pos + entry.size > len(data) for entry in stream.index_entries)
        case "avi":
            return 8 + int.from_bytes(data[4:8], "little") > len(data)
        case "gif":
            return not data.rstrip(b"\0").endswith(b";")
    return _matroska_bytes(data) > len(data)


def _matroska_bytes(data: bytes) -> int:
    """Where the segment after the header ends. It is 0 for a live recording, which does not tell."""
    end = 0
    for _ in range(2):
        at = end + 4  # past the element's id, to its size, whose leading zeros tell its own width
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(data[at : at + width]) & unknown) == unknown:
            return 0
        end = at + width + size
    return end


def _decode(
    data: bytes, timing: _Timing, videos: Videos, max_pixels: int, max_tokens: int
) -> tuple[list[Array], list[float], int]:
    """Return the sampled frames, resized, with their times, and how many frames there were in all."""
    frames: list[Array] = []
    times_s: list[float] = []
    count, size, start_s = 0, (0, 0), 0.0
    with _open(data, max_pixels) as (container, stream):
        fps = _fps(stream, timing)
        wanted = set(videos.sample(timing.frames, fps))
        for index, frame in enumerate(container.decode(stream)):
            check_pixels(frame.width, frame.height, max_pixels)
            if not index:
                size = videos.frame_size(len(wanted), *_shown_size(frame, stream), max_tokens)
                start_s = frame.time or 0.0
            if index in wanted:
                frames.append(videos.resize(_upright(frame), size))
                times_s.append(_time_s(frame, index, fps, start_s))
            count += 1
    return frames, times_s, count


def _fps(stream: VideoStream, timing: _Timing) -> float:
    """The stated rate, unless the frames belie it, as those of a screen's recording do."""
    stated = float(stream.average_rate or 0)
    if timing.seconds <= 0 or abs(stated * timing.seconds - timing.frames) <= 1 + timing.frames / 100:
        return stated or UNKNOWN_FPS
    return timing.frames / timing.seconds


def _time_s(frame: VideoFrame, index: int, fps: float, start_s: float) -> float:
    """transformers counts frames at a steady rate. A frame that is far from that has its own time."""
    steady_s = index / fps
    own_s = steady_s if frame.pts is None else max(frame.time - start_s, 0.0)
    return steady_s if abs(own_s - steady_s) < 0.25 else own_s


def _shown_size(frame: VideoFrame, stream: VideoStream) -> tuple[int, int]:
    width = max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)
    return (frame.height, width) if _quarter_turns(frame) % 2 else (width, frame.height)


def _quarter_turns(frame: VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _upright(frame: VideoFrame) -> Image.Image:
    picture = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
    return picture.rotate(90 * _quarter_turns(frame), expand=True)
