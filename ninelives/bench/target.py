"""A server to be timed, and the settings that hold for all of them."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ninelives.bench.workloads import PromptForm
from ninelives.errors import StartupError


@dataclass(frozen=True)
class Target:
    label: str
    url: str  # the API's root, such as http://127.0.0.1:8000/v1
    model: str = ""  # the first that the server lists, if empty
    api_key: str = field(default="", repr=False)


@dataclass(frozen=True)
class Settings:
    seed: int
    rounds: int = 3
    form: PromptForm = "ids"
    vocab_size: int = 30_000
    timeout_s: float = 600.0
    allows_short: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)

    @property
    def token_ids(self) -> range:
        """Special tokens stand at the start of many vocabularies."""
        return range(min(300, self.vocab_size // 2), self.vocab_size)


def read_target(text: str, model: str, api_key: str) -> Target:
    """`[LABEL=]URL`. The scheme and the final `/v1` may be left out. Raises StartupError."""
    labelled = re.fullmatch(r"([^=/]+)=(.*)", text)
    label, address = labelled.groups() if labelled else ("", text)
    if "@" in address or "?" in address:  # it would end up in the results, so it is not shown here either
        raise StartupError("A URL holds a password or a query; leave that out, and use --api-key.")
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    # A bare port would be read as an IP address.
    if not is_valid or address.isdigit() or " " in address or not text.isprintable():
        raise StartupError(f"{text!r:.200} is not a server's URL; give one like http://127.0.0.1:8000.")
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("An API key holds a character that a header cannot carry; check --api-key.")
    if not model.isprintable():
        raise StartupError(f"{model!r:.200} is not a model's name; check --model.")
    path = parts.path.rstrip("/")
    root = path if re.search(r"/v\d+$", path) else f"{path}/v1"
    return Target(
        label or parts.netloc + path.removesuffix("/v1"),
        f"{parts.scheme}://{parts.netloc}{root}",
        model,
        api_key,
    )
