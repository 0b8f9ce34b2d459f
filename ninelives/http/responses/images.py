"""Puts the content of each image's URL into a conversation, so that nothing later has to fetch it again."""

from base64 import b64encode
from collections.abc import Mapping

from ninelives.actors.memory import Charge
from ninelives.http.endpoint import Call
from ninelives.http.responses.request import Item, image_parts


async def inline_images(call: Call, items: list[Item], charge: Charge) -> None:
    """Replace each image's URL with its content.

    A stored response, a router's record and each try at truncation then see the same images.
    """
    if "image" not in call.engine.media_kinds or not (parts := image_parts(items)):
        return
    files = await call.engine.fetch_images([part.image_url or "" for part in parts])
    if not files:
        return
    size_bytes = sum(len(files.get(part.image_url or "", b"")) for part in parts)
    await charge.reserve(size_bytes * 4 // 3)
    urls = await call.compute(lambda: _data_urls(files), 3 * sum(map(len, files.values())))
    for part in parts:
        part.image_url = urls.get(part.image_url or "", part.image_url)


def _data_urls(files: Mapping[str, bytes]) -> dict[str, str]:
    return {url: f"data:;base64,{b64encode(data).decode()}" for url, data in files.items()}
