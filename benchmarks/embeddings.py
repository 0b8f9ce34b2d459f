"""Compares a server's embeddings or scores with sentence-transformers', in value and in speed, in fp32.

The texts are of mixed lengths. The server is asked through the `openai` package, and the two take turns.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import openai
from sentence_transformers import CrossEncoder, SentenceTransformer

from ninelives.chaos.live.server import start_server
from ninelives.cli.values import at_least

TARGET_RATIO, TARGET_ERROR = 1.2, 1e-3
QUERY = "how long does a cat sleep in a day"
_WORDS = (
    "the of and to in a is that for it as with was on be by at this from or have an they which one you all "
    "we when there can been has more if will would about up out time people year water day cat sleep house "
    "river market engine history government temperature photosynthesis Mediterranean 1987 unbelievably, said."
)

Run = Callable[[list[str]], Any]


def draw_texts(count: int) -> list[str]:
    """From a few words to a few hundred, with a median of 40."""
    draw, words = random.Random(0), _WORDS.split()
    lengths = (min(max(round(draw.lognormvariate(3.7, 0.9)), 3), 400) for _ in range(count))
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def embed(client: openai.OpenAI, model: str, texts: list[str]) -> list[list[float]]:
    reply = client.embeddings.create(model=model, input=texts, extra_body={"truncate_prompt_tokens": -1})
    return [one.embedding for one in reply.data]


def score(client: openai.OpenAI, texts: list[str]) -> list[float]:
    body = {"queries": QUERY, "documents": texts, "truncate_prompt_tokens": -1}
    reply: Any = client.post("/score", cast_to=object, body=body)
    return [one["score"] for one in reply["data"]]


def both_ways(client: openai.OpenAI, arguments: argparse.Namespace) -> tuple[Run, Run]:
    own = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
    each = {"batch_size": arguments.batch_size, "show_progress_bar": False}
    if not arguments.rerank:
        embedder = SentenceTransformer(arguments.model, **own)
        return partial(embed, client, arguments.model), partial(embedder.encode, **each)
    reranker = CrossEncoder(arguments.model, **own)
    return partial(score, client), lambda texts: reranker.predict([(QUERY, one) for one in texts], **each)


def timed(run: Run, calls: list[list[str]]) -> tuple[float, Any]:
    began = time.perf_counter()
    results = [run(texts) for texts in calls]
    return time.perf_counter() - began, np.concatenate(results)


def compare(url: str, arguments: argparse.Namespace) -> bool:
    texts, ratios, error = draw_texts(arguments.texts), [], 0.0
    calls = [texts[first : first + arguments.per_call] for first in range(0, len(texts), arguments.per_call)]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        runs = both_ways(client, arguments)
        for run in runs:
            run(texts[:32])
        for number in range(1, arguments.rounds + 1):
            (ours_s, ours), (theirs_s, theirs) = (timed(run, calls) for run in runs)
            ratios.append(theirs_s / ours_s)
            error = max(error, float(np.abs(ours - theirs).max()))
            print(
                f"round {number}: {len(texts) / ours_s:.1f} texts/s, and sentence-transformers "
                f"{len(texts) / theirs_s:.1f}: {ratios[-1]:.2f}x",
                flush=True,
            )
    print(
        f"median {median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f} (target {TARGET_RATIO}x)"
    )
    print(f"largest difference {error:.1e} (target {TARGET_ERROR:.0e})")
    return median(ratios) >= TARGET_RATIO and error <= TARGET_ERROR


async def measure(arguments: argparse.Namespace) -> bool:
    # A decoder would find its prompts of the last round in the cache.
    flags = ["--dtype=float32", "--kernels=cpu", "--no-enable-prefix-caching", "--no-warm-spare"]
    async with start_server(["ninelives", "serve", arguments.model, *flags]) as server:
        return await asyncio.to_thread(compare, server.url, arguments)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--rerank", action="store_true", help="The model is a cross-encoder.")
    add("--texts", type=at_least(int, 1), default=512)
    add("--per-call", type=at_least(int, 1, most=2048), default=2048, help="Texts, on both sides.")
    add("--batch-size", type=at_least(int, 1), default=32, help="Of sentence-transformers.")
    add("--rounds", type=at_least(int, 1), default=3)
    return int(not asyncio.run(measure(parser.parse_args())))


if __name__ == "__main__":
    sys.exit(main())
