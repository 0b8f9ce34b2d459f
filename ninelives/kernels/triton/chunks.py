"""The kernels of the delta rule for long spans, which take a chunk of tokens at a time.

With G the running sum of a chunk's log decays and S the state before it, the chunk's changes are
D = (I + A)⁻¹ β (V - e^G K S), where A is the part of β K Kᵀ e^(Gᵢ - Gⱼ) below the diagonal.
"""

import triton.language as tl

from ninelives.kernels.triton.language import kernel, sigmoid, silu
from ninelives.kernels.triton.recurrence import log_decay, unit


@kernel("count")
def split_heads(
    x: tl.tensor,
    mixed: tl.tensor,
    rows: tl.tensor,
    decay: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Gather `rows` into the rule's inputs, each [tokens, heads, ...]. q and k get unit length."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    tokens, head = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64), tl.program_id(1)
    live, keys, dims = tokens < count, tl.arange(0, TILE_KEY)[None, :], tl.arange(0, TILE_DIM)[None, :]
    row = tl.load(rows + tokens, live, 0).to(tl.int64)
    qkv, gates = mixed + row * CHANNELS, x + (row + 1) * (CHANNELS + HEADS * (DIM + 2)) - 2 * HEADS + head
    values = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + head * DIM + dims, live & (dims < DIM))
    tl.store(v + (tokens * HEADS + head) * DIM + dims, values, live & (dims < DIM))
    logs = log_decay(tl.load(gates + HEADS, live, 0.0), tl.load(decay + head), tl.load(decay + HEADS + head))
    tl.store(g + tokens * HEADS + head, logs, live)
    tl.store(beta + tokens * HEADS + head, sigmoid(tl.load(gates, live, 0.0).to(tl.float32)), live)
    if head < KEY_HEADS:
        source, inside = qkv + head * KEY_DIM + keys, live & (keys < KEY_DIM)
        places = (tokens * KEY_HEADS + head) * KEY_DIM + keys
        tl.store(q + places, unit(tl.load(source, inside, 0.0), 1), inside)
        tl.store(k + places, unit(tl.load(source + KEY_HEADS * KEY_DIM, inside, 0.0), 1), inside)


@kernel()
def solve_chunks(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    sums: tl.tensor,
    solved: tl.tensor,
    scores: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """All that needs no state: G, (I + A)⁻¹ β, and the decayed Q Kᵀ. An entry is a first token, a count."""
    entry, head, lanes = chunks + 2 * tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    tokens, live = tl.load(entry).to(tl.int64) + lanes, lanes < tl.load(entry + 1)
    i, j, keys = lanes[:, None], lanes[None, :], tl.arange(0, TILE_KEY)[None, :]
    places = (tokens[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + keys
    queries = tl.load(q + places, live[:, None] & (keys < KEY_DIM), 0.0)
    own_keys = tl.load(k + places, live[:, None] & (keys < KEY_DIM), 0.0)
    running = tl.cumsum(tl.load(g + tokens * HEADS + head, live, 0.0), 0)
    rates = tl.load(beta + tokens * HEADS + head, live, 0.0)
    decays = tl.exp(tl.where(i >= j, running[:, None] - running[None, :], float("-inf")))
    cells = (tokens[:, None] * HEADS + head) * CHUNK + j
    tl.store(sums + tokens * HEADS + head, running, live)
    tl.store(
        scores + cells, tl.dot(queries, tl.trans(own_keys), input_precision="ieee") * decays, live[:, None]
    )
    lower = tl.dot(own_keys, tl.trans(own_keys), input_precision="ieee") * decays * rates[:, None]
    # The inverses of the diagonal blocks of one size give those of twice the size. A power series would
    # take as many products, and would cancel badly where keys repeat.
    inverse, size = tl.where(i == j, 1.0, tl.where((i > j) & (i // 2 == j // 2), -lower, 0.0)), 2
    while size < CHUNK:
        corners = tl.where((i > j) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
        size *= 2
    tl.store(solved + cells, inverse * rates[None, :], live[:, None])


@kernel()
def scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sums: tl.tensor,
    solved: tl.tensor,
    scores: tl.tensor,
    bounds: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE_KEY: tl.constexpr,
    STRIP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Carry a strip of one head's state through the chunks of one piece."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    piece, head, lanes, keys = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, TILE_KEY)
    dims, end = tl.program_id(2) * STRIP + tl.arange(0, STRIP)[None, :], tl.load(bounds + piece + 1)
    cells = ((piece.to(tl.int64) * HEADS + head) * KEY_DIM + keys[:, None]) * DIM + dims
    state = tl.load(before + cells, (keys < KEY_DIM)[:, None] & (dims < DIM), 0.0)
    for start in range(tl.load(bounds + piece), end, CHUNK):
        tokens = (start + lanes).to(tl.int64)
        live, heads = (tokens < end)[:, None], (tokens * HEADS + head)[:, None]
        places = (tokens[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + keys[None, :]
        queries = tl.load(q + places, live & (keys < KEY_DIM)[None, :], 0.0)
        own_keys = tl.load(k + places, live & (keys < KEY_DIM)[None, :], 0.0)
        values = tl.load(v + heads * DIM + dims, live & (dims < DIM), 0.0).to(tl.float32)
        last = tl.load(sums + (tl.minimum(start + CHUNK, end).to(tl.int64) - 1) * HEADS + head)
        running, narrow = tl.load(sums + heads, live, 0.0), state.to(DTYPE)
        errors = values - tl.exp(running) * tl.dot(own_keys, narrow, input_precision="ieee")
        inverse = tl.load(solved + heads * CHUNK + lanes[None, :], live, 0.0)
        changes = tl.dot(inverse, errors.to(DTYPE), input_precision="ieee")
        y = tl.exp(running) * tl.dot(queries, narrow, input_precision="ieee")
        own_scores = tl.load(scores + heads * CHUNK + lanes[None, :], live, 0.0)
        y = tl.dot(own_scores, changes.to(DTYPE), y, input_precision="ieee")
        tl.store(out + heads * DIM + dims, y * KEY_DIM**-0.5, live & (dims < DIM))
        decayed = (changes * tl.exp(last - running)).to(DTYPE)
        state = tl.dot(tl.trans(own_keys), decayed, state * tl.exp(last), input_precision="ieee")
    tl.store(after + cells, state, (keys < KEY_DIM)[:, None] & (dims < DIM))


@kernel("count")
def gate_heads(
    y: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Scatter rms_norm(y) · silu(z) to `rows`."""
    tokens, head = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64), tl.program_id(1)
    dims, row = tl.arange(0, TILE_DIM)[None, :], tl.load(rows + tokens, tokens < count, 0).to(tl.int64)
    inside = (tokens < count) & (dims < DIM)
    values = tl.load(y + (tokens * HEADS + head) * DIM + dims, inside, 0.0).to(tl.float32)
    z = tl.load(x + row * (CHANNELS + HEADS * (DIM + 2)) + CHANNELS + head * DIM + dims, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps) * tl.load(
        gain + dims, dims < DIM, 0.0
    )
    tl.store(out + (row * HEADS + head) * DIM + dims, values * silu(z.to(tl.float32)), inside)
