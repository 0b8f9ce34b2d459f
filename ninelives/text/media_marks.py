"""Carries a chat's images and videos past the edits of its texts, and through its template.

In a message's content each is a *mark*: a text with a secret, its kind and its number. So it keeps its place
when turns are merged or moved. Only the template gets it as a part, and writes a placeholder for it.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

_SECRET = secrets.token_hex(8)
# Texts are joined by newlines, which are not the client's and must not stand around an image.
_MARK = re.compile(rf"\n?{_SECRET}(image|video)(\d+){_SECRET}\n?")


class MediaMark(NamedTuple):
    """Takes the place of a content part, once the engine has the part's source."""

    kind: str
    number: int  # in the order of the client's messages

    def __str__(self) -> str:
        return f"{_SECRET}{self.kind}{self.number}{_SECRET}"


def has_marks(texts: Iterable[str]) -> bool:
    return any(_SECRET in text for text in texts)


def marks_in(texts: Iterable[str]) -> list[MediaMark]:
    return [
        MediaMark(kind, int(number))
        for text in texts
        if _SECRET in text
        for kind, number in _MARK.findall(text)
    ]


def template_parts(text: str) -> Iterator[dict[str, str]]:
    end = 0
    for mark in _MARK.finditer(text):
        if mark.start() > end:
            yield {"type": "text", "text": text[end : mark.start()]}
        yield {"type": mark[1]}
        end = mark.end()
    if end < len(text) or not end:
        yield {"type": "text", "text": text[end:]}


def with_media_after_results(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the images of tool results to a user turn after them, for a template that drops them."""
    moved: list[dict[str, Any]] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not is_result or not (marks := marks_in(text for one in run for text in one["content"])):
            moved += run
            continue
        for result in run:
            texts = [_MARK.sub(r"\n[The \1 follows.]\n", text).strip("\n") for text in result["content"]]
            moved.append(result | {"content": texts})
        moved.append({"role": "user", "content": list(map(str, marks))})
    return moved
