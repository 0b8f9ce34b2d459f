"""The installed FlashInfer's own Python, with its compiled modules replaced by plain torch."""

import ast
import contextlib
import functools
import inspect
import math
from types import SimpleNamespace
from unittest import mock

import flashinfer
import pytest
import torch
from flashinfer.fused_moe import convert_to_block_layout, core
from flashinfer.gemm import gemm_base

from ninelives.gpu.worker import setup
from ninelives.kernels.flashinfer.backend import FlashinferKernels
from ninelives.kernels.reference import ReferenceKernels
from ninelives.selfcheck.batches import Span
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.trials import Trials
from ninelives.specs import limits
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker import taping
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.interpreted import chip_of, true_floats
from tests.kernels.triton.test_attention_options import Pools
from tests.support.parity import Trial, pools
from tests.support.parity.weights import weight

CPU = torch.device("cpu")


@torch.library.custom_op("standin::attend", mutates_args=["out"])
def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tables: list[torch.Tensor],
    scale: float,
    soft_cap: float,
    window_left: int,
    out: torch.Tensor,
) -> None:
    """One launch, as a graph sees it: the tables are read when it runs.

    As fa2 does, it loads the keys from the window of a row's first token on.
    """
    queries, bounds, pages, last = (table.tolist() for table in tables)
    for row, tail in enumerate(last):
        assert 1 <= tail <= k.shape[1]
        own = pages[bounds[row] : bounds[row + 1]]
        length, rows = (len(own) - 1) * k.shape[1] + tail, slice(*queries[row : row + 2])
        reach = length if window_left < 0 else window_left
        first = max(length - len(q[rows]) - reach, 0)
        keys, values = (
            pool.float()[own].flatten(0, 1)[first:length].repeat_interleave(q.shape[1] // k.shape[2], 1)
            for pool in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), keys) * scale
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        ages = torch.arange(length - len(q[rows]), length)[:, None] - torch.arange(first, length)
        probs = scores.masked_fill((ages < 0) | (ages > reach), -math.inf).softmax(2)
        out[rows] = torch.einsum("hqk,khd->qhd", probs, values)


@functools.cache
def place_of(name):
    """Find an argument's place in the signature of FlashInfer's own `paged_run`."""
    source = ast.parse(inspect.getsource(flashinfer.prefill))
    (module,) = (one for one in source.body if getattr(one, "name", "") == "get_batch_prefill_module")
    (function,) = (one for one in module.body if getattr(one, "name", "") == "paged_run")
    return [one.arg for one in function.args.args].index(name)


def paged_run(floats, ints, plan, q, k, v, *rest):
    *tables, out, _, mask_mode, layout = rest[:8]
    assert (mask_mode, layout) == (
        flashinfer.utils.MaskMode.CAUSAL.value,
        flashinfer.utils.TensorLayout.NHD.value,
    )
    assert all(table.dtype == torch.int32 for table in tables)
    given, names = (floats, ints, plan, q, k, v, *rest), ("sm_scale", "logits_soft_cap", "window_left")
    attend(q, k, v, tables, *(given[place_of(name)] for name in names), out)


def mix(x, chosen, weights, up_gate, down, first, out):
    assert (chosen.dtype, weights.dtype) == (torch.int32, torch.float32)
    total = torch.zeros(out.shape)
    for expert in range(len(down)):
        rows, ranks = torch.where(chosen == first + expert)
        up, gate = (x[rows].float() @ up_gate[expert].float().T).chunk(2, 1)
        total[rows] += weights[rows, ranks, None] * (
            torch.nn.functional.silu(gate) * up @ down[expert].float().T
        )
    return [out.copy_(total)]


def cutlass(out, x, chosen, weights, up_gate, _, down, *rest, **options):
    size, rank = rest[13:15]
    assert int(chosen.min()) >= 0 and int(chosen.max()) < size * len(down)
    return mix(x, chosen, weights, up_gate, down, rank * len(down), out)


def unshuffled(blocks, is_gated):
    """Undo the layout that the docstring of `trtllm_bf16_routed_moe` asks for."""
    assert blocks.shape[3] == 64
    rows = blocks.permute(0, 2, 1, 3).flatten(2)
    order = torch.arange(rows.shape[1])[:, None]
    order = flashinfer.shuffle_matrix_a(
        flashinfer.reorder_rows_for_gated_act_gemm(order) if is_gated else order, 128
    )
    return rows[:, order[:, 0].argsort()]


def trtllm(mode, _, __, chosen, weights, x, up_gate, down, *rest, **options):
    count, per_token, width, first, held = (rest[at] for at in (1, 2, 5, 6, 7))
    assert width % 128 == 0, "as its launcher checks"
    assert (per_token, held, 2 * width) == (chosen.shape[1], len(down), up_gate.shape[2]) and int(
        chosen.max()
    ) < count
    return mix(x, chosen, weights, unshuffled(up_gate, True), unshuffled(down, False), first, rest[-1])


def groupwise(workspace, a, b, a_scale, b_scale, out, *layout):
    assert layout[:4] == (1, 128, 128, "K") and len(a) % 4 == 0
    assert all(one.is_contiguous() for one in (a, b, a_scale, b_scale))
    weights = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    out.copy_((a.float() * a_scale.repeat_interleave(128, 1)) @ weights.T)


@contextlib.contextmanager
def compiled_parts():
    """Yield what would have been compiled, as mocks that count their calls."""
    empty = torch.empty
    parts = SimpleNamespace(
        plan=mock.Mock(return_value=[0]),
        paged_run=mock.Mock(side_effect=paged_run),
        cutlass_fused_moe=mock.Mock(side_effect=cutlass),
        trtllm_bf16_moe=mock.Mock(side_effect=trtllm),
        gemm_fp8_nt_groupwise=mock.Mock(side_effect=groupwise),
    )
    with (
        mock.patch.multiple(
            torch.cuda, device=mock.MagicMock(), Event=mock.Mock(), current_stream=mock.Mock()
        ),
        mock.patch.object(torch, "empty", lambda *args, pin_memory=False, **options: empty(*args, **options)),
        mock.patch.object(flashinfer.prefill, "get_batch_prefill_module", return_value=parts),
        mock.patch.object(core, "get_cutlass_fused_moe_module", return_value=parts),
        mock.patch.object(core, "get_trtllm_moe_sm100_module", return_value=parts),
        mock.patch.object(core, "get_compute_capability", return_value=(9, 0)),
        mock.patch.object(flashinfer.utils, "get_compute_capability", return_value=(10, 0)),
        mock.patch.multiple(
            gemm_base,
            get_gemm_sm100_module=lambda: parts,
            is_sm100a_supported=lambda device: True,
            is_sm12x_supported=lambda device: False,
            _get_stream_cache_buf=mock.Mock(),
        ),
        mock.patch.object(core, "device_support_pdl", return_value=False),
        mock.patch("ninelives.kernels.triton.backend._check"),  # no Triton kernel runs in bfloat16 here
    ):
        yield parts


def open_flashinfer(dtype, capability, is_named=True):
    return FlashinferKernels(dtype, CPU, DeviceSpec(is_named=is_named), chip=chip_of(capability))


def check_operation(folder, operation, dtype, capability, is_named=True, **changes):
    """Run the start-up check, and return the compiled parts that served it."""
    spec = worker_spec(folder, "flashinfer", dtype=dtype, device=DeviceSpec(graph_sizes=(4,)), **changes)
    with compiled_parts() as parts, true_floats():
        check(operation, spec, open_flashinfer(dtype, capability, is_named), ReferenceKernels(dtype))
    return {name for name, part in vars(parts).items() if part.called}


def try_its_candidates(folder, dtype, capability):
    """Run the trial of each of its kernels under `auto`, and return the compiled parts that served them."""
    spec = worker_spec(folder, "flashinfer", dtype=dtype, max_step_tokens=16)
    with compiled_parts() as parts, true_floats():
        trials = Trials(spec, open_flashinfer(dtype, capability, is_named=False), ReferenceKernels(dtype))
        for candidate in trials.candidates():
            if candidate.kernel.startswith("FlashInfer"):
                trials.run(candidate)
    return {name for name, part in vars(parts).items() if part.called}


def multiply_fp8():
    trial = Trial(open_flashinfer("float16", 100, is_named=False), "float16")
    weights, x = [weight(trial, "w8a8", 128, 256) for _ in range(2)], trial.noise(5, 256)
    with compiled_parts() as parts, true_floats():
        offered = trial.kernels.linear(weights, []).candidates()
        trial.kernels.choose(one for one in offered if one.kernel.startswith("FlashInfer"))
        trial.agree("FP8", lambda k: k.linear(weights, [])(k.upload(x)))
    return parts.gemm_fp8_nt_groupwise.call_count


def check_unpadded(folder):
    with (
        mock.patch.object(limits.FusedExperts, "padded", lambda self, width: width),
        pytest.raises(AssertionError) as raised,
    ):
        check_operation(folder, "experts", "bfloat16", 100, ranks=8)
    assert raised.traceback[-1].name == convert_to_block_layout.__name__
    return str(raised.value)


def heads_that_it_refuses():
    refused = []
    for head_dim in (*limits.ATTENTION_HEAD_DIMS, 80):
        try:
            flashinfer.utils._check_head_dim(head_dim, head_dim, "fa2")
        except ValueError:
            refused.append(head_dim)
    return refused


def replay_steps(folder, method):
    """Return how many steps were replayed, and whether FlashInfer attended in any."""
    kernels = open_flashinfer("float16", 90)
    with compiled_parts() as parts, mock.patch.object(setup, "open_chosen", return_value=kernels):
        replayed = taping.replay_against_the_reference(folder, method, "flashinfer", "float16", 0.02)
    return replayed, parts.paged_run.called


def attend_in_every_way():
    """The parity cases, whose rows skip a key, have drafts and take other scales."""
    with compiled_parts() as parts:
        trial = Trial(open_flashinfer("float16", 90), "float16")
        pools.long_contexts(trial, 5, 4, 2, 64)
        pools.scaled_attention(trial, 5, 4, 2, 64)
    return parts.paged_run.call_count


def attend_with(options):
    """Return how many calls it served, and the most pages that it was given."""
    with compiled_parts() as parts, true_floats():
        trial = Trial(open_flashinfer("float16", 90), "float16")
        pools = Pools(trial, 2, 1, 64, length=50, drafts=0, **options)
        one, other = pools.pages
        pools.write(Span(0, 30, one))
        pools.attend(Span(30, 38, one), Span(0, 2, other))
        pools.attend(Span(38, 39, one), Span(2, 3, other))
    calls = parts.paged_run.call_args_list
    return len(calls), max((len(one.args[place_of("paged_kv_indices")]) for one in calls), default=0)


def attend_in_a_span():
    """Return how many calls it has served after a step with a span, and after one without."""
    with compiled_parts() as parts:
        trial = Trial(open_flashinfer("float16", 90), "float16")
        pools = Pools(trial, 2, 1, 64, length=20, drafts=0, window=7, is_bidirectional=True)
        pools.visible_ends = [0, 5, 5, 5, 5, 0]
        pools.attend(Span(0, 6, pools.pages[0]))
        before, pools.visible_ends = parts.paged_run.call_count, None
        pools.attend(Span(6, 9, pools.pages[0]))
    return before, parts.paged_run.call_count
