"""The signature of a thinking block. Where the thinking is not displayed, its signature carries it.

A client sends the block back as it came, so any server can give the model its reasoning again. The signature
keeps the thinking off the screen, and does not keep it secret or prove who wrote it.
"""

import base64

from ninelives import InvalidRequest

PLAIN_SIGNATURE = "unsigned"  # clients need one to send thinking back

_PREFIX = "ninelives1"


def signature_of(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str | None) -> str:
    """The reasoning that a signature carries. It is empty for another provider's signature."""
    if not signature or not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest(
            "messages holds a thinking block with a damaged signature; send it back as it came.", "messages"
        ) from None
