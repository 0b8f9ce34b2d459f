"""What makes two runs one job. Every output line carries that in its `id`, and nothing else is stored.

So an output file can be moved or copied, and there is no moment at which it and its state disagree.
"""

import hashlib
import re
from typing import NamedTuple, Self

import msgspec

from ninelives import Engine
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings

FORMAT_VERSION = 1  # of the ids, and of how they and the seeds are derived
ID_START = "batch-v"

# These change no answer, or what they name is in the model's digest. Any other flag is part of the job.
FREE_SETTINGS = frozenset((
    "served_model_name", "revision", "download_dir", "tokenizer", "tokenizer_revision", "chat_template",
    "generation_config", "model_loader_extra_config", "max_model_len", "gpu_memory_utilization",
    "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "num_state_slots", "host_memory_budget",
    "enable_prefix_caching", "share_prefix_cache", "max_num_seqs", "max_num_batched_tokens",
    "max_num_queued_reqs", "enable_chunked_prefill", "scheduling_policy", "async_scheduling", "queue_timeout",
    "step_timeout", "data_parallel_size", "distributed_executor_backend", "warm_spare", "speculative_config",
    "tuning_time_limit", "enforce_eager", "compilation_config", "enable_log_requests", "disable_log_stats",
    "otlp_traces_endpoint", "mm_processor_cache_gb", "enable_sleep_mode", "lora_modules", "max_loras",
    "max_cpu_loras", "allowed_media_domains", "allowed_local_media_path",
))  # fmt: skip

_DIGEST_CHARS = 12
_ID = re.compile(f"{ID_START}{FORMAT_VERSION}" + f"-([0-9a-f]{{{_DIGEST_CHARS}}})" * 3 + "-([0-9]{1,11})" * 3)


class Job(NamedTuple):
    input: str
    model: str
    flags: str
    max_model_len: int
    local_time_s: int  # at which its first run began, which is the time that chat templates get

    @classmethod
    def of(
        cls,
        input_digest: str,
        engine: Engine,
        flags: EngineSettings,
        server: ServerSettings,
        local_time_s: int,
    ) -> Self:
        given = _given(flags) | _given(server)
        adapters = sorted((name, adapter.digest) for name, adapter in engine.lora_adapters.items())
        return cls(
            input_digest[:_DIGEST_CHARS],
            _digest([engine.fingerprint + engine.media_fingerprint, engine.served_model_names, *adapters]),
            _digest({name: value for name, value in given.items() if name not in FREE_SETTINGS}),
            engine.max_model_len,
            local_time_s,
        )

    def line_id(self, ordinal: int) -> str:
        return ID_START + "-".join(map(str, (FORMAT_VERSION, *self, ordinal)))

    def difference(self, earlier: "Job") -> str | None:
        """Why this run cannot go on with that job."""
        if self.model != earlier.model:
            return "was written with another model, tokenizer, chat template, adapter or served name"
        if self.flags != earlier.flags:
            return "was written with other flags that change answers, such as --seed or --dtype"
        if self.max_model_len != earlier.max_model_len:
            return f"was written with --max-model-len {earlier.max_model_len}, not {self.max_model_len}"
        return None


def read_line_id(text: str) -> tuple[Job, int] | None:
    """The job and the ordinal of a line, or None for an id that this format does not make."""
    if not (found := _ID.fullmatch(text)):
        return None
    return Job(found[1], found[2], found[3], int(found[4]), int(found[5])), int(found[6])


def line_seed(seed: int | None, custom_id: str) -> int:
    """The seed for a request that has none. It depends only on `--seed` and the request's id."""
    return int(_digest([seed or 0, custom_id]), 16)


def _given(settings: EngineSettings | ServerSettings) -> dict[str, object]:
    """Defaults are left out, so that a release with a new flag can finish an older one's job."""
    defaults = type(settings)()
    return {name: v for name, v in msgspec.structs.asdict(settings).items() if v != getattr(defaults, name)}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:_DIGEST_CHARS]
