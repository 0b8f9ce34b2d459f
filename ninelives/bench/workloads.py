"""The named workloads, and the prompts that they send."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from ninelives.errors import StartupError

PromptForm = Literal["ids", "text", "chat"]

MAX_PROMPT_TOKENS = 1 << 25  # in one run, all of which are drawn before its clock starts
# The least and the most of each size.
SIZES = {
    "requests": (1, 100_000),
    "concurrency": (1, 10_000),
    "shared": (0, 1 << 21),
    "prompt": (1, 1 << 21),
    "output": (1, 1 << 21),
    "intruder": (0, 1 << 21),
}
# Each is one token in the common vocabularies.
WORDS = (
    "time", "year", "way", "day", "world", "life", "hand", "part", "child", "eye", "place", "work", "week",
    "case", "point", "group", "fact", "water", "room", "story", "book", "word", "house", "game", "line",
    "city", "name", "team", "idea", "door", "tree", "light",
)  # fmt: skip


@dataclass(frozen=True)
class Workload:
    """The sizes from `shared` on are in tokens."""

    name: str
    requests: int
    concurrency: int
    prompt: int
    output: int
    shared: int = 0  # comes first in every prompt of a run
    intruder: int = 0  # one more prompt, which is sent once the first `concurrency` streams are running

    @property
    def counts_prompts(self) -> bool:
        """With one token of output, the throughput that matters is the prompt's."""
        return self.output == 1

    def describe(self) -> str:
        shared = f"{self.shared:,} shared + " if self.shared else ""
        intruder = f"; then a prompt of {self.intruder:,} among them" if self.intruder else ""
        return (
            f"{self.requests:,} request{'s' * (self.requests > 1)}, {self.concurrency:,} at a time: "
            f"{shared}{self.prompt:,} in, {self.output:,} out{intruder}"
        )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", requests=2, concurrency=1, prompt=16, output=128),
        Workload("batch", requests=16, concurrency=16, prompt=64, output=128),
        Workload("prefill", requests=2, concurrency=1, prompt=1024, output=1),
        Workload("prefix", requests=16, concurrency=8, shared=1000, prompt=24, output=32),
        Workload("interrupt", requests=4, concurrency=4, prompt=16, output=128, intruder=2000),
        Workload("crowd", requests=256, concurrency=256, prompt=16, output=32),
    )
}
DEFAULT_WORKLOADS = ("single", "batch", "prefill", "prefix", "interrupt")
WARM_UP = Workload("warm-up", requests=2, concurrency=2, prompt=32, output=4)


def read_workload(text: str) -> Workload:
    """`NAME`, or `NAME:SIZE=N,...` for that workload with other sizes. Raises StartupError."""
    name, _, changes = text.partition(":")
    if name not in WORKLOADS:
        raise StartupError(f"There is no workload {name!r:.40}; use one of {', '.join(WORKLOADS)}.")
    sizes = dict(_read_size(change) for change in changes.split(",") if changes)
    workload = replace(WORKLOADS[name], name=text, **sizes)
    workload = replace(workload, concurrency=min(workload.concurrency, workload.requests))
    if workload.intruder and workload.output == 1:
        raise StartupError(f"The workload {text} has no running stream to interrupt; raise its output.")
    if (tokens := workload.requests * (workload.shared + workload.prompt)) > MAX_PROMPT_TOKENS:
        raise StartupError(
            f"The workload {text} has {tokens:,} tokens of prompts; lower them to {MAX_PROMPT_TOKENS:,}."
        )
    return workload


def _read_size(change: str) -> tuple[str, int]:
    size, _, value = change.partition("=")
    if size not in SIZES:
        raise StartupError(f"A workload has no size {size!r:.40}; use one of {', '.join(SIZES)}.")
    least, most = SIZES[size]
    if not (value.isascii() and value.isdigit() and len(value) < 10 and least <= int(value) <= most):
        raise StartupError(f"A workload's {size} is {value!r:.40}; use {least} to {most:,}.")
    return size, int(value)


@dataclass(frozen=True)
class SampleRequest:
    """One request."""

    prompt: list[int]
    output: int
    seed: int


def sample_requests(
    workload: Workload, token_ids: range, seed: str
) -> tuple[list[SampleRequest], SampleRequest | None]:
    """The requests of one run, and its intruder. They are random, so only a shared part can hit a cache."""
    source = random.Random(seed)

    def request(head: list[int], length: int, output: int) -> SampleRequest:
        return SampleRequest(head + source.choices(token_ids, k=length), output, source.getrandbits(31))

    shared = source.choices(token_ids, k=workload.shared)
    requests = [request(shared, workload.prompt, workload.output) for _ in range(workload.requests)]
    return requests, request([], workload.intruder, 1) if workload.intruder else None


def as_text(prompt: list[int]) -> str:
    return " ".join(WORDS[token % len(WORDS)] for token in prompt)
