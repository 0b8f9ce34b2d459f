"""`--speculative-config`: vLLM's keys, and what they come to for one model."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ninelives.config.findings import Findings
from ninelives.specs.model import ModelSpec
from ninelives.specs.speculation import Speculation

FLAG = "--speculative-config"
MAX_DRAFTS = 32
MAX_MATCH = 64
SHORTEST_MATCH, LONGEST_MATCH = 2, 5
MTP_METHODS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")
NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")

_Match = Annotated[int, msgspec.Meta(ge=1, le=MAX_MATCH)]


class _Config(msgspec.Struct, frozen=True):
    method: str | None = None
    model: str | None = None  # vLLM also takes the n-gram method under this key
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)] | None = None
    prompt_lookup_min: _Match | None = None
    prompt_lookup_max: _Match | None = None


def resolve_speculation(
    values: Mapping[str, Any] | None, spec: ModelSpec, findings: Findings
) -> Speculation | None:
    """Drafts cannot change an answer, so a method or a key that is not built is a notice and no refusal."""
    if not values or (config := findings.read_keys(FLAG, values, _Config)) is None:
        return None
    method = config.method or (
        config.model if config.model in NGRAM_METHODS else config.model and "draft_model"
    )
    if not method:
        findings.problems.append(f'{FLAG} needs a "method": mtp or ngram.')
        return None
    if method not in MTP_METHODS + NGRAM_METHODS:
        findings.notices.append(
            f"The speculative method {method!r:.40} is not built, so decoding runs without drafts, and "
            "slower than it would with them; mtp and ngram are built."
        )
        return None
    used = {"method", "num_speculative_tokens"}
    if method in NGRAM_METHODS:
        used |= {"prompt_lookup_min", "prompt_lookup_max"}
        used |= {"model"} if config.model in NGRAM_METHODS else set()
    findings.note_idle_keys(FLAG, (key for key in values.keys() - used if values[key] is not None))
    return _mtp(config, spec, findings) if method in MTP_METHODS else _ngram(config, findings)


def _mtp(config: _Config, spec: ModelSpec, findings: Findings) -> Speculation | None:
    if spec.mtp_layers == 1 and spec.recurrent.layers:
        return Speculation(method="mtp", drafts=config.num_speculative_tokens or 1)
    if not spec.recurrent.layers and (spec.mtp_layers or config.model):
        findings.notices.append(
            "The speculative method mtp is built only for Qwen3.5's head, so decoding runs without drafts, "
            "and slower than it would with them; ngram works on every model."
        )
        return None
    found = f"gives {spec.mtp_layers} mtp_num_hidden_layers" if spec.mtp_layers else "declares no mtp.* head"
    findings.problems.append(
        f"The speculative method mtp needs a Qwen3.5 hybrid with a head of one layer, and this model's "
        f"config.json {found}; use the method ngram."
    )
    return None


def _ngram(config: _Config, findings: Findings) -> Speculation | None:
    shortest = config.prompt_lookup_min or min(SHORTEST_MATCH, config.prompt_lookup_max or MAX_MATCH)
    longest = config.prompt_lookup_max or max(LONGEST_MATCH, shortest)
    if shortest > longest:
        findings.problems.append(
            f"prompt_lookup_min is {shortest}, above prompt_lookup_max, which is {longest}; "
            "lower the first or raise the second."
        )
    elif not config.num_speculative_tokens:
        findings.problems.append(
            f"The speculative method ngram needs num_speculative_tokens, from 1 to {MAX_DRAFTS}."
        )
    else:
        return Speculation(
            method="ngram",
            drafts=config.num_speculative_tokens,
            shortest_match=shortest,
            longest_match=longest,
        )
    return None
