"""Compares the perplexity of plain and int8 weights, on the prose that ships with Python as its help.

python benchmarks/perplexity.py [MODEL] [--texts 16] [--tokens 512]
"""

import argparse
import asyncio
import math
import statistics
from pydoc_data.topics import topics

import ninelives


async def perplexity(arguments: argparse.Namespace, quantization: str | None) -> float:
    longest = sorted(set(topics.values()), key=len, reverse=True)[: arguments.texts]
    texts = [" ".join(text.split())[: 8 * arguments.tokens] for text in longest]
    cut = {"truncate_prompt_tokens": arguments.tokens, "truncation_side": "right"}
    async with ninelives.Engine.open(arguments.model, quantization=quantization, warm_spare=False) as engine:
        result = await engine.generate(texts, max_tokens=0, prompt_logprobs=0, **cut)
    return math.exp(
        -statistics.fmean(one.logprob for choice in result.choices for one in choice.prompt_logprobs)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    plain, int8 = (asyncio.run(perplexity(arguments, quantization)) for quantization in (None, "int8"))
    print(f"plain {plain:.3f}, int8 {int8:.3f}: {int8 / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
