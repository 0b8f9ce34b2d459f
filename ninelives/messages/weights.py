"""Which weights a call runs on."""

import msgspec

MAX_NAME_CHARS = 128
NAME_CHARS = 12  # of the fingerprint, for a version that was given no name


class WeightVersion(msgspec.Struct, frozen=True):
    number: int = 0  # never repeats within one engine
    name: str = ""  # what results call it
    fingerprint: str = ""  # of these weights, with the tokenizer and the template


def weight_version(number: int, fingerprint: str, name: str | None = None) -> WeightVersion:
    """Without a name of its own, it has the same one on every server that serves these weights."""
    return WeightVersion(number, name or fingerprint[:NAME_CHARS], fingerprint)
