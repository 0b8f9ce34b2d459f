"""`python -m ninelives.media.sandbox`: the media sandbox, which decodes and resizes each file in a fork."""

import os
import sys

import msgspec

from ninelives.actors.forks import Work, serve_forks
from ninelives.specs.media import Processing

# transformers imports these if it can find them, which takes many times as long as all the rest.
_HIDDEN = ("torch", "torchvision")


def _prepare(setup: bytes) -> Work:
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]  # None bars the import
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # or it reports that they are missing
    from ninelives.media.decoder import Decoder

    return Decoder(msgspec.msgpack.decode(setup, type=Processing))


if __name__ == "__main__":
    serve_forks(_prepare)
