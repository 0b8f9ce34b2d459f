"""Finds and loads the tokenizer that a deployment asks for."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from tokenizers import normalizers

from ninelives.config.files import TRANSFORMERS_LOCK, read_json
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings
from ninelives.config.source import SMALL_FILES, Source
from ninelives.errors import StartupError, first_sentence
from ninelives.parsers import harmony
from ninelives.parsers.registry import REASONING_PARSERS, ParserNames, choose_parsers, tool_parser_class
from ninelives.specs.pooling import PoolingSpec
from ninelives.text.chat import ChatTemplate
from ninelives.text.clock import time_formats, with_given_time
from ninelives.text.grammars.spec import Vocabulary
from ninelives.text.harmony.template import HarmonyTemplate
from ninelives.text.pooling import PROMPT_ROLE, Frame, PoolingTokenizer
from ninelives.text.rendering import limit_output
from ninelives.text.special_tokens import ChatTokenizer
from ninelives.text.tokenizer import Tokenizer, byte_tokenizer, has_tokenizer

_HARMONY = ParserNames(harmony.HarmonyToolParser.names[0], harmony.HarmonyReasoningParser.names[0])
_BYTES_NOTICE = "The model has no tokenizer, so each byte of a text is one token."
_TEMPLATE_NOTICE = "This model reads Harmony, so --chat-template writes only the system message."
_BARE_PAIRS_NOTICE = (
    "No template writes this reranker's pairs, so a query and a document are only joined. Give "
    "--chat-template, or send texts that hold the prompt with which the model was trained."
)


class LoadedText(NamedTuple):
    tokenizer: Tokenizer
    end_of_text: int | None
    vocabulary: bytes  # for `WorkerSpec`
    tool_parser: str | None
    reasoning_parser: str | None
    notices: list[str]
    digest: bytes = b""  # of the tokenizer and the chat template
    pooling: PoolingSpec | None = None  # with the ids of its label tokens

    def complete(self, deployment: Deployment) -> Deployment:
        """The deployment with its vocabulary, and with the name of each parser, or None where it is off."""
        settings = replace(
            deployment.settings,
            tool_call_parser=self.tool_parser,
            reasoning_parser=self.reasoning_parser,
            enable_auto_tool_choice=deployment.settings.enable_auto_tool_choice and bool(self.tool_parser),
        )
        model = replace(deployment.worker.model, pooling=self.pooling)
        worker = replace(deployment.worker, vocabulary=self.vocabulary, model=model)
        return replace(
            deployment, settings=settings, worker=worker, notices=deployment.notices + self.notices
        )


def load_text(folder: Path, deployment: Deployment) -> LoadedText:
    """No code from the folder is run. Raises StartupError."""
    settings, size = deployment.settings, deployment.worker.model.vocab_size
    if settings.tokenizer or settings.tokenizer_revision:
        revision = settings.tokenizer_revision or settings.revision
        source = Source(settings.tokenizer or deployment.model, revision, settings.download_dir)
        folder = source.fetch(SMALL_FILES)
    pooling = deployment.worker.model.pooling
    may_lack_one = settings.load_format == "dummy" and not pooling
    if may_lack_one and not settings.tokenizer and not has_tokenizer(folder):
        tokenizer, parsers = byte_tokenizer(), _parsers(settings, choose_parsers("", ()))
        return LoadedText(tokenizer, None, pack_vocabulary(tokenizer, size), *parsers, [_BYTES_NOTICE])
    loaded = _load(folder)
    if settings.chat_template:
        loaded.chat_template = _read_template(settings.chat_template)
    elif (of_processor := folder / "chat_template.json").is_file() and not any(folder.glob("*.jinja")):
        # A vision model's is here, and its tokenizer may have another, which knows nothing of images.
        loaded.chat_template = str(read_json(of_processor).get("chat_template") or "") or loaded.chat_template
    if pooling:
        return _for_pooling(loaded, pooling, settings, folder)
    return _for_generation(loaded, size, settings, folder)


def _for_generation(loaded: Any, vocab_size: int, settings: EngineSettings, folder: Path) -> LoadedText:
    backend, source = loaded.backend_tokenizer, _prepare_templates(loaded)
    tokens = {token for token, index in backend.get_vocab().items() if index < vocab_size}
    found = choose_parsers(source, tokens)
    is_harmony = _is_harmony(settings, found, tokens)
    if is_harmony:
        found = _HARMONY
    elif found.reasoning == _HARMONY.reasoning:
        found = found._replace(reasoning=None)
    tool_parser, reasoning_parser = _parsers(settings, found)
    # With the parser off, a history's reasoning is still written as the model would write it.
    thinking = REASONING_PARSERS.get(reasoning_parser or found.reasoning or "")
    apply = loaded.apply_chat_template
    tokenizer: Tokenizer
    if source and is_harmony:
        tokenizer = ChatTokenizer(backend, tool_parser, HarmonyTemplate(apply, source, settings))
    elif source:
        template = ChatTemplate(apply, source, settings, tool_parser_class(tool_parser), thinking)
        tokenizer = ChatTokenizer(backend, tool_parser, template)
    else:
        tokenizer = Tokenizer(backend, tool_parser)
    if thinking and not tokenizer.token_ids_of(vocab_size, thinking.opener, thinking.closer):
        raise StartupError(
            f"--reasoning-parser {reasoning_parser} needs the tokens {thinking.opener} and "
            f"{thinking.closer}, which this model lacks."
        )
    return LoadedText(
        tokenizer=tokenizer,
        end_of_text=loaded.eos_token_id,
        vocabulary=pack_vocabulary(tokenizer, vocab_size),
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
        notices=[_TEMPLATE_NOTICE] if is_harmony and settings.chat_template else [],
        digest=_digest(folder, source, loaded.special_tokens_map),
    )


def _prepare_templates(loaded: Any) -> str:
    """Give each chat template its call's time and a limit on its output, and return their original text."""
    given = loaded.chat_template
    if not given:
        return ""
    source = "\n".join(given.values()) if isinstance(given, dict) else str(given)
    formats = time_formats(source)

    def prepare(template: str) -> str:
        timed = with_given_time(template, formats)
        limit_output(timed)
        return timed

    if isinstance(given, dict):
        loaded.chat_template = {name: prepare(template) for name, template in given.items()}
    else:
        loaded.chat_template = prepare(given)
    return source


def _for_pooling(loaded: Any, pooling: PoolingSpec, settings: EngineSettings, folder: Path) -> LoadedText:
    backend = loaded.backend_tokenizer
    frames = _frames(loaded, pooling, is_given=bool(settings.chat_template))
    if pooling.lower_case:
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    labels = [backend.token_to_id(one) if isinstance(one, str) else one for one in pooling.label_tokens]
    if None in labels:
        missing = pooling.label_tokens[labels.index(None)]
        raise StartupError(f"classifier_from_token names {missing!r}, which is not a token of this model.")
    has_bare_pairs = pooling.task == "score" and pooling.method == "last" and not frames
    return LoadedText(
        tokenizer=PoolingTokenizer(backend, frames, has_types="token_type_ids" in loaded.model_input_names),
        end_of_text=None,
        vocabulary=b"",
        tool_parser=None,
        reasoning_parser=None,
        notices=[_BARE_PAIRS_NOTICE] if has_bare_pairs else [],
        digest=_digest(folder, repr(frames), loaded.special_tokens_map),
        pooling=replace(pooling, label_tokens=tuple(labels)),
    )


def _frames(loaded: Any, pooling: PoolingSpec, *, is_given: bool) -> dict[bool, Frame]:
    """A reranker's own template is used if it knows a pair's roles. An embedder's is, if its files say so."""
    is_needed = is_given or pooling.uses_template
    roles = ["user"] if pooling.task == "embed" else ["query", "document"]
    if not (is_needed or (pooling.task == "score" and loaded.chat_template)):
        return {}
    render = partial(
        loaded.apply_chat_template, tokenize=False, add_generation_prompt=pooling.adds_generation_prompt
    )
    if plain := Frame.of(render, roles):
        prompted = Frame.of(render, [PROMPT_ROLE, *roles])
        return {False: plain} | ({True: prompted} if prompted else {})
    if is_needed:
        raise StartupError(
            "The chat template must write the content of each message once, as it is; their roles are "
            f"{' and '.join(roles)}."
        )
    return {}


def _is_harmony(settings: EngineSettings, found: ParserNames, tokens: set[str]) -> bool:
    """Whether the model writes Harmony.

    Its two parsers read one format, so mixing either with another raises StartupError.
    """
    flags = {
        "--tool-call-parser": (settings.tool_call_parser, _HARMONY.tool),
        "--reasoning-parser": (settings.reasoning_parser, _HARMONY.reasoning),
    }
    if found.tool != _HARMONY.tool and all(given != own for given, own in flags.values()):
        return False
    if missing := [marker for marker in harmony.MARKERS if marker not in tokens]:
        raise StartupError(
            f"The chat template or a flag asks for Harmony, whose token {missing[0]} this model lacks."
        )
    for flag, (given, own) in flags.items():
        if given not in (None, "none", own):
            raise StartupError(f"{flag} {given} cannot read Harmony, which this model writes; use {own}.")
    return True


def _digest(folder: Path, template: str, special_tokens: dict[str, Any]) -> bytes:
    """A digest of the tokenizer's files, and not of the loaded object, which may change with a library."""
    named = {name: str(special_tokens.get(name)) for name in ("bos_token", "eos_token")}
    digest = hashlib.sha256(msgspec.json.encode((template, named)))
    for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"):
        if (path := folder / name).is_file():
            digest.update(path.read_bytes())
            if name == "tokenizer.json":
                break  # it holds all that the others do, and a cache may lack them
    return digest.digest()


def _parsers(settings: EngineSettings, found: ParserNames) -> tuple[str | None, str | None]:
    """The tool parser and the reasoning parser. A flag beats what the template asks for."""
    tool, reasoning = settings.tool_call_parser or found.tool, settings.reasoning_parser or found.reasoning
    return None if tool == "none" else tool, None if reasoning == "none" else reasoning


def _load(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise StartupError(f"{folder / 'tokenizer.json'} is missing.")
    with TRANSFORMERS_LOCK:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:
            for path in sorted(folder.glob("*.json")):
                read_json(path)  # names the file, if one is damaged
            raise StartupError(
                f"The tokenizer in {folder} cannot be loaded: {first_sentence(error)}."
            ) from None
    if not isinstance(loaded, PreTrainedTokenizerFast):
        raise StartupError(f"The tokenizer in {folder} cannot be loaded: it needs a tokenizer.json.")
    return loaded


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
