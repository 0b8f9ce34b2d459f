"""Finds and loads the tokenizer that a deployment asks for."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from ninelives.config.resolve import Deployment
from ninelives.config.source import SMALL_FILES, Source
from ninelives.errors import StartupError
from ninelives.parsers.registry import REASONING_PARSERS
from ninelives.text.grammars.spec import Vocabulary
from ninelives.text.tokenizer import Tokenizer, byte_tokenizer, has_tokenizer, load_tokenizer


class LoadedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    end_of_text: int | None
    vocabulary: bytes  # for `WorkerSpec`
    notices: list[str]


def load_text(folder: Path, deployment: Deployment) -> LoadedTokenizer:
    settings, size = deployment.settings, deployment.worker.model.vocab_size
    notices = []
    if settings.tokenizer or settings.tokenizer_revision:
        revision = settings.tokenizer_revision or settings.revision
        source = Source(settings.tokenizer or deployment.model, revision, settings.download_dir)
        folder = source.fetch(SMALL_FILES)
    if settings.load_format == "dummy" and not settings.tokenizer and not has_tokenizer(folder):
        notices.append("The model has no tokenizer, so each byte of a text is one token.")
        tokenizer, end_of_text = byte_tokenizer(), None
    else:
        tokenizer, end_of_text = load_tokenizer(folder, settings)
        parser = REASONING_PARSERS[name] if (name := settings.reasoning_parser) else None
        if parser and not tokenizer.token_ids_of(size, parser.opener, parser.closer):
            raise StartupError(
                f"--reasoning-parser {name} needs the tokens {parser.opener} and {parser.closer}, "
                "which this model lacks."
            )
    return LoadedTokenizer(tokenizer, end_of_text, pack_vocabulary(tokenizer, size), notices)


def pack_vocabulary(tokenizer: Tokenizer, size: int) -> bytes:
    """Grammars see each token as the bytes that the detokenizer gives it, whatever kind the tokenizer is."""
    specials = sorted(token for token in tokenizer.special_ids if token < size)
    return msgspec.msgpack.encode(Vocabulary(tokenizer.pieces(size), specials))
