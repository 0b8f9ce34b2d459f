"""Turns the placeholders that a chat template wrote into the pad tokens of their pictures and videos."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.errors import InvalidRequest
from ninelives.media.items import Media
from ninelives.messages.media import MediaSpan
from ninelives.specs.vision import VisionSpec


class Placeholders:
    """Of one chat. `masked` is its rendering in which no client's text can pass for a placeholder."""

    def __init__(self, vision: VisionSpec, items: Sequence[Media], masked: str) -> None:
        self._pads = {vision.image_token, vision.video_token}
        self._inputs = [one for item in items for one in item.inputs]
        self._found: list[tuple[int, Media]] = []
        end = 0
        for item in items:
            if (start := masked.find(item.placeholder, end)) < 0:
                raise _not_shown(item.kind)
            self._found.append((start, item))
            end = start + len(item.placeholder)

    def expand_text(self, text: str) -> str:
        """It is a rendering, or the start of one. Each span then has one pad token."""
        parts: list[str] = []
        end = 0
        for start, item in self._found:
            if start + len(item.placeholder) > len(text):
                break
            if not text.startswith(item.placeholder, start):
                raise _not_shown(item.kind)
            parts += (text[end:start], item.text)
            end = start + len(item.placeholder)
        return "".join([*parts, text[end:]])

    def expand_tokens(self, token_ids: list[int], *, is_whole: bool) -> tuple[list[int], list[MediaSpan]]:
        """Repeat each pad token, once for every token of its span."""
        places = [place for place, token in enumerate(token_ids) if token in self._pads]
        if is_whole and len(places) != len(self._inputs):
            raise _not_shown(self._found[0][1].kind)
        expanded: list[int] = []
        spans, end = [], 0
        for place, one in zip(places, self._inputs, strict=False):
            expanded += token_ids[end:place]
            spans.append(MediaSpan(len(expanded), one.length, one.digest, one.frames, one.height, one.width))
            expanded += token_ids[place : place + 1] * one.length
            end = place + 1
        return expanded + token_ids[end:], spans


class Kept(NamedTuple):
    positions: slice
    spans: list[MediaSpan]


def truncate_spans(spans: Sequence[MediaSpan], start: int, end: int) -> Kept:
    """Narrow the run that truncation keeps until it cuts no span, and move the spans that are left in it."""
    for span in spans:
        if span.start < start < span.end:
            start = span.end
        if span.start < end < span.end:
            end = span.start
    inside = (span for span in spans if start <= span.start and span.end <= end)
    return Kept(slice(start, end), [replace(span, start=span.start - start) for span in inside])


def _not_shown(kind: str) -> InvalidRequest:
    return InvalidRequest(
        f"The chat template does not write one placeholder for each {kind} in messages.", "messages"
    )
