"""What runs under Triton's interpreter, in the process of the `interpret` fixture."""

import contextlib
import inspect
import math
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ninelives.kernels.buffers import row_table
from ninelives.kernels.draw import SamplingRow
from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.triton import prefill, state_pool
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip, Device
from ninelives.kernels.triton.staging import Stager
from ninelives.selfcheck.batches import Span, graph_shape
from tests.kernels.triton.tape import capture
from tests.support.parity import CASES, Trial
from tests.support.parity.pools import Caches, States, count_rows, drafted, in_slot, picks_accepting
from tests.support.parity.trial import open_batches

CPU = torch.device("cpu")


NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def chip_of(capability):
    return replace(Chip.of(CPU), capability=capability)


def open_trial(dtype="float32", capability=0, spec=None):
    return Trial(TritonKernels(dtype, CPU, spec, chip=chip_of(capability)), dtype)


@contextlib.contextmanager
def true_floats():
    """The interpreter computes on bfloat16's bits as integers, and rounds badly to it and to FP8."""
    cast, binary, dot = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.binary_op,
        InterpreterBuilder.create_dot,
    )

    def wide(one):
        if one.dtype.scalar not in NARROW:
            return one
        return TensorHandle(
            torch.tensor(one.data).view(NARROW[one.dtype.scalar][0]).float().numpy(), tl.float32
        )

    def narrow(one, to=tl.bfloat16):
        dtype, bits = NARROW[to]
        return TensorHandle(torch.tensor(one.data).to(dtype).view(bits).numpy(), to)

    def convert(self, one, to, *_):
        return narrow(wide(one), to.scalar) if to.scalar in NARROW else cast(self, wide(one), to)

    def combine(self, left, right, op):
        result = binary(self, wide(left), wide(right), op)
        return narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    with mock.patch.multiple(
        InterpreterBuilder,
        cast_impl=convert,
        create_fp_to_fp=convert,
        binary_op=combine,
        create_dot=lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest),
        get_bf16=lambda self, value: narrow(self.get_fp32(value)),
        create=True,
    ):
        yield


def run_case(name, dtype, capability=0):
    with true_floats() if dtype == "bfloat16" or capability else contextlib.nullcontext():
        CASES[name](open_trial(dtype, capability))


def run_case_with_a_dropped_store(name):
    with mock.patch.object(InterpreterBuilder, "create_masked_store"):
        run_case(name, "float32")


def open_backend(dtype):
    TritonKernels(dtype, CPU)


class Replay:
    """Captures the pass of an empty step, as a graph does, and replays that one for each later step."""

    def __init__(self, pools, rows, longest, work):
        trial, kernels = pools.trial, pools.trial.kernels
        self.pools, self.work = pools, work
        self.shape = graph_shape(rows, longest - 1)
        self.x = kernels.upload(np.zeros((self.shape.tokens, pools.width), np.float32))
        batch = pools.batches[kernels].buffers.fill(self.shape, row_table([]))
        pools.of[kernels].plan(batch)
        with trial.kernels.guard():
            self.replay = capture(
                lambda: kernels.prepare(batch) or kernels.as_tensor(work(kernels, batch, self.x.clone()))
            )

    def step(self, spans, accepted=()):
        trial, count = self.pools.trial, count_rows(spans)
        x = trial.noise(count, self.pools.width)

        def run(kernels):
            is_ours = kernels is trial.kernels
            batch = self.pools.batches[kernels].make(spans, self.shape if is_ours else None)
            self.pools.of[kernels].plan(batch)
            kernels.write(batch.outputs.sampled, picks_accepting(spans, accepted or [0] * len(spans)))
            if not is_ours:
                return kernels.download(self.work(kernels, batch, kernels.upload(x)))
            kernels.write(self.x, x)
            return kernels.download(self.replay())

        ours, expected = trial.both(run)
        assert len(ours) == self.shape.tokens and not ours[count:].any()
        trial.close("a replay", ours[:count], expected)


def replay_attention(longest):
    trial = open_trial()
    caches = Caches(trial, 5, 12, 1, 6)
    (one, other), pool = caches.pages, caches.of[trial.kernels].pool
    angles = np.outer(np.arange(150), [1, 1 / 9]).astype(np.float32)
    tables = {k: k.send(np.hstack([np.cos(angles), np.sin(angles)])) for k in trial.backends}

    def work(kernels, batch, x):
        return caches.of[kernels].attend(
            batch, 1, kernels.rope(x, batch.positions, tables[kernels], 13, 6), AttentionOptions(scale=0.4)
        )

    caches.write([Span(0, 140, one)])
    before = pool.clone()
    replay = Replay(caches, 3, longest, work)
    assert torch.equal(pool, before)
    replay.step([Span(0, 1, other), Span(140, 140 + longest, one, drafts=longest - 1)])
    before = pool.clone()
    replay.step([Span(1, 2, other)])
    assert (pool != before).any(5).sum() == 2  # one key and one value


def replay_recurrence():
    trial = open_trial()
    states = States(trial, 1, 2, 5, 9, 4)
    pool = states.of[trial.kernels]

    def work(kernels, batch, x):
        own = states.of[kernels]
        y = sum(own.recur(batch, at, one, x.clone()) for at, one in enumerate(states.weights[kernels]))
        kernels.accept(batch)
        own.commit(batch)
        return y

    states.recur([in_slot(0, 2, 0)])
    before = [pool.matrices.clone(), pool.windows.clone()]
    replay = Replay(states, 3, 5, work)
    assert all(map(torch.equal, before, (pool.matrices, pool.windows)))
    replay.step([drafted(2, 7, 0, (4, 3), (7, 5))], [2])
    replay.step([in_slot(0, 1, 1, (1, 4)), drafted(5, 7, 0), drafted(4, 7, 3)], [0, 0, 2])
    replay.step([in_slot(0, 1, slot) for slot in (0, 1, 3)])
    replay.step([in_slot(0, 1, 4), in_slot(0, 1, 5)])


def untouched(device, *shape, dtype=None):
    """Zeros that take memory only where they are written."""
    dtype = dtype or device.dtype
    with tempfile.TemporaryFile() as file:
        sparse = np.memmap(file, np.uint8, "w+", shape=math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(sparse).view(dtype).view(shape)


def reach_far_pages():
    trial, far = open_trial("float16"), (1 << 21) + 1
    shape = CacheShape(
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_dim=32,
        page_size=16,
        num_pages=far + 2,
        dtype="float16",
    )
    with mock.patch.object(Device, "zeros", untouched):
        cache = trial.kernels.kv_cache(shape)
    assert cache.pool[0, far].storage_offset() > 2**31
    near = trial.reference.kv_cache(replace(shape, num_pages=2))

    def attend(kernels, pool, span, x):
        pool.plan(batch := open_batches(kernels).make([span]))
        return kernels.download(pool.attend(batch, 0, kernels.upload(x), AttentionOptions(scale=0.2)))

    for start, end in ((0, 20), (20, 21)):
        x = trial.noise(end - start, 128)
        ours = attend(trial.kernels, cache, Span(start, end, [far, far + 1]), x)
        trial.close("attention", ours, attend(trial.reference, near, Span(start, end, [0, 1]), x))
    assert cache.pool[0, far].any()


def reach_far_slots():
    trial, far = open_trial(), 2**31 // 12 + 1
    states = States(trial, 1, 1, 2, 3, 2)
    with mock.patch.object(Device, "zeros", untouched):
        pool = trial.kernels.state_pool(states.of[trial.kernels].shape, far + 2, "float32")
    assert min(pool.matrices[far].storage_offset(), pool.windows[far].storage_offset()) > 2**31

    def recur(kernels, own, spans, x):
        own.plan(batch := states.batches[kernels].make(spans))
        return kernels.download(own.recur(batch, 1, states.weights[kernels][1], kernels.upload(x)))

    for steps in ([(0, 3, 0, (2, 1))], [(2, 70, 1), (3, 4, 0)], [(70, 71, 1)]):
        near = [in_slot(*step) for step in steps]
        spans = [replace(s, slot=far + s.slot, saves=[(at, far + to) for at, to in s.saves]) for s in near]
        x = trial.noise(count_rows(near), states.width)
        ours = recur(trial.kernels, pool, spans, x)
        trial.close("recurrence", ours, recur(trial.reference, states.of[trial.reference], near, x))


def reach_far_seats():
    """The last seat's log, pages, counts and bias each lie more than 2³¹ values into their arrays."""
    trial, vocab = open_trial(), 4096
    settings = SamplingRow(temperature=0, frequency=3, bias={5: 99, 6: 94.5})
    span = Span(3, 6, range(6), drafts=2, tokens=[6, 5, 6, 5, 5, 6], prompt_length=3, sampling=settings)
    shape = CacheShape(
        num_layers=1, num_heads=1, num_kv_heads=1, head_dim=4, page_size=1, num_pages=6, dtype="float32"
    )
    logits, qkv = trial.noise(3, vocab, spread=0.01), trial.noise(3, 12)

    def sparse(stager, sizes, dtype):
        return untouched(None, *sizes, dtype=getattr(torch, np.dtype(dtype).name))

    def run(kernels):
        seats = 2**31 // vocab + 2 if kernels is trial.kernels else 1
        with mock.patch.object(Stager, "zeros", sparse):
            batches = open_batches(
                kernels, seats=seats, length=vocab, page_size=1, vocab_size=vocab, drafts=2
            )
        cache = kernels.kv_cache(shape)
        cache.plan(batch := batches.make([span]))
        y = kernels.download(cache.attend(batch, 0, kernels.upload(qkv), AttentionOptions(scale=0.5)))
        kernels.sample(kernels.upload(logits), batch)
        kernels.accept(batch)
        kernels.match_ngrams(batch, 1, 2)
        held = kernels.fetch(batch.leases.tokens[-1, :9], batch.leases.token_counts[-1, :9]).wait()
        return y, [one.tolist() for one in held]

    ours, expected = trial.both(run)
    trial.close("attention", ours[0], expected[0])
    assert ours[1] == expected[1]
    assert ours[1][0][4:7] == [5, 6, 5]


def prefill_through_fla():
    """fla-core's kernels need a GPU. Its signature, its table of chunks and its own plain rule do not."""
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.utils.index import prepare_chunk_indices

    signature, calls = inspect.signature(prefill.import_fla()), []

    def rule(**given):
        bound = signature.bind(**given)
        assert not bound.arguments.get("kwargs")
        calls.append(bounds := given["cu_seqlens"])
        assert torch.equal(given["chunk_indices"], prepare_chunk_indices(bounds, 64))
        group = given["v"].shape[2] // given["k"].shape[2]
        inputs = {
            name: given[name].repeat_interleave(group if name in "qk" else 1, 2)
            for name in ("q", "k", "v", "g", "beta")
        }
        results = [
            naive_recurrent_gated_delta_rule(
                **{name: tensor[:, start:end] for name, tensor in inputs.items()},
                scale=given["scale"],
                initial_state=state[None],
                output_final_state=given["output_final_state"],
            )
            for start, end, state in zip(bounds[:-1], bounds[1:], given["initial_state"], strict=True)
        ]
        return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])

    with mock.patch.object(state_pool, "find_fla", return_value=rule):
        run_case("long spans (2, 4, 21, 37, 4)", "float32")
    assert calls
