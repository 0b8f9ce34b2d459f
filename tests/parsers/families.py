"""Describes a family of models to test_families.py, and writes a tiny model with its tokens and template."""

import json
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from tests.support.tiny import write_tiny

CONTEXT = 8192


class Family(NamedTuple):
    """The template is the project's own, with the turns and the demands of the published one."""

    parsers: tuple[str, str | None]  # that the template must choose
    template: str
    special: tuple[str, ...]
    tags: tuple[str, ...] = ()  # tokens that are not special
    thinking: str = ""  # what the model writes after a new turn's head, with `{}` for its reasoning
    calling: str = ""  # its text `Looking.`, and calls to `weather` for Oslo in 2 days, and for Rome
    variables: dict = {}  # noqa: RUF012  # that turn the thinking on


def write_model(folder, family):
    write_tiny(folder, max_position_embeddings=CONTEXT)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    write_tiny(folder, max_position_embeddings=CONTEXT, vocab_size=size + len(family.special + family.tags))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in family.tags])
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": family.template}))
    return folder
