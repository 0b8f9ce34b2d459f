"""Time to the first token about a picture, through HTTP, against transformers.

python benchmarks/vision.py [MODEL] [--rounds 3]

Each round draws a new picture. ninelives gets it as a PNG, with two questions in turn. transformers runs in
this process, in whichever of fp32 and bf16 is faster on a single tile. Its time starts at the same PNG.
"""

import argparse
import asyncio
import io
import time
from base64 import b64encode
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from ninelives.chaos.live.server import Server, start_server

QUESTIONS = ("What does the text say?", "Which colour is the background?")


def drawn(number: int) -> bytes:
    """The background is noise, since equal tiles would be encoded only once."""
    picture = Image.fromarray(np.random.default_rng(number).integers(200, 256, (480, 640, 3), np.uint8))
    ImageDraw.Draw(picture).text((80, 180), f"ROUND {number}", "black", ImageFont.load_default(100))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def time_server(server: Server, png: bytes, question: str) -> float:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(png).decode()}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    began = time.perf_counter()
    async with server.session.post(
        "/v1/chat/completions", json={"messages": messages, "max_tokens": 1}
    ) as reply:
        reply.raise_for_status()
        await reply.read()
    return time.perf_counter() - began


def time_transformers(model: Any, processor: Any, png: bytes, **options: bool) -> float:
    began = time.perf_counter()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(png))], return_tensors="pt", **options)
    with torch.inference_mode():
        model.generate(**inputs.to(dtype=model.dtype), max_new_tokens=1, do_sample=False)
    return time.perf_counter() - began


def load_faster(name: str, processor: Any) -> Any:
    timed = []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        tile_s = min(
            time_transformers(model, processor, drawn(0), do_image_splitting=False) for _ in range(2)
        )
        print(
            f"transformers in {dtype}: {tile_s:.2f} s a tile, {torch.get_num_threads()} threads", flush=True
        )
        timed.append((tile_s, model))
    return min(timed, key=lambda pair: pair[0])[1]


async def measure(name: str, rounds: int) -> None:
    processor = AutoProcessor.from_pretrained(name)
    peer, speedups, repeats = load_faster(name, processor), [], []
    async with start_server(["ninelives", "serve", name]) as server:
        for number in range(1, rounds + 1):
            peer_s = time_transformers(peer, processor, png := drawn(number))
            first_s, second_s = [await time_server(server, png, question) for question in QUESTIONS]
            print(
                f"transformers {peer_s:.2f} s, ninelives {first_s:.2f} s, then {second_s:.3f} s", flush=True
            )
            speedups.append(peer_s / first_s)
            repeats.append(first_s / second_s)
    for label, ratios in (("Against transformers", speedups), ("The second question", repeats)):
        print(f"{label}: {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.model, arguments.rounds))


if __name__ == "__main__":
    main()
