"""Reads one line of OpenAI's batch format: its id, its request, and its place among shared prefixes."""

import re
from contextlib import suppress
from itertools import chain, repeat
from zlib import crc32

import msgspec
from msgspec import Raw

from ninelives.http.body import MAX_BODY_BYTES

MAX_LINE_BYTES = MAX_BODY_BYTES + (1 << 16)
MAX_ID_CHARS = 4096

# A prompt is compared in pieces of these sizes: finely at its start, and up to some 5 MB in all.
_PIECES_BYTES = tuple(chain.from_iterable(repeat(64 << 2 * level, 16) for level in range(7)))
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,%d}")' % MAX_ID_CHARS)


class BadLine(Exception):
    """The message ends a sentence that starts with the line's number."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class Line(msgspec.Struct, gc=False):
    url: str
    body: Raw
    custom_id: str
    method: str = "POST"


class _Named(msgspec.Struct, gc=False):
    custom_id: str


class _Prompt(msgspec.Struct, gc=False):
    """The fields of a body that make its prompt, in the order in which a template writes them."""

    model: Raw = Raw()
    cache_salt: Raw = Raw()
    tools: Raw = Raw()
    instructions: Raw = Raw()
    documents: Raw = Raw()
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()


_decode_line = msgspec.json.Decoder(Line).decode
_decode_named = msgspec.json.Decoder(_Named).decode
_decode_prompt = msgspec.json.Decoder(_Prompt).decode


def read_line(data: bytes) -> Line:
    """Raises BadLine. What is wrong within the body is for its endpoint to tell."""
    if len(data) > MAX_LINE_BYTES:
        raise BadLine(f"is longer than {MAX_LINE_BYTES} bytes, which is the limit.")
    try:
        if not data.isascii():
            data.decode()
        line = _decode_line(data)
    except UnicodeDecodeError as error:
        raise BadLine(f"is not UTF-8 at its byte {error.start + 1}; save the file as UTF-8.") from None
    except msgspec.ValidationError as error:
        field = re.search(r"`(?:\$\.)?(custom_id|url|body|method)`", str(error))
        needs = "It needs a custom_id and a url, which are texts, and a body."
        raise BadLine(f"is not a request: {error}. {needs}", field and field[1]) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLine(f"is not valid JSON: {error!s:.200}.") from None
    if not 0 < len(line.custom_id) <= MAX_ID_CHARS:
        raise BadLine(f"needs a custom_id of 1 to {MAX_ID_CHARS} characters.", "custom_id")
    if line.method.upper() != "POST":
        raise BadLine(f"has the method {line.method!r:.40}; use POST.", "method")
    return line


def find_custom_id(data: bytes) -> str | None:
    """A line's custom_id, even if the line is bad, as long as it can still be made out."""
    with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
        try:
            custom_id = _decode_named(data).custom_id
        except msgspec.ValidationError:
            return None
        except msgspec.DecodeError:
            found = _CUSTOM_ID.search(data)
            custom_id = msgspec.json.decode(found[1], type=str) if found else ""
        return custom_id if 0 < len(custom_id) <= MAX_ID_CHARS else None
    return None


def prefix_key(data: bytes) -> bytes:
    """Lines that are sorted by it stand next to those with which they share the longest prefix.

    It has a checksum for each whole piece of the prompt, so it stays small however long the prompt is.
    """
    try:
        line = read_line(data)
        model, salt, *parts = msgspec.structs.astuple(_decode_prompt(line.body))
    except (BadLine, msgspec.MsgspecError, RecursionError):
        return b""
    sums, text, start = [crc32(b" ".join((line.url.encode(), model, salt)))], memoryview(b"".join(parts)), 0
    for size in _PIECES_BYTES:
        if start + size > len(text):
            break
        sums.append(crc32(text[start : start + size]))
        start += size
    return b"".join(one.to_bytes(4) for one in sums)
