"""Whatever the widths, the shares cover the model once and cut through no scale."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as some

from ninelives.specs.model import ModelSpec, RopeSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.sharding import Indivisible, share_out


@given(
    kv_heads=some.integers(1, 8),
    per_kv_head=some.integers(1, 6),
    width=some.integers(1, 700).map(lambda words: 8 * words),
    vocab_size=some.integers(100, 300_000),
    group=some.sampled_from([None, -1, 24, 32, 128]),
    ranks=some.integers(1, 16),
)
def test_shares_cover_the_model(kv_heads, per_kv_head, width, vocab_size, group, ranks):
    heads = kv_heads * per_kv_head
    spec = ModelSpec(
        family="llama", vocab_size=vocab_size, hidden_size=64, num_layers=1, num_heads=heads,
        num_kv_heads=kv_heads, head_dim=16, rotary_dim=16, mlp_width=width, norm_eps=1e-6,
        rope=RopeSpec(rope_theta=1e4), max_length=16, tie_embeddings=True, stored_dtype="float32",
        quant=group and QuantSpec(method="gptq", pack_factor=8, group_size=group),
    )  # fmt: skip
    try:
        shares = share_out(spec, ranks)
    except Indivisible:
        assert (ranks > kv_heads and (ranks % kv_heads or heads % ranks)) or width < 8 * ranks
        return
    for axis in ("heads", "mlp", "vocab"):
        cuts = [getattr(share, axis) for share in shares]
        assert (cuts[0].start, cuts[-1].stop) == (0, cuts[0].whole)
        assert all(left.stop == right.start for left, right in pairwise(cuts))
        assert all(0 < cut.size <= cuts[0].size for cut in cuts)
    for share in shares:
        used = {head // per_kv_head for head in range(share.heads.start, share.heads.stop)}
        assert used == set(range(share.kv_heads.start, share.kv_heads.stop))
        assert share.heads.size % share.kv_heads.size == 0
        if group and 0 < group < width:
            block = share.mlp.block(group)
            assert group % block == share.mlp.start % block == block % 8 == 0
