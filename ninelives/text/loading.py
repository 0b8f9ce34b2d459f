"""Finds and loads the tokenizer that a deployment asks for."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from ninelives.config.files import first_line, read_json
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings
from ninelives.config.source import SMALL_FILES, Source
from ninelives.errors import StartupError
from ninelives.parsers.registry import REASONING_PARSERS
from ninelives.text.chat import ChatTemplate
from ninelives.text.grammars.spec import Vocabulary
from ninelives.text.special_tokens import ChatTokenizer
from ninelives.text.tokenizer import Tokenizer, byte_tokenizer, has_tokenizer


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


def load_tokenizer(folder: Path, settings: EngineSettings) -> tuple[Tokenizer, int | None]:
    """Return the folder's tokenizer and its end-of-text id. No code from the folder is run."""
    if not has_tokenizer(folder):
        raise StartupError(f"{folder / 'tokenizer.json'} is missing.")

    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        backend = loaded.backend_tokenizer
    except Exception as error:
        for path in sorted(folder.glob("*.json")):
            read_json(path)  # names the file, if one is damaged
        raise StartupError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}") from None
    if settings.chat_template:
        loaded.chat_template = _read_template(settings.chat_template)
    if not (named := loaded.chat_template):
        return Tokenizer(backend, settings.tool_call_parser), loaded.eos_token_id
    source = "\n".join(named.values()) if isinstance(named, dict) else named
    template = ChatTemplate(loaded.apply_chat_template, settings)
    return ChatTokenizer(backend, settings.tool_call_parser, template, source), loaded.eos_token_id


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is neither a template nor a readable file: {error}") from None


def pack_vocabulary(tokenizer: Tokenizer, size: int) -> bytes:
    """Grammars see each token as the bytes that the detokenizer gives it, whatever kind the tokenizer is."""
    specials = sorted(token for token in tokenizer.special_ids if token < size)
    return msgspec.msgpack.encode(Vocabulary(tokenizer.pieces(size), specials))
