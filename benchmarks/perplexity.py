"""Measures what a dtype or quantisation does to perplexity, on the prose of Python's own help.

python benchmarks/perplexity.py [MODEL] [--dtype float32] [--quantization int8] [--kv-cache-dtype fp8]
    [--peer 'Q4_0=PYTHON -m benchmarks.peers.llama_cpp_logprobs q4_0.gguf'] [--texts 16] [--tokens 512]

Each flag may be repeated. Each makes a run of its own, which is compared with the default settings.
"""

import argparse
import asyncio
import json
import math
import shlex
import statistics
import subprocess
from collections.abc import Iterable
from pydoc_data.topics import topics

import ninelives

SETTINGS = ("dtype", "quantization", "kv_cache_dtype")
PEER_TIMEOUT_S = 3600


def perplexity(logprobs: Iterable[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


async def score(arguments: argparse.Namespace, **settings: str) -> tuple[float, list[list[int]]]:
    """Return the perplexity, and the tokens of each text."""
    longest = sorted(set(topics.values()), key=len, reverse=True)[: arguments.texts]
    texts = [" ".join(text.split())[: 8 * arguments.tokens] for text in longest]
    cut = {"truncate_prompt_tokens": arguments.tokens, "truncation_side": "right"}
    async with ninelives.Engine.open(arguments.model, warm_spare=False, **settings) as engine:
        choices = (await engine.generate(texts, max_tokens=0, prompt_logprobs=0, **cut)).choices
    logprobs = (one.logprob for choice in choices for one in choice.prompt_logprobs)
    return perplexity(logprobs), [choice.prompt_token_ids for choice in choices]


def score_with_peer(command: str, prompts: list[list[int]]) -> float:
    reply = subprocess.check_output(
        shlex.split(command), input=json.dumps(prompts).encode(), timeout=PEER_TIMEOUT_S
    )
    return perplexity(json.loads(reply))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    for name in SETTINGS:
        parser.add_argument(f"--{name.replace('_', '-')}", action="append", default=[])
    parser.add_argument("--peer", action="append", default=[], metavar="LABEL=COMMAND")
    arguments = parser.parse_args()
    default, prompts = asyncio.run(score(arguments))
    print(f"default: {default:.3f}", flush=True)

    def show(label: str, value: float) -> None:
        print(f"{label}: {value:.3f} ({value / default - 1:+.2%})", flush=True)

    for name in SETTINGS:
        for value in getattr(arguments, name):
            show(f"{name}={value}", asyncio.run(score(arguments, **{name: value}))[0])
    for label, command in (peer.split("=", 1) for peer in arguments.peer):
        show(label, score_with_peer(command, prompts))


if __name__ == "__main__":
    main()
