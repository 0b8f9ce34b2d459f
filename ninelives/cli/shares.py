"""Puts in words what each rank holds, for `ninelives plan`."""

from ninelives.config.ranks import quantised_inputs, scale_groups
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut, Share


def describe_shares(spec: ModelSpec, shares: list[Share]) -> dict[str, str]:
    """What a rank holds of each part of the model, and what was done to make that fit."""

    def held(axis: str) -> str:
        cuts: list[Cut] = [getattr(share, axis) for share in shares]
        least, most, whole = min(cut.size for cut in cuts), cuts[0].size, cuts[0].whole
        copies = sum(cut.size for cut in cuts) // whole
        amount = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        return f"{amount} of {whole:,}" + (f" (each on {copies} ranks)" if copies > 1 else "")

    rows = {"attention": f"heads {held('heads')}; KV heads {held('kv_heads')}"}
    if spec.recurrent.layers:
        rows["Gated DeltaNet"] = f"value heads {held('value_heads')}; key heads {held('key_heads')}"
    if len(spec.experts.layers) < spec.num_layers:
        rows["MLP"] = f"width {held('mlp')}"
    if spec.experts.layers:
        is_whole = shares[0].expert.is_whole
        rows["experts"] = f"split by expert: {held('experts')}" if is_whole else f"width {held('expert')}"
    if spec.experts.shared_width:
        rows["shared expert"] = f"width {held('shared')}"
    if spec.vision:
        heads, _, mlp = shares[0].tower_of(spec.vision, spec.quant)
        own = f"heads {heads.size} of {heads.whole}; MLP width up to {mlp.size:,} of {mlp.whole:,}"
        rows["vision tower"] = f"a copy, with all {heads.whole} heads" if heads.is_whole else own
    rows["vocabulary"] = f"tokens {held('vocab')}"
    for part, (cut, quant) in quantised_inputs(spec, shares[0]).items():
        stored, refined = scale_groups(cut, quant)
        if quant.act_order and not cut.is_whole:
            rows[part] += "; every group's scales, for act-order"
        elif refined < stored:
            rows[part] += f"; scales refined from groups of {stored} to {refined}"
    return rows
