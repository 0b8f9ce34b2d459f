"""Measures what quantised weights or an FP8 KV cache add to perplexity, on the prose of Python's own help.

python benchmarks/perplexity.py [MODEL] [--quantization int8 | --kv-cache-dtype fp8]
    [--texts 16] [--tokens 512]
"""

import argparse
import asyncio
import math
import statistics
from pydoc_data.topics import topics

import ninelives


async def perplexity(arguments: argparse.Namespace, **settings: str) -> float:
    longest = sorted(set(topics.values()), key=len, reverse=True)[: arguments.texts]
    texts = [" ".join(text.split())[: 8 * arguments.tokens] for text in longest]
    cut = {"truncate_prompt_tokens": arguments.tokens, "truncation_side": "right"}
    async with ninelives.Engine.open(arguments.model, warm_spare=False, **settings) as engine:
        result = await engine.generate(texts, max_tokens=0, prompt_logprobs=0, **cut)
    return math.exp(
        -statistics.fmean(one.logprob for choice in result.choices for one in choice.prompt_logprobs)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--quantization", default="int8")
    change.add_argument("--kv-cache-dtype")
    arguments = parser.parse_args()
    name = "kv_cache_dtype" if arguments.kv_cache_dtype else "quantization"
    value = getattr(arguments, name)
    plain, changed = (asyncio.run(perplexity(arguments, **settings)) for settings in ({}, {name: value}))
    print(f"plain {plain:.3f}, {name}={value} {changed:.3f}: {changed / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
