"""What a worker is asked to load."""

from typing import Literal

import msgspec

from ninelives.specs.device import Backend, DeviceSpec
from ninelives.specs.model import Dtype, ModelSpec
from ninelives.specs.speculation import Speculation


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
    speculation: Speculation | None = None
    vocabulary: bytes = b""  # the tokenizer, as grammars need it
    device: DeviceSpec = DeviceSpec()
    rank: int = 0
    ranks: int = 1
    device_index: int = 0  # among the GPUs that its process sees

    @property
    def local(self) -> ModelSpec:
        """The heads and widths that this rank computes."""
        return self.model
