"""Kernels against the reference, engines against transformers, and graphs against eager steps."""

import asyncio
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.gpu_check.engines import (
    GREEDY,
    TINY_FLAGS,
    TOLERANCES,
    prompts,
    recorded_steps,
    require_calm,
    watched_engine,
    worst_error,
)
from benchmarks.gpu_check.options import Checks, Figures, Options, Skipped, require
from benchmarks.gpu_check.watched import NO_WAITING
from ninelives import Choice
from ninelives.kernels import open_kernels
from tests.support.parity import CASES, Trial
from tests.support.tiny import write_tiny

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
# Widths that FlashInfer takes. Every expert is chosen, so that no rounding can change the choice.
_WIDE = {"hidden_size": 128, "head_dim": 64}
_INTERPRETABLE = {
    "kind": "qwen3_5",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
_ALL_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 96}


def kernels(options: Options, part: int = 0, parts: int = 1) -> Checks:
    """Each case compiles a few kernels, so several processes share them."""
    dtype = "bfloat16" if options.has_gpu else "float32"

    def run(name: str) -> None:
        if options.kernels == "cpu":
            raise Skipped("the cases are for the triton kernels")
        CASES[name](Trial(open_kernels("triton", dtype), dtype))

    return {name: partial(run, name) for name in list(CASES)[part::parts]}


def engines(options: Options) -> Checks:
    serve = partial(_against_transformers, options, enforce_eager=True)
    return {
        "a dense model in bfloat16": partial(serve, "dense", {"kind": "qwen3", **_WIDE}, "bfloat16"),
        "an FP8 hybrid with experts and drafts": partial(
            serve, "hybrid", {"kind": "qwen3_5_moe", "quant": "fp8"}, "float32", **MTP
        ),
        "int4 experts with n-gram drafts": partial(
            serve, "int4", {"kind": "qwen3_moe", "quant": "gptq"}, "float32", **NGRAM
        ),
    }


def flashinfer(options: Options) -> Checks:
    def serve(name: str, model: dict[str, Any]) -> Figures:
        if not options.has_gpu or not importlib.util.find_spec("flashinfer"):
            raise Skipped("it needs a GPU and ninelives[flashinfer]")
        return _against_transformers(replace(options, kernels="flashinfer"), name, model, "bfloat16")

    return {
        "attention": partial(serve, "flashinfer attention", {"kind": "qwen3", **_WIDE}),
        "experts of width 96": partial(
            serve, "flashinfer experts", {"kind": "qwen3_moe", **_WIDE, **_ALL_EXPERTS}
        ),
    }


def graphs(options: Options) -> Checks:
    if options.kernels == "cpu":
        return {"graphs": _no_graphs}
    return {
        "decoding and verifying as eager steps do": partial(_against_eager, options),
        "no wait inside a step": partial(_without_waiting, options),
    }


def _no_graphs() -> None:
    raise Skipped("the cpu kernels have none")


def _against_transformers(
    options: Options, name: str, model: dict[str, Any], dtype: str, **flags: Any
) -> Figures:
    folder = write_tiny(options.place(name), dtype=dtype, **model)
    return {"worst_error": worst_error(folder, _generate(folder, options, dtype=dtype, **flags), dtype)}


def _against_eager(options: Options) -> Figures:
    model = {"kind": "qwen3_5_moe", "quant": "fp8"} if options.has_gpu else _INTERPRETABLE
    folder = write_tiny(options.place("graphs"), **model)
    eager = _generate(folder, options, enforce_eager=True, **MTP)
    require(not any(step.is_replayed for step in recorded_steps(folder)), "--enforce-eager replayed a graph")
    sizes = [2, 16] if options.has_gpu else [2]
    replayed = _generate(folder, options, compilation_config={"cudagraph_capture_sizes": sizes}, **MTP)
    count = sum(step.is_replayed for step in recorded_steps(folder))
    require(count, "no step was replayed")
    for one, other in zip(replayed, eager, strict=True):
        require(
            one.token_ids == other.token_ids, f"graphs gave {one.token_ids} in place of {other.token_ids}"
        )
        error = max(abs(a.logprob - b.logprob) for a, b in zip(one.logprobs, other.logprobs, strict=True))
        require(error <= TOLERANCES["float32"], f"a logprob is {error:.3g} from the eager one")
    return {"replayed_steps": count}


def _without_waiting(options: Options) -> None:
    """torch is told to raise at any synchronisation but an event's, which is how a result is read."""
    if not options.has_gpu:
        raise Skipped("it needs a GPU")
    folder = write_tiny(options.place("no waiting"), "qwen3_5_moe", quant="fp8")
    (folder / NO_WAITING).touch()
    _generate(folder, options, compilation_config={"cudagraph_capture_sizes": [2, 16]}, **MTP)


def _generate(folder: Path, options: Options, **flags: Any) -> list[Choice]:
    """Rows of unequal lengths, one longer than a step, which end at different times."""

    async def serve() -> list[Choice]:
        lengths = (1, 17, 150, 40, 3) if options.has_gpu else (1, 5)
        async with watched_engine(folder, options, **TINY_FLAGS, **flags) as engine:
            calls = [
                engine.generate(prompt, max_tokens=(16 if options.has_gpu else 3) + 4 * index, **GREEDY)
                for index, prompt in enumerate(prompts(*lengths))
            ]
            try:
                return await asyncio.gather(*calls)
            finally:
                require_calm(engine)

    return asyncio.run(serve())
