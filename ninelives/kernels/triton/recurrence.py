"""The kernels of Gated DeltaNet that take a row token by token: the convolution and the delta rule.

An entry of `tiles` is a row of the batch, and the token of it to begin at. The row's inputs begin at its
entry of `firsts`. A pass leaves the slots of a row with drafts alone, and a commit takes only those rows. The
grid's last axis counts layers from `first_layer`, so that a commit is one launch; a token's inputs then hold
its layers side by side.
"""

import triton.language as tl

from ninelives.kernels.triton.language import inline, kernel, sigmoid, silu

_UNIT_EPS = tl.constexpr(1e-6)


@inline
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    shifted = a.to(tl.float32) + bias
    return -rate * tl.where(shifted > 20, shifted, tl.log(1 + tl.exp(shifted)))


@inline
def unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, AXIS, keep_dims=True) + _UNIT_EPS)


@inline
def _history(
    inputs: tl.tensor,
    window: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Load a row's inputs in the window's dtype. Those before its first token are in the window."""
    earlier = tl.load(window + (tokens + TAPS - 1) * CHANNELS, inside & (tokens < 0), 0.0)
    own = tl.load(inputs + tokens.to(tl.int64) * stride, inside & (tokens >= 0), 0.0)
    return tl.where(tokens < 0, earlier, own.to(earlier.dtype))


@inline
def _extent(
    row: tl.tensor, counts: tl.tensor, drafts: tl.tensor, IS_COMMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return how many tokens of the row to take, and of how many the state may be stored."""
    count, has_drafts = tl.load(counts + row), tl.load(drafts + row) > 0
    if IS_COMMIT:
        count = tl.where(has_drafts, count, 0)
    return count, count if IS_COMMIT else tl.where(has_drafts, 0, count)


@kernel("first_layer")
def convolve(
    x: tl.tensor,
    mixed: tl.tensor,
    windows: tl.tensor,
    taps: tl.tensor,
    tiles: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    save_slots: tl.tensor,
    first_layer: tl.tensor,
    width: tl.tensor,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_COMMIT: tl.constexpr,
) -> None:
    """HEIGHT covers a window, so only a row's first tile reads it."""
    entry, depth, deep = tiles + 2 * tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    owner, ahead = tl.load(entry), tl.load(entry + 1)
    count, stored = _extent(owner, counts, drafts, IS_COMMIT)
    if count > ahead:
        row, saves = tl.load(firsts + owner).to(tl.int64), save_slots + tl.load(query_starts + owner)
        layer, lanes = first_layer + depth, tl.arange(0, HEIGHT)[:, None]
        channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        SIZE: tl.constexpr = (TAPS - 1) * CHANNELS
        window = windows + (tl.load(slots + owner).to(tl.int64) * LAYERS + layer) * SIZE + channels
        inputs, tokens = x + (row * deep + depth) * width + channels, ahead + lanes
        inside = (tokens < count) & (channels < CHANNELS)
        save = tl.load(saves + tokens, tokens < stored, -1).to(tl.int64)
        total = tl.full([HEIGHT, BLOCK], 0, tl.float32)
        for tap in tl.static_range(TAPS):
            values = _history(inputs, window, tokens + tap - (TAPS - 1), inside, deep * width, CHANNELS, TAPS)
            weights = tl.load(taps + (layer * TAPS + tap) * CHANNELS + channels, channels < CHANNELS, 0.0)
            total += values.to(tl.float32) * weights
            if tap > 0:
                saved = windows + (save * LAYERS + layer) * SIZE + (tap - 1) * CHANNELS + channels
                tl.store(saved, values, inside & (save >= 0))
        tl.store(mixed + ((row + tokens) * deep + depth) * CHANNELS + channels, silu(total), inside)
        moves_window = (ahead == 0) & (stored > 0)
        is_kept = (lanes < tl.where(moves_window, TAPS - 1, 0)) & (channels < CHANNELS)
        last = _history(inputs, window, count - (TAPS - 1) + lanes, is_kept, deep * width, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(window + lanes * CHANNELS, last, is_kept)


@kernel("first_layer")
def recur(
    x: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    decay: tl.tensor,
    gain: tl.tensor,
    tiles: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    save_slots: tl.tensor,
    first_layer: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """One value head of one row, whose matrix stays in registers. Without `out`, it is a commit."""
    entry, head, depth, deep = (
        tiles + 2 * tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
    )
    owner, ahead = tl.load(entry), tl.load(entry + 1)
    count, stored = _extent(owner, counts, drafts, out is None)
    if count > ahead:
        first, saves = tl.load(firsts + owner).to(tl.int64), save_slots + tl.load(query_starts + owner)
        CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
        layer, keys, dims = first_layer + depth, tl.arange(0, TILE_KEY), tl.arange(0, TILE_DIM)
        cells, inside = keys[:, None] * DIM + dims[None, :], (keys < KEY_DIM)[:, None] & (dims < DIM)[None, :]
        own = (
            matrices + ((tl.load(slots + owner).to(tl.int64) * LAYERS + layer) * HEADS + head) * KEY_DIM * DIM
        )
        state = tl.load(own + cells, inside, 0.0)
        rate = tl.load(decay + 2 * layer * HEADS + head)
        bias = tl.load(decay + (2 * layer + 1) * HEADS + head)
        key_columns, columns = head // (HEADS // KEY_HEADS) * KEY_DIM + keys, head * DIM + dims
        for token in range(ahead, count):
            row = (first + token) * deep + depth
            qkv, gates = mixed + row * CHANNELS, x + (row + 1) * width - 2 * HEADS + head
            k = unit(tl.load(qkv + KEY_HEADS * KEY_DIM + key_columns, keys < KEY_DIM, 0.0), 0)[:, None]
            v = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + columns, dims < DIM, 0.0).to(tl.float32)
            state *= tl.exp(log_decay(tl.load(gates + HEADS), rate, bias))
            state += k * (sigmoid(tl.load(gates).to(tl.float32)) * (v - tl.sum(state * k, 0)))[None, :]
            if out is not None:
                q = unit(tl.load(qkv + key_columns, keys < KEY_DIM, 0.0), 0) * KEY_DIM**-0.5
                z = tl.load(x + row * width + CHANNELS + columns, dims < DIM, 0.0).to(tl.float32)
                y = tl.sum(state * q[:, None], 0)
                y *= tl.rsqrt(tl.sum(y * y, 0) / DIM + eps) * tl.load(gain + dims, dims < DIM, 0.0)
                tl.store(out + row * HEADS * DIM + columns, y * silu(z), dims < DIM)
            save = tl.load(saves + token, token < stored, -1).to(tl.int64)
            if save >= 0:
                tl.store(
                    matrices + ((save * LAYERS + layer) * HEADS + head) * KEY_DIM * DIM + cells, state, inside
                )
        tl.debug_barrier()
        if stored > 0:
            tl.store(own + cells, state, inside)


@kernel("layer")
def keep_inputs(
    x: tl.tensor,
    kept: tl.tensor,
    picks: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SKIPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy each pick's inputs without their z, which no state depends on. A row with drafts is all picks."""
    place, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(picks + place).to(tl.int64)
    inside = columns < tl.where(row >= 0, WIDTH, 0)
    values = tl.load(
        x + row * (WIDTH + SKIPPED) + tl.where(columns < CHANNELS, columns, columns + SKIPPED), inside
    )
    tl.store(kept + (place * LAYERS + layer) * WIDTH + columns, values, inside)
