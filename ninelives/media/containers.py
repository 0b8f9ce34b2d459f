"""Tells a video's container by its first bytes, and whether all of it is there.

FFmpeg takes the end of the bytes for the end of the video, so a cut is found from the sizes in the headers.
"""

from ninelives.media.protocol import DAMAGED, Refused

NAMES = "MP4, MOV, WebM, MKV, AVI, GIF"


def container_of(data: bytes) -> str:
    """FFmpeg's name for the container. Raises Refused for an unknown one, or for a file that is cut short."""
    if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        name, is_whole = "mov", _has_whole_boxes(data)
    elif data.startswith(b"\x1a\x45\xdf\xa3"):
        name, is_whole = "matroska", _has_whole_segment(data)
    elif data.startswith(b"RIFF") and data[8:12] == b"AVI ":
        name, is_whole = "avi", 8 + int.from_bytes(data[4:8], "little") <= len(data)
    elif data.startswith(b"GIF8"):
        name, is_whole = "gif", data.rstrip(b"\0\r\n").endswith(b";")
    else:
        raise Refused(f"is not a video in a format that is read; send one of {NAMES}")
    if not is_whole:
        raise Refused(DAMAGED)
    return name


def _has_whole_boxes(data: bytes) -> bool:
    """Only the boxes of frames and of their index count, as some cameras append bytes of their own."""
    at = 0
    while at + 8 <= len(data):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:  # 0 stands for the rest of the file
            break
        if (at := at + size) > len(data):
            return kind not in (b"moov", b"moof", b"mdat")
    return True


def _has_whole_segment(data: bytes) -> bool:
    """The segment follows the header. That of a live recording does not tell its size."""
    end = 0
    for _ in range(2):
        if (at := end + 4) >= len(data):  # past the element's id
            return False
        width = 9 - data[at].bit_length()  # a size's leading zeros tell its own width
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(data[at : at + width]) & unknown) == unknown:
            return True
        end = at + width + size
    return end <= len(data)
