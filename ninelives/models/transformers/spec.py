"""Reads a model that has no native family, by asking a child process what transformers builds for it."""

import functools
import json
import os
import subprocess
from collections import defaultdict

import msgspec

from ninelives.actors.child import child_environment, module_command
from ninelives.errors import StartupError, last_line
from ninelives.models.reading import architecture_of, native_families, quantisation_of
from ninelives.models.registry import TRANSFORMERS, Config, Family
from ninelives.models.transformers.layout import TransformersLayout
from ninelives.models.transformers.structure import ANSWER_MARK, Refusal, Structure
from ninelives.specs.model import AttentionSpec, ExpertsSpec, ModelSpec, RopeSpec

PROBE_TIMEOUT_S = 300.0
_PROBE = f"{__package__}.probe"
_LATENT_KEYS = ("kv_lora_rank", "compress_ratios", "compress_rates")
_MAMBA_2_KEYS = ("mamba_num_heads", "mamba_n_heads", "mamba_ngroups")

FAMILY = Family({}, TransformersLayout)


def read_through_transformers(config: Config, *, is_forced: bool) -> ModelSpec:
    """Read config.json as it is written. Raises StartupError."""
    try:
        _check_kind(config)
        structure = _answer(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
        if isinstance(structure, str):
            raise Refusal(structure)
    except Refusal as refusal:
        architecture, advice = architecture_of(config), ""
        if is_forced and architecture in native_families():
            advice = " Leave out --model-impl transformers, and its native family reads it."
        elif "auto_map" in config:
            advice = " Its own code is never run, even with --trust-remote-code."
        raise StartupError(f"The architecture {architecture} is not supported: {refusal}.{advice}") from None
    return msgspec.structs.replace(_spec_of(structure), quant=quantisation_of(config))


def _check_kind(config: Config) -> None:
    """These are told by their keys, so also for a model that is newer than transformers."""
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    if any(map(text.get, _LATENT_KEYS)):
        raise Refusal("it has latent attention")
    kinds = text.get("layer_types")
    is_all_attention = isinstance(kinds, list) and all(
        one in ("attention", "full_attention") for one in kinds
    )
    if text.get("model_type") == "mamba2" or (any(map(text.get, _MAMBA_2_KEYS)) and not is_all_attention):
        raise Refusal("it has Mamba-2 layers")


@functools.lru_cache(maxsize=16)
def _answer(config: str) -> Structure | str:
    """A start reads its model several times."""
    answer: Structure | str = msgspec.json.decode(ask_probe(config), type=Structure | str)
    return answer


def ask_probe(config: str) -> bytes:
    """The child sees no GPU and no hub."""
    try:
        done = subprocess.run(
            module_command(_PROBE, str(os.getpid())),
            input=config.encode(),
            capture_output=True,
            env=child_environment() | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
            timeout=PROBE_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise StartupError(
            f"transformers did not build the model in {PROBE_TIMEOUT_S:.0f} s; "
            "check the sizes in config.json, or try again on a less busy machine."
        ) from None
    except OSError as error:
        raise StartupError(f"The process that reads the model cannot start: {error}.") from None
    _, mark, answer = done.stdout.rpartition(ANSWER_MARK)
    if done.returncode or not mark:
        last = last_line(done.stderr) or "it said nothing"
        raise StartupError(
            f"The process that reads the model ended with the status {done.returncode} ({last:.300}); "
            "check that torch and transformers can be imported, and that there is memory for them."
        )
    return answer


def _spec_of(structure: Structure) -> ModelSpec:
    """Norms and rope are the model's own code, so what the spec says of them serves only the self-check."""
    layers, by_shape = structure.attention, defaultdict(list)
    for index, layer in enumerate(layers):
        by_shape[layer.num_heads, layer.num_kv_heads, layer.head_dim, layer.window].append(index)
    first, *others = (
        AttentionSpec(layers=tuple(own), num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, window=window)
        for (heads, kv_heads, dim, window), own in by_shape.items()
    )
    fused = [one for one in structure.experts if one.activation]
    experts = ExpertsSpec()
    if fused:  # the model routes, and the kernel sees each pair of a token and an expert as a row
        own = tuple(sorted({one.layer for one in fused}))
        experts = ExpertsSpec(layers=own, count=fused[0].count, width=fused[0].width)
    return ModelSpec(
        family=TRANSFORMERS,
        vocab_size=structure.vocab_size,
        hidden_size=structure.hidden_size,
        num_layers=len(layers),
        num_heads=first.num_heads,
        num_kv_heads=first.num_kv_heads,
        head_dim=first.head_dim,
        window=first.window,
        other_attention=tuple(others),
        shared_kv=tuple((index, one.source) for index, one in enumerate(layers) if one.source is not None),
        attention_sinks=any(layer.has_sinks for layer in layers),
        attention_soft_cap=max(layer.soft_cap for layer in layers),
        rotary_dim=min(layer.head_dim for layer in layers) // 2 * 2,
        rope=RopeSpec(rope_theta=10000.0),
        norm_eps=1e-6,
        mlp_width=0,
        experts=experts,
        activation=next((one.activation for one in fused if one.activation), "silu"),
        max_length=structure.max_length,
        tie_embeddings=any(matrix.is_table and matrix.is_head for matrix in structure.matrices),
        stored_dtype=structure.stored_dtype,
        extras=msgspec.json.encode(structure).decode(),
    )
