"""Turns one task's file into spans, inside a fork of the sandbox."""

import binascii
import hashlib
import importlib
import importlib.util
import resource
import struct
from collections.abc import Callable

import msgspec
from PIL import Image

from ninelives.actors.forks import Channel, set_limits
from ninelives.media import pictures
from ninelives.media.processors import Processed
from ninelives.media.protocol import Layout, Refusal, Refused, Span, Task
from ninelives.specs.media import Processing

_NO_FILES = {resource.RLIMIT_NOFILE: 0, resource.RLIMIT_FSIZE: 0}  # which also leaves it no new socket
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Decoder:
    """It is made once, before any fork, and imports only what the model needs."""

    def __init__(self, processing: Processing) -> None:
        self._processing = processing
        pictures.prepare()
        family = importlib.import_module(f"ninelives.media.processors.{processing.vision.processor}")
        self._images: Callable[[Image.Image, int], Processed] = family.Images(
            processing.images, processing.vision
        )
        if processing.videos:
            self._videos = family.Videos(processing.videos, processing.vision)
        self._read_video: Callable[..., Processed] | None = None
        if processing.videos and importlib.util.find_spec("av"):
            from ninelives.media.videos import read_video

            self._read_video = read_video

    def __call__(self, channel: Channel) -> None:
        task = msgspec.msgpack.decode(channel.receive(), type=Task)
        set_limits(task.cpu_s, task.memory_bytes, _NO_FILES)
        answer: Layout | Refusal
        frames: list[bytes] = []
        try:
            placeholder, text, arrays = self._process(task, channel.receive())
            frames = [array.tobytes() for array in arrays]
            spans = [_span(array.shape, pixels) for array, pixels in zip(arrays, frames, strict=True)]
            answer = Layout(placeholder, text, spans)
        except Refused as error:
            answer = error.refusal
        except MemoryError:
            reason = f"needs more than {task.memory_bytes >> 20} MiB to decode; send a smaller {task.kind}"
            answer, frames = Refusal(reason, is_too_large=True), []
        for frame in (msgspec.msgpack.encode(answer), *frames):
            channel.send(frame)

    def _process(self, task: Task, data: bytes) -> Processed:
        if task.encoding == "frames":
            return self._frame_list(data, task.max_tokens)
        if task.encoding == "base64":
            data = _from_base64(data)
        if not data:
            raise Refused("is empty")
        if task.kind == "image":
            return self._images(pictures.read_picture(data, self._processing), task.max_tokens)
        if self._read_video is None:
            raise Refused(
                "is a video's file, and reading one needs PyAV; install ninelives[video] on the server"
            )
        return self._read_video(data, self._videos, self._processing.max_source_pixels, task.max_tokens)

    def _frame_list(self, data: bytes, max_tokens: int) -> Processed:
        """The client has sampled these frames, so all are taken, at the first one's size."""
        videos, count = self._videos, data.count(b",") + 1
        if count > videos.sizes.max_frames:
            raise Refused(
                f"has {count} frames, and the limit is {videos.sizes.max_frames}; send fewer",
                is_too_large=True,
            )
        frames, size = [], None
        for index, part in enumerate(data.split(b",")):
            try:
                picture = pictures.read_picture(_from_base64(part), self._processing)
            except Refused as error:
                reason, is_too_large = error.refusal.reason, error.refusal.is_too_large
                raise Refused(
                    f"has a frame, at index {index}, that {reason}", is_too_large=is_too_large
                ) from None
            size = size or videos.frame_size(count, *picture.size, max_tokens)
            frames.append(videos.resize(picture, size))
        joined: Processed = videos.join(
            frames, [index / videos.sizes.frame_list_fps for index in range(count)]
        )
        return joined


def _from_base64(text: bytes) -> bytes:
    """Decode base64. Line breaks, the URL-safe alphabet and missing padding are all accepted."""
    text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise Refused("is cut short, or is not valid base64") from None


def _span(shape: tuple[int, ...], pixels: bytes) -> Span:
    frames, height, width, _ = shape
    digest = hashlib.sha256(struct.pack("<3I", frames, height, width))
    digest.update(pixels)
    return Span(digest.digest(), frames, height, width)
