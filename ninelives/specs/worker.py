"""What a worker is asked to load."""

from typing import Literal

import msgspec

from ninelives.specs.model import Dtype, ModelSpec

Backend = Literal["reference", "cpu"]


class WorkerSpec(msgspec.Struct, frozen=True, kw_only=True):
    folder: str  # holds the safetensors files
    model: ModelSpec
    kernels: Backend
    dtype: Dtype  # of the KV cache, and the narrowest that activations may have
    page_size: int  # tokens in a page
    num_pages: int
    max_length: int  # positions stay below this
    max_step_tokens: int
    num_slots: int = 0  # of recurrent state, for live states and checkpoints alike
    load_format: Literal["safetensors", "dummy"] = "safetensors"  # dummy makes up seeded weights
