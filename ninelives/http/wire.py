"""What a router and a server say to each other, beside HTTP. The router needs nothing else of a protocol.

A router marks its calls with RELAY, and sends them as HTTP/1.0, so that no reply is chunked. A short reply
comes as it is, with its length. Any other comes as *parts*. Each part has bytes for the client, and the
entries that those add to the call's record. A router takes a part whole or not at all, so its record always
says just what the client has had. To go on elsewhere, it sends the record again, before the call's body.
"""

import struct
from enum import IntEnum

import msgspec

VERSION = "1"
CONTENT_TYPE = "application/x-ninelives-relay"
MAX_RECORD_BYTES = 64 << 20

# Headers of a call
PREFIX = "ninelives-"
RELAY = "Ninelives-Relay"  # VERSION; a reply has it too
RECORD_BYTES = "Ninelives-Record-Bytes"  # so much of the body is the record

# Headers of a reply
FINGERPRINT = "Ninelives-Fingerprint"  # once the model is loaded
CALLS = "Ninelives-Calls"  # in progress, from anyone
DRAINING = "Ninelives-Draining"
TENANT = "Ninelives-Tenant"  # of the call's key
STORED = "Ninelives-Stored"  # an id that later calls may name, and that this server will know
TRY_ANOTHER = "Ninelives-Try-Another"  # the refusal is this server's alone


class Kind(IntEnum):
    DATA = 0  # whole frames of a stream, or some of a plain body
    HEAD = 1  # its data is a Head
    END = 2  # its data is the status that the call ended with, in digits
    DRAINING = 3  # the server would have the call go on elsewhere
    FOLLOW = 4  # as DATA, but in place of entries it has the path at which to GET the rest of the stream


class Head(msgspec.Struct):
    """Of the client's reply."""

    status: int
    headers: dict[str, str]


PART_HEADER = struct.Struct("<BII")  # the kind, and the sizes of the entries and of the data


def part(kind: Kind, entries: bytes | bytearray = b"", data: bytes = b"") -> bytes:
    return b"".join((PART_HEADER.pack(kind, len(entries), len(data)), entries, data))
