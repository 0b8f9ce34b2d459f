"""The kernels of torch that are candidates for a heavy operation. The self-check tries each one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.kv_cache import Attend, KvCache
from ninelives.kernels.triton.packing import PackedWeight, Packing, mapped
from ninelives.kernels.triton.rowwise import Scaled, fp8_of
from ninelives.specs.model import Activation
from ninelives.weights.quantised import SYMMETRIC_ZERO, Quantised, Weight

FP8_BLOCK = 128  # of the scales that libraries take, both ways
_INT4_K_TILES = 8  # of 16 inputs each
_FLASH_PAGE = 256  # FlashAttention 2 takes pages in multiples of this


class Product(NamedTuple):
    """A library's x Wᵀ + bias. With `pack`, it needs the weights in a layout of its own."""

    name: str
    takes: Callable[[Device, Packing, Sequence[Weight]], bool]
    multiply: Callable[[Device, PackedWeight, Rows, Tensor | None], Tensor]
    pack: Callable[[Device, Packing, Sequence[Weight]], PackedWeight] | None = None


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)


def has_square_fp8_blocks(packing: Packing, weights: Sequence[Weight]) -> bool:
    sizes = (packing.input_group, packing.block_rows)
    return sizes == (FP8_BLOCK, FP8_BLOCK) and not any(one.shape[0] % FP8_BLOCK for one in weights)


def _is_plain(device: Device, packing: Packing, weights: Sequence[Weight]) -> bool:
    return packing.words == device.dtype


def _by_cublas(device: Device, packed: PackedWeight, x: Rows, bias: Tensor | None) -> Tensor:
    return functional.linear(tensor_of(device, x), packed.codes[0], bias)


def _takes_scaled_mm(device: Device, packing: Packing, weights: Sequence[Weight]) -> bool:
    """cuBLAS wants the groups of the weights' scales padded to a multiple of 4."""
    is_even = has_square_fp8_blocks(packing, weights) and packing.num_groups % 4 == 0
    return is_even and device.chip.capability == 90


def _by_scaled_mm(device: Device, packed: PackedWeight, x: Rows, bias: Tensor | None) -> Tensor:
    (codes, scales), recipes = fp8_of(device, x, FP8_BLOCK), cast(Any, functional).ScalingType
    y = functional.scaled_mm(
        codes,
        packed.codes[0].T,
        scale_a=scales.T,
        scale_recipe_a=recipes.BlockWise1x128,
        scale_b=cast(Tensor, packed.scales)[0].T,
        scale_recipe_b=recipes.BlockWise128x128,
        output_dtype=device.dtype,
    )
    return with_bias(y[: len(x)], bias)


def _takes_int4(device: Device, packing: Packing, weights: Sequence[Weight]) -> bool:
    first = weights[0]
    if not isinstance(first, Quantised) or first.code_type != "int4" or packing.is_reordered:
        return False
    is_even = (
        first.shape[1] % max(16 * _INT4_K_TILES, first.group_size) == 0
        and sum(one.shape[0] for one in weights) % 8 == 0
    )
    is_native = device.dtype == torch.bfloat16 and device.chip.capability > 0
    return is_native and is_even and first.group_size in (32, 64, 128, 256)


def _pack_int4(device: Device, packing: Packing, weights: Sequence[Weight]) -> PackedWeight:
    """A byte holds its even input in the high bits, and a weight is (code - 8) · scale + offset."""
    parts = cast(Sequence[Quantised], weights)
    words = torch.cat([mapped(one.codes).to(device.stager.device).T for one in parts])
    pairs = words.contiguous().view(torch.uint8)
    codes = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, _INT4_K_TILES)
    scales = np.hstack([one.read_scales() for one in parts])
    offsets = (SYMMETRIC_ZERO - np.hstack([one.read_zeros() for one in parts]).astype(np.float32)) * scales
    both = device.constant(np.stack([scales, offsets], 2)).to(device.dtype)
    return PackedWeight(packing, parts[0].shape[1], codes, both)


def _by_int4(device: Device, packed: PackedWeight, x: Rows, bias: Tensor | None) -> Tensor:
    scales = cast(Tensor, packed.scales)
    y = torch._weight_int4pack_mm(
        tensor_of(device, x), packed.codes, packed.in_features // len(scales), scales
    )
    return with_bias(y, bias)


CUBLAS = Product("cuBLAS", _is_plain, _by_cublas)
PRODUCTS = (
    CUBLAS,
    Product("torch scaled_mm", _takes_scaled_mm, _by_scaled_mm),
    Product("torch int4", _takes_int4, _by_int4, _pack_int4),
)

GROUPED_MM = "torch grouped_mm"


def takes_grouped_mm(matrices: Sequence[PackedWeight], device: Device) -> bool:
    """Its rows must begin at multiples of 16 bytes. On other chips it reads the groups on the host."""
    is_plain = all(one.packing.words == device.dtype == torch.bfloat16 for one in matrices)
    return (
        is_plain
        and device.chip.capability // 10 in (9, 10)
        and not any(one.in_features % 8 for one in matrices)
    )


def run_grouped_mm(
    device: Device, gate_up: Tensor, down: Tensor, x: Tensor, topk_ids: Tensor, activation: Activation
) -> Tensor:
    """Return each pair's result. Those of other ranks' experts are sorted last, and hold anything."""
    count = len(down)
    experts, order = torch.where(topk_ids < 0, count, topk_ids).sort()
    each = torch.arange(count, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    both = functional.grouped_mm(x[order // (len(topk_ids) // len(x))], gate_up.mT, offs=ends)
    y = functional.grouped_mm(
        Scaled(device, both.contiguous(), activation=activation).values(), down.mT, offs=ends
    )
    return device.empty(*y.shape).index_copy_(0, order, y)


class FlashAttention:
    """torch's own build of it, over the page table as it is."""

    NAME = "torch varlen_attn"

    def __init__(self, device: Device, cache: KvCache) -> None:
        self._device = device
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}  # a graph holds their addresses

    @staticmethod
    def takes(device: Device, shape: CacheShape) -> bool:
        """torch 2.11 has no pages there.

        It takes a window, but loads whole blocks, and a weight of zero would not stop a NaN before that.
        """
        is_paged = "block_table" in inspect.signature(varlen.varlen_attn).parameters
        is_native = (
            device.chip.capability > 0 and getattr(torch, shape.dtype) == device.dtype != torch.float32
        )
        is_even = shape.page_size % _FLASH_PAGE == 0 and shape.head_dim in (64, 128, 256)
        return is_paged and is_native and is_even and not shape.window

    @staticmethod
    def honours(options: AttentionOptions) -> bool:
        return options.sinks is None and not options.soft_cap and not options.skip_first

    def plan(self, batch: ForwardBatch, soft_cap: float) -> Attend:
        """A row of padding reads the first cell of seat 0, and is dropped."""
        stager, shape, counts = self._device.stager, batch.shape, batch.host.planned_counts.clip(1)
        values = (np.append(0, np.cumsum(counts)).astype(np.int32), batch.host.planned_starts + counts)
        bounds, lengths = map(stager.send, values)
        most_keys = int(values[1].max())
        if shape.is_padded:
            held = self._tables.setdefault(shape.rows, (bounds.clone(), lengths.clone()))
            bounds, lengths = held[0].copy_(bounds), held[1].copy_(lengths)
            most_keys = batch.leases.tokens.shape[1] - 1

        def attend(queries: Tensor, pool: Tensor, options: AttentionOptions) -> Tensor:
            y = varlen.varlen_attn(
                queries,
                pool[:, 0],
                pool[:, 1],
                cu_seq_q=bounds,
                cu_seq_k=None,
                max_q=shape.longest,
                max_k=most_keys,
                scale=options.scale,
                window_size=(-1, 0),
                enable_gqa=True,
                seqused_k=lengths,
                block_table=batch.leases.page_table[batch.inputs.seats],
            )
            return cast(Tensor, y)

        return attend
