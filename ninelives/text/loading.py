"""Finds and loads the tokenizer that a deployment asks for."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.config import files
from ninelives.config.resolve import Deployment
from ninelives.text.tokenizer import Tokenizer, byte_tokenizer, has_tokenizer, load_tokenizer


class Text(NamedTuple):
    tokenizer: Tokenizer
    end_of_text: int | None
    vocabulary: bytes = b""  # for `WorkerSpec`


def load_text(folder: Path, deployment: Deployment) -> Text:
    settings = deployment.settings
    if settings.tokenizer:
        folder = files.fetch(settings.tokenizer, replace(settings, revision=None), files.SMALL_FILES)
    elif settings.load_format == "dummy" and not has_tokenizer(folder):
        deployment.notices.append("The model has no tokenizer, so each byte of a text is one token.")
        return Text(byte_tokenizer(), None)
    return Text(*load_tokenizer(folder))
