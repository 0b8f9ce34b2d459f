"""Settles how the ranks of a replica share a model, or refuses their number."""

from ninelives.config.findings import Findings
from ninelives.config.settings import EngineSettings
from ninelives.models.manifest import manifest
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.sharding import Cut, Indivisible, Share, share_out

MAX_REFINEMENT = 4  # beyond it, the repeated scales cost more than whole experts' uneven load does
_PARTS = {  # by the projection that ends each
    ".o_proj.": "attention",
    ".out_proj.": "Gated DeltaNet",
    ".mlp.down_proj.": "MLP",
    ".shared_expert.down_proj.": "shared expert",
    ".shared_experts.down_proj.": "shared expert",
}


def resolve_ranks(spec: ModelSpec, settings: EngineSettings, findings: Findings) -> bool | None:
    """Return whether the experts are placed whole, or None for a number of ranks that cannot work."""
    ranks, is_asked = settings.tensor_parallel_size, settings.enable_expert_parallel
    if ranks > 1 and settings.distributed_executor_backend == "uni":
        findings.problems.append(
            f"--distributed-executor-backend uni runs one rank, and not {ranks}; use mp."
        )
    if is_asked and not spec.experts.layers:
        findings.notices.append("--enable-expert-parallel has no effect: this model has no experts.")
    elif is_asked and settings.data_parallel_size > 1:
        findings.notices.append("Each replica holds all the experts, spread over its own ranks.")
    try:
        by_expert, notice = _choose(spec, ranks, is_asked)
    except Indivisible as error:
        *fewer, most = (size for size in range(1, spec.num_heads + 1) if _can_share(spec, size))
        sizes = f"{', '.join(map(str, fewer))} or {most}" if fewer else most
        findings.problems.append(f"--tensor-parallel-size {ranks} cannot divide {error}; use {sizes}.")
        return None
    findings.notices += [notice] if notice else []
    return by_expert


def count_neighbours(settings: EngineSettings) -> int:
    """The workers that run on this machine. Of Ray's nodes nothing is known."""
    is_local = settings.distributed_executor_backend != "ray"
    return settings.tensor_parallel_size * settings.data_parallel_size if is_local else 1


def _choose(spec: ModelSpec, ranks: int, by_expert: bool) -> tuple[bool, str | None]:
    """Experts are split as asked, unless only the other way works, or works without very fine scales."""
    if ranks == 1 or not spec.experts.layers:
        _checked_share(spec, ranks, False)
        return False, None
    try:
        share = _checked_share(spec, ranks, by_expert)
    except Indivisible as error:
        try:
            _checked_share(spec, ranks, not by_expert)
        except Indivisible:
            raise error from None
        way = "a slice of every expert" if by_expert else "whole experts"
        return not by_expert, f"Each rank holds {way}, because {ranks} ranks cannot divide {error}."
    if (end := quantised_inputs(spec, share).get("experts")) and spec.experts.count >= ranks:
        stored, refined = scale_groups(*end)
        if MAX_REFINEMENT * refined < stored:
            return True, (
                f"Each rank holds whole experts, because slices of width {end[0].size} would need their "
                f"scales refined from groups of {stored} to {refined}."
            )
    return by_expert, None


def _can_share(spec: ModelSpec, ranks: int) -> bool:
    try:
        _choose(spec, ranks, False)
    except Indivisible:
        return False
    return True


def _checked_share(spec: ModelSpec, ranks: int, by_expert: bool) -> Share:
    share = share_out(spec, ranks, by_expert)[0]
    for part, cut, quant in _quantised_ends(spec, share):
        if cut.unit % (factor := quant.pack_factor):
            raise Indivisible(f"the {part}'s {cut.whole} channels, which are packed {factor} together")
    return share


def quantised_inputs(spec: ModelSpec, share: Share) -> dict[str, tuple[Cut, QuantSpec]]:
    """Return, for each quantised part, the inputs of its last projection, where the ranks cut it."""
    return {part: (cut, quant) for part, cut, quant in _quantised_ends(spec, share)}


def scale_groups(inputs: Cut, quant: QuantSpec) -> tuple[int, int]:
    """Return how many inputs share a scale in the checkpoint, and how many can in a rank's slice."""
    stored = quant.group_for(inputs.whole)
    return stored, inputs.block(stored)


def _quantised_ends(spec: ModelSpec, share: Share) -> list[tuple[str, Cut, QuantSpec]]:
    ends = []
    for tensor in manifest(spec, share) if spec.quant else ():
        if tensor.inputs and tensor.quant and tensor.held_bytes:
            parts = [part for ending, part in _PARTS.items() if ending in tensor.name]
            parts += ["experts"] if ".experts." in tensor.name and tensor.inputs == share.expert else []
            ends += [(part, tensor.inputs, tensor.quant) for part in parts]
    return ends
