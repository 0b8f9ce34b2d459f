"""Compiles every tiling of the Triton kernels at real models' shapes, and reads what the compiler made.

    python -m benchmarks.compiled_kernels [--capability 90]

It needs no GPU. The status is 1 if a kernel does not fit the chip's shared memory, or if a large product on
sm_90 does without `wgmma`. Spills are listed; tuning decides what they cost.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.projections import Expert, Routing
from ninelives.specs.device import DeviceSpec
from ninelives.specs.limits import WIDE_HEAD
from ninelives.specs.tuning import PREFILL_ATTENTION, TUNED_ROWS
from tests.kernels.triton import compiling
from tests.kernels.triton.compiling_projections import rows_of, weight

Drive = Callable[[Any], None]
LARGE_PRODUCTS = ("multiply_tiles", "attend_tiles")
HEADS = {"Qwen3-8B": (32, 8, 128, 128), "Qwen3.5-35B-A3B": (16, 2, 256, 64), "Gemma 4 31B": (32, 4, 512, 128)}


def _products(form: str, rows: int, kernels: Any) -> None:
    """Qwen3-8B's down projection."""
    linear = kernels.linear([weight(form, 4096, 12288)], [])
    for candidate in linear.candidates():
        if candidate.rows == rows and candidate.kernel.startswith("triton"):
            kernels.choose([candidate])
            linear(rows_of(kernels, rows, 12288), rows_of(kernels, rows, 4096))


def _experts(form: str, rows: int, kernels: Any) -> None:
    """Those of Qwen3.5-35B-A3B."""
    expert = Expert(*[weight(form, 512, 2048)] * 2, weight(form, 2048, 512))
    experts = kernels.experts([expert] * 2, Routing(8, "softmax", True), "silu")
    for candidate in experts.candidates():
        if candidate.rows == rows and candidate.kernel.startswith("triton"):
            kernels.choose([candidate])
            experts(*(rows_of(kernels, rows, width) for width in (2048, 256, 2048)))


def _attention(sizes: tuple[int, ...], rows: int, kernels: Any) -> None:
    heads = dict(zip(("num_heads", "num_kv_heads", "head_dim"), sizes, strict=False))
    cache = kernels.kv_cache(CacheShape(num_layers=1, num_pages=1, page_size=16, dtype="bfloat16", **heads))
    for candidate in cache.candidates(AttentionOptions(scale=1), has_drafts=False):
        if candidate.rows == rows:
            kernels.choose(replace(candidate, rows=each) for each in TUNED_ROWS)
            compiling.attend(kernels, *sizes, [[rows if candidate.operation == PREFILL_ATTENTION else 1]])


def _drives() -> Iterator[tuple[str, bool, Drive]]:
    """Each with its name, and whether it is large."""
    for rows in (1, TUNED_ROWS[-1]):
        for form in ("bf16", "fp8", "int4"):
            yield f"{form} product, {rows} rows", rows > 1, partial(_products, form, rows)
        yield f"fp8 experts, {rows} rows", rows > 1, partial(_experts, "fp8", rows)
        for model, sizes in HEADS.items():
            is_large = rows > 1 and sizes[2] <= WIDE_HEAD  # a wider head's tile is too low for wgmma
            yield f"attention of {model}, {rows} rows", is_large, partial(_attention, sizes, rows)
    yield "Gated DeltaNet", False, lambda kernels: compiling.recur(kernels, 32, 30, [[1], [4], [2048]])
    yield "sampler", False, lambda kernels: compiling.pick(kernels, 4096, 151936, [1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--capability", type=int, choices=list(compiling.CHIPS), default=90)
    parser.add_argument("--deterministic", action="store_true")
    arguments = parser.parse_args()
    capability, drives, faults = arguments.capability, list(_drives()), []
    spec = DeviceSpec(is_deterministic=arguments.deterministic)
    builds = compiling.build(capability, "bfloat16", *(drive for _, _, drive in drives), spec=spec)
    print(f"  {'kernel':<22}{'shared':>8}{'spilled':>9}  {'products':<10}constants")
    for (name, is_large, _), built in zip(drives, builds, strict=True):
        print(name)
        for one in built:
            products = "+".join(one.products) + " fp8" * one.is_fp8
            constants = one.constants.partition("] ")[0][1:]
            print(f"  {one.kernel:<22}{one.shared_bytes:>8}{one.spilled_bytes:>9}  {products:<10}{constants}")
            if one.shared_bytes > compiling.CHIPS[capability].shared_bytes:
                faults.append(f"{one.kernel} of {name} does not fit the shared memory")
            if capability == 90 and is_large and one.kernel in LARGE_PRODUCTS and "wgmma" not in one.products:
                faults.append(f"{one.kernel} of {name} has no wgmma")
    print(*faults, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
