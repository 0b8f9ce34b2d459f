"""What a worker is asked to load."""

from typing import Literal

import msgspec

from ninelives.specs.device import Backend, DeviceSpec
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.lora import LoraSpec
from ninelives.specs.model import AttentionSpec, Dtype, ModelSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.sharding import Share, share_out
from ninelives.specs.speculation import Speculation

MAX_START_S = 3600.0  # from starting a worker to its being ready, however steadily it loads
SCRATCH_TOKENS = 256
SCRATCH_SLOTS = 2
ADDRESS_VARIABLE = "NINELIVES_RANK_ADDRESS"  # set by a transport whose ranks lie on several machines

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class WorkerSpec(msgspec.Struct, frozen=True, kw_only=True):
    folder: str  # holds the safetensors files
    model: ModelSpec
    kernels: Backend
    dtype: Dtype  # of the KV cache, and the narrowest that activations may have
    page_size: int  # tokens in a page
    num_pages: int
    max_length: int  # positions stay below this
    max_step_tokens: int
    num_slots: int = 0  # of recurrent state, for live states and snapshots alike
    num_window_pages: int = 0  # with none, the layers that have a window keep every page, as the others do
    load_format: Literal["safetensors", "dummy"] = "safetensors"  # dummy makes up seeded weights
    speculation: Speculation | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    lora: LoraSpec | None = None
    vocabulary: bytes = b""  # the tokenizer, as grammars need it
    device: DeviceSpec = DeviceSpec()
    rank: int = 0
    ranks: int = 1
    expert_parallel: bool = False  # a rank holds whole experts, and not a slice of each
    device_index: int = 0  # among the GPUs that its process sees
    neighbours: int = 1  # the workers that share this machine's threads, itself included
    load_threads: int = 0  # the threads that read the weights ahead of the backend
    collective_timeout_s: float = 3600.0  # the host's deadlines pass first, and give a better message
    offloads: bool = False  # it leaves a copy of its weights in the host's memory
    storage_wait_s: float = 0.0  # how long to wait for weights files that cannot be read

    @property
    def scratch_pages(self) -> int:
        """The pages past the host's, on which a standby warms up while the others are in use."""
        return cdiv(SCRATCH_TOKENS, self.page_size) if self.device.outlives else 0

    @property
    def scratch_slots(self) -> int:
        return SCRATCH_SLOTS if self.device.outlives and self.num_slots else 0

    @property
    def pool_pages(self) -> int:
        return self.num_pages + self.scratch_pages

    @property
    def pool_window_pages(self) -> int:
        return self.num_window_pages + self.scratch_pages if self.num_window_pages else 0

    def uses_window_pool(self, group: AttentionSpec) -> bool:
        return bool(group.window and self.num_window_pages)

    @property
    def kv_bytes(self) -> int:
        """The size of this rank's pages, without the scratch pages."""
        return self.page_size * sum(
            (self.num_window_pages if self.uses_window_pool(group) else self.num_pages)
            * group.bytes_per_token(self.dtype)
            for group in self.local.attention_groups
        )

    @property
    def pool_slots(self) -> int:
        return self.num_slots + self.scratch_slots

    @property
    def max_batch_tokens(self) -> int:
        """A step may overdraw its budget for a span that cannot be cut."""
        return self.max_step_tokens + min(whole_span_tokens(self.model), self.max_length)

    @property
    def max_drafts(self) -> int:
        return self.speculation.drafts if self.speculation else 0

    @property
    def max_logprobs(self) -> int:
        """The canary asks for two, whatever the limit for clients."""
        return min(max(self.device.max_logprobs, 2), self.model.vocab_size)

    @property
    def shares(self) -> list[Share]:
        """Every rank's share, in the order of the ranks."""
        return share_out(self.model, self.ranks, self.expert_parallel)

    @property
    def share(self) -> Share:
        return self.shares[self.rank]

    @property
    def local(self) -> ModelSpec:
        """The heads and widths that this rank computes."""
        return self.share.narrow(self.model)

    def distinct_ranks(self) -> list["WorkerSpec"]:
        """Return one rank for each shape that some rank has."""
        return list({rank.local: rank for rank in reversed(self.each_rank())}.values())

    def each_rank(self) -> list["WorkerSpec"]:
        return [msgspec.structs.replace(self, rank=rank) for rank in range(self.ranks)]
