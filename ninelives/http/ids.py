"""The ids and the time in a call's reply. They are the same on every server that goes on with the call."""

import hashlib
import secrets
import time
from typing import Annotated

import msgspec
from msgspec import Meta

from ninelives.http.headers import MAX_HEADER_CHARS


class CallIds(msgspec.Struct, kw_only=True):
    """An id is a digest of the nonce and the tenant, so no choice of these gives another tenant's id."""

    nonce: Annotated[str, Meta(max_length=32)] = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    created_at: Annotated[int, Meta(ge=0, lt=2**40)] = msgspec.field(default_factory=lambda: int(time.time()))
    # The reply's id without its prefix, in the protocols where a client may choose it anyway.
    label: Annotated[str, Meta(max_length=MAX_HEADER_CHARS + 32)] = ""

    def derive(self, tenant: str, name: str, size_bytes: int = 12) -> str:
        """An id of `size_bytes` bytes, in hex. `name` tells the call's ids apart."""
        source = msgspec.msgpack.encode((self.nonce, tenant, name))
        return hashlib.blake2b(source, digest_size=size_bytes).hexdigest()
