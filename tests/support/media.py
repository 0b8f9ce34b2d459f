"""Pictures and videos that tests draw for themselves, and a loader for them that needs no model."""

import base64
import io
import json
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
from PIL import Image

from ninelives.actors.memory import Account, MemoryBudget
from ninelives.config.declarations import read_settings
from ninelives.config.findings import Findings
from ninelives.config.media import resolve_media
from ninelives.config.settings import EngineSettings
from ninelives.media.items import MediaSource
from ninelives.media.loader import MediaLoader
from ninelives.specs.vision import VisionSpec

FIELD = "messages[0].content[1]"

_TOWER = dict(num_layers=1, hidden_size=8, num_heads=1, num_kv_heads=1, head_dim=8, mlp_width=8)  # noqa: C408
VISIONS = {
    name: VisionSpec(processor=name, patch_size=16, image_token=1, **_TOWER, **own)
    for name, own in {
        "qwen": {"merge_size": 2, "frames_per_patch": 2, "video_token": 2},
        "smolvlm": {"merge_size": 4},
        "gemma4": {"merge_size": 3},
    }.items()
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(data, mime_type="image/png"):
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def video_file(
    frames, form="mp4", codec="libx264", fps=10, rotation=0, times_ms=None, sound=None, options=None
):
    file = io.BytesIO()
    with av.open(file, "w", form) as container:
        stream = container.add_stream(codec, fps, options)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        if times_ms:
            stream.codec_context.time_base = Fraction(1, 1000)
        if sound:
            track = container.add_stream(sound, 48000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*track.encode(silence), *track.encode()])
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            if times_ms:
                frame.pts, frame.time_base = times_ms[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def media_spec(folder, family="qwen", **settings):
    """Return it with its notices. The folder may hold the processor's files."""
    (folder / "config.json").write_text(json.dumps({"vision_config": {"image_size": 512}}))
    findings = Findings()
    spec = resolve_media(folder, VISIONS.get(family), read_settings(EngineSettings, settings), findings)
    if findings.problems:
        raise findings.refusal()
    return spec, findings.notices


def media_loader(folder, family="qwen", **settings):
    return MediaLoader(SimpleNamespace(media=media_spec(folder, family, **settings)[0]))


def new_charge(budget=None, tenant=""):
    return Account(budget or MemoryBudget(1 << 30), tenant).charge()


async def load(loader, source, kind="image", charge=None, salt="", max_tokens=1 << 20):
    source = MediaSource(kind, FIELD, source)
    return await loader.load(source, charge or new_charge(), salt=salt, max_tokens=max_tokens)


def pixels_of(media):
    """Each span's, as [frames, height, width, 3]."""
    return [np.frombuffer(one.pixels, np.uint8).reshape(-1, one.height, one.width, 3) for one in media.inputs]
