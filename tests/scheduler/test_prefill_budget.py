import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ninelives.config import files
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.core.epoch import ActorClasses, Epoch
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job, Submit
from ninelives.messages.scheduling import MIN_CHUNK, PrefillBudget
from ninelives.messages.steps import Plan, Sampling
from ninelives.models.manifest import manifest
from ninelives.scheduler import prefill_budget
from ninelives.scheduler.prefill_budget import default_prefill_budget
from tests.support.tiny import write_tiny


def deploy(folder, **flags):
    settings = EngineSettings(kernels="cpu", **flags)
    spec, _ = files.read_model(folder, settings)
    return resolve("tiny", folder, spec, settings, Memory(64 * GIB, 64 * GIB))


@given(
    st.integers(1, 10**6), st.integers(1, 999), st.integers(0, 9), st.integers(0, 999), st.integers(1, 999)
)
def test_a_chunk_ends_with_the_token_that_spends_the_prefill_budget(
    flops_left, per_token, per_context, start, count
):
    def cost(end):
        return sum(per_token + per_context * (position + 0.5) for position in range(start, end))

    end, rest = PrefillBudget(flops_left, per_token, per_context).take(start, start + count)
    assert rest.flops_left == flops_left - cost(end)
    assert start + min(count, MIN_CHUNK) <= end <= start + count
    assert rest.is_spent or end == start + count
    assert cost(end - 1) <= flops_left or end <= start + MIN_CHUNK


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5", "qwen3_5_moe"])
def test_a_token_costs_two_flops_for_each_weight_that_it_meets(kind, tmp_path):
    deployment = deploy(write_tiny(tmp_path, kind))
    model, weights = deployment.worker.model, 0
    for tensor in manifest(model):
        if tensor.role == "matrix" and ".layers." in tensor.name and not tensor.name.startswith("mtp."):
            share = model.experts.per_token / model.experts.count if ".experts." in tensor.name else 1
            weights += share * tensor.copies * math.prod(tensor.shape)
    # The routers and the gates of recurrent layers are too narrow to count.
    assert 0.93 * 2 * weights < default_prefill_budget(deployment, 1).per_token <= 2 * weights


def test_a_core_holds_a_large_models_prompts_to_the_prefill_budget(tiny, monkeypatch):
    monkeypatch.setattr(prefill_budget, "THREAD_FLOPS", 1.0)  # as if the model were huge
    epoch = Epoch(1, deploy(tiny), 256, ActorClasses())
    jobs = [
        Job(number, 0, PromptKey((number,) * n), n, n + 9, n, Sampling()) for number, n in ((1, 5), (2, 400))
    ]
    plans = [one for one in epoch.mailbox.exchange(Submit(jobs)) if isinstance(one, Plan)]
    assert [[row.end - row.start for row in plan.rows] for plan in plans] == [[5, 251], [1, MIN_CHUNK]]


def test_it_follows_the_threads_and_gives_way_to_the_users_flags(tiny):
    deployment = deploy(tiny)
    assert (
        default_prefill_budget(deployment, 6).flops_left
        == 6 * default_prefill_budget(deployment, 1).flops_left
    )
    shared = replace(deployment, worker=replace(deployment.worker, neighbours=3))
    assert default_prefill_budget(shared, 6) == default_prefill_budget(deployment, 2)
    assert default_prefill_budget(deploy(tiny, max_num_batched_tokens=256), 2) is None
    assert default_prefill_budget(deploy(tiny, enable_chunked_prefill=False), 2) is None
