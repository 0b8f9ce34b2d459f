"""Times a batch with four LoRA adapters against the same batch on the base, in alternating rounds.

python benchmarks/lora.py [MODEL] [--rank 16] [--rounds 3] [--requests 4 16] [--tokens 32]

PEFT writes the adapters, each on every projection. A second engine, without --enable-lora, is the base.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from itertools import count, cycle, islice
from pathlib import Path

from ninelives import Engine

NAMES = ("a", "b", "c", "d")
PROMPT_TOKENS = 250
_salts = count()


def write_adapters(model: str, folder: Path, rank: int) -> None:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    torch.manual_seed(0)
    for name in NAMES:
        for key, values in adapted.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(values, std=0.02)
        adapted.save_pretrained(str(folder / name))


async def seconds(engine: Engine, adapters: Sequence[str | None], prompt_tokens: int, tokens: int) -> float:
    """A new salt keeps each prompt out of the cache."""
    prompt, began = list(range(3, 3 + prompt_tokens)), time.perf_counter()
    calls = (
        engine.generate(
            prompt, adapter=name, max_tokens=tokens, ignore_eos=True, cache_salt=str(next(_salts))
        )
        for name in adapters
    )
    await asyncio.gather(*calls)
    return time.perf_counter() - began


async def compare(
    plain: Engine, lora: Engine, title: str, requests: int, sizes: tuple[int, int], rounds: int
) -> None:
    base, mixed = [None] * requests, list(islice(cycle(NAMES), requests))
    sides = [("no LoRA", plain, base), ("base rows", lora, base), ("four adapters", lora, mixed)]
    times: dict[str, list[float]] = {name: [] for name, _, _ in sides}
    for turn in range(rounds):
        for name, engine, adapters in sides[:: -1 if turn % 2 else 1]:
            times[name].append(await seconds(engine, adapters, *sizes))
    without = times.pop("no LoRA")
    print(f"{title}: {requests * max(sizes) / statistics.median(without):.0f} tokens/s without LoRA")
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(without, own, strict=True)]
        spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name}: median {statistics.median(ratios):.2f}x, {spread}", flush=True)


async def measure(arguments: argparse.Namespace, folder: Path) -> None:
    common = {"warm_spare": False, "max_model_len": 512, "kv_cache_memory_bytes": 256 << 20}
    modules = [f"{name}={folder / name}" for name in NAMES]
    flags = {"enable_lora": True, "lora_modules": modules, "max_lora_rank": arguments.rank}
    async with AsyncExitStack() as stack:
        plain = await stack.enter_async_context(Engine.open(arguments.model, **common))
        lora = await stack.enter_async_context(Engine.open(arguments.model, **common, **flags))
        await seconds(plain, [None], 8, 4)
        print(f"four adapters reached their slots and answered in {await seconds(lora, NAMES, 1, 1):.2f} s")
        for requests in arguments.requests:
            await compare(
                plain, lora, f"decode, {requests} streams", requests, (1, arguments.tokens), arguments.rounds
            )
        await compare(plain, lora, "prefill, 4 prompts", len(NAMES), (PROMPT_TOKENS, 1), arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(arguments.model, Path(folder), arguments.rank)
        asyncio.run(measure(arguments, Path(folder)))


if __name__ == "__main__":
    main()
