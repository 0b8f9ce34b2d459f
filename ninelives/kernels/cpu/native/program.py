"""Runs a list of instructions on several threads, with no thread that the others depend on.

Each thread has a contiguous share of an instruction's tasks, so that it reads memory in one stream. It
claims them one by one, then claims from the others' shares. It moves on when every task is done, whoever
did them: a thread that has lost its core delays only the one task in its hands.
"""

from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.native import (
    attention,
    batch,
    checksums,
    encoder_attention,
    encoder_rows,
    input_codes,
    lora,
    matmul,
    packing,
    recurrence,
    routing,
    rowwise,
    sampling,
)
from ninelives.kernels.cpu.native.language import acquire, fetch_add, ints, kernel, sleep_us, yield_core

_SPINS = 30_000  # tens of microseconds, about one task of a decode step
_YIELDS = 300
_NAP_US = 50


@kernel
def _perform(operation: int, arguments: int, task: int, scratch: int) -> None:
    if operation == encoding.MATMUL:
        matmul.matmul(arguments, task, scratch)
    elif operation == encoding.QUANTISE_ROWS:
        input_codes.quantise(arguments, task, scratch)
    elif operation == encoding.LORA_SHRINK:
        lora.shrink(arguments, task, scratch)
    elif operation == encoding.LORA_EXPAND:
        lora.expand(arguments, task, scratch)
    elif operation == encoding.NARROW:
        rowwise.narrow(arguments, task, scratch)
    elif operation == encoding.PACK:
        packing.pack(arguments, task, scratch)
    elif operation == encoding.QUANTISE:
        packing.quantise(arguments, task, scratch)
    elif operation == encoding.PACK_INT16:
        packing.pack_int16(arguments, task, scratch)
    elif operation == encoding.LOOKUP:
        packing.lookup(arguments, task, scratch)
    elif operation == encoding.RMS_NORM:
        rowwise.rms_norm(arguments, task, scratch)
    elif operation == encoding.ROPE:
        rowwise.rope(arguments, task, scratch)
    elif operation == encoding.TAKE:
        rowwise.take(arguments, task, scratch)
    elif operation == encoding.PUT:
        rowwise.put(arguments, task, scratch)
    elif operation == encoding.FINITE:
        batch.flag_non_finite(arguments, task, scratch)
    elif operation == encoding.GATHER:
        rowwise.gather(arguments, task, scratch)
    elif operation == encoding.IDS:
        rowwise.ids(arguments, task, scratch)
    elif operation == encoding.PREPARE:
        batch.prepare(arguments, task, scratch)
    elif operation == encoding.ACCEPT:
        batch.accept(arguments, task, scratch)
    elif operation == encoding.APPEND_DRAFTS:
        batch.append_drafts(arguments, task, scratch)
    elif operation == encoding.MATCH_NGRAMS:
        batch.match_ngrams(arguments, task, scratch)
    elif operation == encoding.KEEP_DRAFTS:
        recurrence.keep_drafts(arguments, task, scratch)
    elif operation == encoding.STORE_KV:
        attention.store_kv(arguments, task, scratch)
    elif operation == encoding.ATTEND:
        attention.attend(arguments, task, scratch)
    elif operation == encoding.ENCODER_STORE:
        encoder_attention.store_kv(arguments, task, scratch)
    elif operation == encoding.ENCODER_ATTEND:
        encoder_attention.attend(arguments, task, scratch)
    elif operation == encoding.LAYER_NORM:
        encoder_rows.layer_norm(arguments, task, scratch)
    elif operation == encoding.GELU:
        encoder_rows.gelu(arguments, task, scratch)
    elif operation == encoding.CLAMP:
        encoder_rows.clamp(arguments, task, scratch)
    elif operation == encoding.MEAN_ROWS:
        encoder_rows.mean_rows(arguments, task, scratch)
    elif operation == encoding.SAMPLE:
        sampling.sample(arguments, task, scratch)
    elif operation == encoding.SCORE:
        sampling.score(arguments, task, scratch)
    elif operation == encoding.HEAD_NORM:
        rowwise.head_norm(arguments, task, scratch)
    elif operation == encoding.GATE:
        rowwise.gate(arguments, task, scratch)
    elif operation == encoding.ACTIVATE:
        rowwise.activate(arguments, task, scratch)
    elif operation == encoding.SCALE:
        rowwise.scale(arguments, task, scratch)
    elif operation == encoding.SOFT_CAP:
        rowwise.soft_cap(arguments, task, scratch)
    elif operation == encoding.COLUMNS:
        rowwise.columns(arguments, task, scratch)
    elif operation == encoding.CONVOLVE:
        recurrence.convolve(arguments, task, scratch)
    elif operation == encoding.DELTA:
        recurrence.delta(arguments, task, scratch)
    elif operation == encoding.ROUTE:
        routing.route(arguments, task, scratch)
    elif operation == encoding.GROUP:
        routing.group(arguments, task, scratch)
    elif operation == encoding.COMBINE:
        routing.combine(arguments, task, scratch)
    elif operation == encoding.WRITE_CHECKSUMS:
        checksums.write_checksums(arguments, task, scratch)
    elif operation == encoding.READ_LABELS:
        checksums.read_labels(arguments, task, scratch)
    elif operation == encoding.HASH:
        checksums.hash_part(arguments, task, scratch)


@kernel
def _await(done: int, tasks: int) -> None:
    """Spin briefly, then offer the core, then leave it: the missing task's thread may need it."""
    tries = 0
    while acquire(done) < tasks:
        tries += 1
        if tries > _SPINS + _YIELDS:
            sleep_us(_NAP_US)
        elif tries > _SPINS:
            yield_core()


@kernel
def _boundary(tasks: int, share: int, threads: int) -> int:
    return (tasks * share + threads - 1) // threads


@kernel
def _work_through(instruction: int, claims: int, first: int, last: int, scratch: int) -> int:
    """Perform tasks of one share until none is left, and return how many."""
    finished, task = 0, first + fetch_add(claims, 1)
    while task < last:
        _perform(ints(instruction)[0], instruction + 16, task, scratch)
        finished, task = finished + 1, first + fetch_add(claims, 1)
    return finished


def run(
    program: int, count: int, counters: int, stride: int, threads: int, thread: int, scratch: int
) -> None:
    """`counters` has a row of claims for each thread's share, then a row of finished tasks."""
    for index in range(count):
        instruction = program + 8 * index * encoding.INSTRUCTION_WORDS
        tasks = ints(instruction)[1]
        done = counters + 8 * (threads * stride + index)
        for turn in range(threads):
            if acquire(done) == tasks:
                break
            share = (thread + turn) % threads
            first, last = _boundary(tasks, share, threads), _boundary(tasks, share + 1, threads)
            claims = counters + 8 * (share * stride + index)
            if acquire(claims) < last - first:
                fetch_add(done, _work_through(instruction, claims, first, last, scratch))
        _await(done, tasks)
