"""Decodes the frames of a video that a model is to see. It runs only in the sandbox, and needs PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import av
import av.subtitles.codeccontext  # PyAV imports these two at its first file, which a fork could not
import av.subtitles.stream
from av.container import InputContainer
from av.video import VideoFrame, VideoStream
from PIL import Image

from ninelives.media.containers import container_of
from ninelives.media.processors import Array, Processed
from ninelives.media.processors.qwen import Videos
from ninelives.media.protocol import DAMAGED, Refused, check_pixels

MAX_FRAMES = 108_000  # in a file: an hour at 30 a second
MAX_TOTAL_PIXELS = 40_000_000_000  # of all those frames, as all are decoded: ten minutes of that in 1080p
UNKNOWN_FPS = 24.0
CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg", "prores", "gif")

_DECODERS = ",".join((*CODECS, "libdav1d"))


class _Timing(NamedTuple):
    frames: int
    seconds: float  # from the first frame to the last; 0 if the file does not tell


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
    raise Refused(DAMAGED)


@contextmanager
def _open(data: bytes, max_pixels: int) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container is named, so FFmpeg tries none of its other readers, such as those of playlists."""
    options = {"protocol_whitelist": "none", "codec_whitelist": _DECODERS, "threads": "1"}
    with av.open(
        io.BytesIO(data), "r", container_of(data), options, metadata_errors="ignore", io_open=_open_nothing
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


def _open_nothing(*what: object) -> NoReturn:
    raise Refused("refers to another file; send a video that holds its own frames")


def _measure(data: bytes, max_pixels: int) -> _Timing:
    """Go through the packets and decode none, so that an overlong file is refused at once."""
    with _open(data, max_pixels) as (container, stream):
        most = min(MAX_FRAMES, MAX_TOTAL_PIXELS // max(stream.width * stream.height, 1))
        frames, first_s, last_s = 0, float("inf"), 0.0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Refused(DAMAGED)
            if not packet.size:
                continue
            start_s = float(((packet.dts or 0) if packet.pts is None else packet.pts) * packet.time_base)
            if not packet.is_discard:
                frames, first_s, last_s = frames + 1, min(first_s, start_s), max(last_s, start_s)
            if frames > most:
                raise Refused(
                    f"has more than {most:,} frames, which is the limit at {stream.width} x {stream.height} "
                    "pixels; send a shorter or smaller video",
                    is_too_large=True,
                )
        if not frames:
            raise Refused(DAMAGED)
        return _Timing(frames, last_s - first_s)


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
        for index, frame in enumerate(_frames(container, stream)):
            check_pixels(frame.width, frame.height, max_pixels)
            if not index:
                size = videos.frame_size(len(wanted), *_shown_size(frame, stream), max_tokens)
                start_s = frame.time or 0.0
            if index in wanted:
                frames.append(videos.resize(_upright(frame), size))
                times_s.append(_time_s(frame, index, fps, start_s))
            count += 1
    return frames, times_s, count


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    """In a clip that was trimmed with no new encoding, the first packets may refer to frames before it."""
    has_begun = False
    for packet in container.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if has_begun or packet.is_keyframe:
                raise
            continue
        has_begun = has_begun or bool(frames)
        yield from frames


def _fps(stream: VideoStream, timing: _Timing) -> float:
    """The stated rate, unless the frames belie it, as those of a screen's recording do."""
    stated, gaps = float(stream.average_rate or 0), timing.frames - 1
    if timing.seconds <= 0 or not gaps or abs(stated * timing.seconds - gaps) <= 1 + gaps / 100:
        return stated or UNKNOWN_FPS
    return gaps / timing.seconds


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
