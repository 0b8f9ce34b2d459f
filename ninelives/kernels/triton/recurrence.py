"""The kernels of Gated DeltaNet that take a row token by token: the convolution and the delta rule.

An entry of `tiles` is a row of the batch, and the token of it to begin at. The row's inputs begin at its
entry of `firsts`. A pass leaves the slots of a row with drafts alone, and a commit takes only those rows. The
grid's last axis counts layers from `first_layer`, so that a commit is one launch; a token's inputs then hold
its layers side by side.

`recur` convolves too, so a decode step is one launch. `convolve` is for a step whose prompts go by chunks.
"""

import triton.language as tl

from ninelives.kernels.triton.language import arrives_last, inline, kernel, sigmoid, silu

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


@inline
def _move_window(
    inputs: tl.tensor,
    window: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Make it the one after `count` tokens. The pointers are a row of channels, and HEIGHT covers it."""
    lanes = tl.arange(0, HEIGHT)[:, None]
    is_kept = (lanes < TAPS - 1) & inside
    last = _history(inputs, window, count - (TAPS - 1) + lanes, is_kept, stride, CHANNELS, TAPS)
    tl.debug_barrier()
    tl.store(window + lanes * CHANNELS, last, is_kept)


@kernel("layer")
def convolve(
    x: tl.tensor,
    mixed: tl.tensor,
    windows: tl.tensor,
    taps: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    save_slots: tl.tensor,
    layer: tl.tensor,
    width: tl.tensor,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """HEIGHT covers a window, so only a row's first tile reads it."""
    owner, ahead = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    count, stored = _extent(owner, counts, drafts, False)
    if count > ahead:
        SIZE: tl.constexpr = (TAPS - 1) * CHANNELS
        row, tokens = tl.load(query_starts + owner).to(tl.int64), ahead + tl.arange(0, HEIGHT)[:, None]
        channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        window = windows + (tl.load(slots + owner).to(tl.int64) * LAYERS + layer) * SIZE + channels
        inputs, inside = x + row * width + channels, (tokens < count) & (channels < CHANNELS)
        save = tl.load(save_slots + row + tokens, tokens < stored, -1).to(tl.int64)
        total = tl.full([HEIGHT, BLOCK], 0, tl.float32)
        for tap in tl.static_range(TAPS):
            values = _history(inputs, window, tokens + tap - (TAPS - 1), inside, width, CHANNELS, TAPS)
            weights = tl.load(taps + (layer * TAPS + tap) * CHANNELS + channels, channels < CHANNELS, 0.0)
            total += values.to(tl.float32) * weights
            if tap > 0:
                saved = windows + (save * LAYERS + layer) * SIZE + (tap - 1) * CHANNELS + channels
                tl.store(saved, values, inside & (save >= 0))
        tl.store(mixed + (row + tokens) * CHANNELS + channels, silu(total), inside)
        if (ahead == 0) & (stored > 0):
            _move_window(inputs, window, count, channels < CHANNELS, width, CHANNELS, TAPS, HEIGHT)


@inline
def _convolve_token(
    inputs: tl.tensor,
    window: tl.tensor,
    saved: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    token: tl.tensor,
    save: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TAPS: tl.constexpr,
) -> tl.tensor:
    """Return some channels, rounded as `convolve` stores them. With a `save`, the window goes to `saved`."""
    lanes, at = tl.arange(0, TILE_TAPS)[:, None], channels[None, :]
    held = inside[None, :] & (lanes < TAPS)
    values = _history(inputs + at, window + at, token + lanes - (TAPS - 1), held, stride, CHANNELS, TAPS)
    tl.store(saved + at + (lanes - 1) * CHANNELS, values, held & (lanes > tl.where(save >= 0, 0, TAPS)))
    total = tl.sum(values.to(tl.float32) * tl.load(taps + at + lanes * CHANNELS, held, 0.0), 0)
    return silu(total).to(inputs.dtype.element_ty)


@kernel("first_layer", "padded_tokens")
def recur(
    x: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    windows: tl.tensor,
    counters: tl.tensor,
    taps: tl.tensor,
    decay: tl.tensor,
    gain: tl.tensor,
    tiles: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    save_slots: tl.tensor,
    positions: tl.tensor,
    first_layer: tl.tensor,
    padded_tokens: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TAPS: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """One value head of one row, whose matrix stays in registers. Without `out`, it is a commit.

    The value heads of one key head all read its window, so the last of them moves it on. Of the first
    `padded_tokens`, those that no row has get zeros.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    SIZE: tl.constexpr = (TAPS - 1) * CHANNELS
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    tile, head, depth, deep = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    layer, keys, dims = first_layer + depth, tl.arange(0, TILE_KEY), tl.arange(0, TILE_DIM)
    columns, is_key, is_dim = head * DIM + dims, keys < KEY_DIM, dims < DIM
    if out is not None:
        for blank in range(tile, padded_tokens, tl.num_programs(0)):
            is_blank = dims < tl.where(tl.load(positions + blank) < 0, DIM, 0)
            tl.store(out + blank * HEADS * DIM + columns, tl.full([TILE_DIM], 0, tl.float32), is_blank)
    owner, ahead = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    count, stored = _extent(owner, counts, drafts, out is None)
    if count > ahead:
        first, saves = tl.load(firsts + owner).to(tl.int64), save_slots + tl.load(query_starts + owner)
        place = tl.load(slots + owner).to(tl.int64) * LAYERS + layer
        cells, inside = keys[:, None] * DIM + dims[None, :], is_key[:, None] & is_dim[None, :]
        own, window = matrices + (place * HEADS + head) * KEY_DIM * DIM, windows + place * SIZE
        inputs = x + (first * deep + depth) * width
        stride = deep * width
        own_taps = taps + layer * TAPS * CHANNELS
        state = tl.load(own + cells, inside, 0.0)
        rate = tl.load(decay + 2 * layer * HEADS + head)
        bias = tl.load(decay + (2 * layer + 1) * HEADS + head)
        q_at = head // GROUP * KEY_DIM + keys
        k_at, v_at = KEY_HEADS * KEY_DIM + q_at, 2 * KEY_HEADS * KEY_DIM + columns
        for token in range(ahead, count):
            row = (first + token) * deep + depth
            save = tl.load(saves + token, token < stored, -1).to(tl.int64)
            saved, gates = windows + (save * LAYERS + layer) * SIZE, x + (row + 1) * width - 2 * HEADS + head
            if mixed is None:
                q = _convolve_token(
                    inputs,
                    window,
                    saved,
                    own_taps,
                    q_at,
                    is_key,
                    token,
                    save,
                    stride,
                    CHANNELS,
                    TAPS,
                    TILE_TAPS,
                )
                k = _convolve_token(
                    inputs,
                    window,
                    saved,
                    own_taps,
                    k_at,
                    is_key,
                    token,
                    save,
                    stride,
                    CHANNELS,
                    TAPS,
                    TILE_TAPS,
                )
                v = _convolve_token(
                    inputs,
                    window,
                    saved,
                    own_taps,
                    v_at,
                    is_dim,
                    token,
                    save,
                    stride,
                    CHANNELS,
                    TAPS,
                    TILE_TAPS,
                )
            else:
                q = tl.load(mixed + row * CHANNELS + q_at, is_key, 0.0)
                k = tl.load(mixed + row * CHANNELS + k_at, is_key, 0.0)
                v = tl.load(mixed + row * CHANNELS + v_at, is_dim, 0.0)
            key = unit(k, 0)[:, None]
            state *= tl.exp(log_decay(tl.load(gates + HEADS), rate, bias))
            change = sigmoid(tl.load(gates).to(tl.float32)) * (v.to(tl.float32) - tl.sum(state * key, 0))
            state = tl.fma(key, change[None, :], state)
            if out is not None:
                z = tl.load(x + row * width + CHANNELS + columns, is_dim, 0.0).to(tl.float32)
                y = tl.sum(state * (unit(q, 0) * KEY_DIM**-0.5)[:, None], 0)
                y *= tl.rsqrt(tl.sum(y * y, 0) / DIM + eps) * tl.load(gain + dims, is_dim, 0.0)
                tl.store(out + row * HEADS * DIM + columns, y * silu(z), is_dim)
            if save >= 0:
                tl.store(
                    matrices + ((save * LAYERS + layer) * HEADS + head) * KEY_DIM * DIM + cells, state, inside
                )
        tl.debug_barrier()
        if stored > 0:
            tl.store(own + cells, state, inside)
            if mixed is None:
                at = v_at[None, :]
                _move_window(
                    inputs + at, window + at, count, is_dim[None, :], stride, CHANNELS, TAPS, TILE_TAPS
                )
                if arrives_last(counters + place * KEY_HEADS + head // GROUP, GROUP):
                    for half in tl.static_range(2):
                        both = (half * KEY_HEADS * KEY_DIM + q_at)[None, :]
                        _move_window(
                            inputs + both,
                            window + both,
                            count,
                            is_key[None, :],
                            stride,
                            CHANNELS,
                            TAPS,
                            TILE_TAPS,
                        )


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
