"""What runs under Triton's interpreter, in the process of the `interpret` fixture."""

import contextlib
import inspect
import math
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from ninelives.errors import InvariantError
from ninelives.kernels.interface import CacheShape, Span
from ninelives.kernels.triton import prefill, state_pool
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip, Device
from ninelives.kernels.triton.staging import Padding
from tests.support.parity import CASES, Trial
from tests.support.parity.pools import Caches, States, count_rows, in_slot, tentative

CPU = torch.device("cpu")


def open_trial(dtype="float32"):
    return Trial(TritonKernels(dtype, CPU, chip=Chip.of(CPU)), dtype)


@contextlib.contextmanager
def true_bfloat16():
    """The interpreter holds bfloat16 as its bits, computes on them as integers, and truncates to it."""
    cast, binary, dot = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.binary_op,
        InterpreterBuilder.create_dot,
    )

    def wide(one):
        if one.dtype.scalar != tl.bfloat16:
            return one
        return TensorHandle((one.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(one):
        return TensorHandle(torch.tensor(one.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def convert(self, one, to, *_):
        return narrow(wide(one)) if to.scalar == tl.bfloat16 else cast(self, wide(one), to)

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


def run_case(name, dtype):
    with true_bfloat16() if dtype == "bfloat16" else contextlib.nullcontext():
        CASES[name](open_trial(dtype))


def run_case_with_a_dropped_store(name):
    with mock.patch.object(InterpreterBuilder, "create_masked_store"):
        run_case(name, "float32")


def open_backend(dtype):
    TritonKernels(dtype, CPU)


def staged_parts(closure):
    """What a graph would bake in: each launch's kernel, grid and scalars, and the memory that it names."""
    launches = []

    def record(function, grid):
        return lambda *args, **options: launches.append((function.__name__, grid, options, args))

    with mock.patch.object(InterpretedFunction, "__getitem__", record):
        closure()
    return launches


def check_same_launches(kernels, captured, staged):
    statics = {one.data_ptr() for some in kernels.stager._statics.values() for one in some}

    def baked(arg):
        if not isinstance(arg, torch.Tensor):
            return arg
        return arg.data_ptr() if arg.untyped_storage().data_ptr() in statics else arg.shape

    one, other = (
        [(*rest, *map(baked, args)) for *rest, args in staged_parts(each)] for each in (captured, staged)
    )
    assert one == other != []


class Replay:
    """Keeps the pass of an empty step, as a graph does, and runs that one after staging each later step."""

    def __init__(self, trial, padding, width, stage):
        self.trial, self.padding, self.width, self.stage = trial, padding, width, stage
        self.captured = self.staged([], np.empty((0, width), np.float32))
        self.captured()

    def staged(self, spans, x):
        kernels = self.trial.kernels
        with kernels.stager.padded(self.padding):
            held, forward = kernels.stager.hold("rows", kernels.upload(x)), self.stage(kernels, spans)
        return lambda: forward(held.clone())

    def step(self, spans):
        trial, x = self.trial, self.trial.noise(count_rows(spans), self.width)
        with trial.poisoned():
            check_same_launches(trial.kernels, self.captured, self.staged(spans, x))
            ours = trial.kernels.download(self.captured())
        assert len(ours) == self.padding.tokens and not ours[len(x) :].any()
        expected = self.stage(trial.reference, spans)(trial.reference.upload(x))
        trial.close("a replay", ours[: len(x)], expected.numpy())


def replay_attention(span_tokens):
    trial = open_trial()
    caches = Caches(trial, 5, 12, 1, 6)
    (one, other), pool = caches.pages, caches.of[trial.kernels].pool

    def stage(kernels, spans):
        angles = np.array([[at, at / 9] for span in spans for at in range(span.start, span.end)], np.float32)
        rotate = kernels.rope(np.cos(angles).reshape(-1, 2), np.sin(angles).reshape(-1, 2), 13, 6)
        attend = caches.of[kernels].attention(spans)
        return lambda x: attend(1, rotate(x))

    caches.write([Span(0, 140, one)])
    before = pool.clone()
    replay = Replay(
        trial,
        Padding(tokens=2 * span_tokens, spans=3, span_tokens=span_tokens, length=150),
        caches.width,
        stage,
    )
    assert torch.equal(pool, before)
    replay.step([Span(0, 1, other), Span(140, 140 + span_tokens, one)])
    before = pool.clone()
    replay.step([Span(1, 2, other)])
    assert (pool != before).any(5).sum() == 2  # one key and one value
    with pytest.raises(InvariantError):
        replay.step([Span(150, 151, one)])


def replay_recurrence():
    trial = open_trial()
    states = States(trial, 1, 2, 5, 9, 4)
    pool = states.of[trial.kernels]

    def stage(kernels, spans):
        recur = states.of[kernels].recurrence(spans)
        return lambda x: sum(recur(at, one, x.clone()) for at, one in enumerate(states.weights[kernels]))

    states.recur([in_slot(0, 2, 0)])
    before = [pool.matrices.clone(), pool.windows.clone()]
    replay = Replay(trial, Padding(tokens=8, spans=3, span_tokens=5, length=99), states.width, stage)
    replay.step([tentative(2, 7, 0)])
    assert all(map(torch.equal, before, (pool.matrices, pool.windows)))
    states.commit([in_slot(2, 5, 0, (4, 3))])
    replay.step([in_slot(0, 3, 1, (2, 4)), tentative(5, 7, 0), tentative(4, 7, 3)])
    states.commit([in_slot(5, 5, 0), in_slot(4, 7, 3)])
    with pytest.raises(InvariantError):
        pool.commit([in_slot(5, 8, 0), in_slot(4, 7, 3)])
    replay.step([in_slot(0, 1, slot) for slot in (0, 1, 3)])
    replay.step([in_slot(0, 1, 4)])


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
    for start, end in ((0, 20), (20, 21)):
        x = torch.from_numpy(trial.noise(end - start, 128))
        ours = cache.attention([Span(start, end, far + np.arange(2))])(0, x)
        trial.close(
            "attention", ours.float().numpy(), near.attention([Span(start, end, np.arange(2))])(0, x).numpy()
        )
    assert cache.pool[0, far].any()


def reach_far_slots():
    trial, far = open_trial(), 2**31 // 12 + 1
    states = States(trial, 1, 1, 2, 3, 2)
    with mock.patch.object(Device, "zeros", untouched):
        pool = trial.kernels.state_pool(states.of[trial.kernels].shape, far + 2, "float32")
    assert min(pool.matrices[far].storage_offset(), pool.windows[far].storage_offset()) > 2**31
    for steps in ([(0, 3, 0, (2, 1))], [(2, 70, 1), (3, 4, 0)], [(70, 71, 1)]):
        near = [in_slot(*step) for step in steps]
        spans = [replace(s, slot=far + s.slot, saves=[(at, far + to) for at, to in s.saves]) for s in near]
        x = torch.from_numpy(trial.noise(count_rows(near), states.width))
        ours = pool.recurrence(spans)(1, states.weights[trial.kernels][1], x)
        expected = states.of[trial.reference].recurrence(near)(1, states.weights[trial.reference][1], x)
        trial.close("recurrence", ours.float().numpy(), expected.numpy())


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
