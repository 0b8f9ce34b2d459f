"""The logprobs that a trainer reads: those of each mode, and their equality with a rescoring."""

import asyncio

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.engines import open_engine
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 25))


@pytest.mark.parametrize(
    ("mode", "kernels"),
    [("processed_logprobs", "cpu"), ("raw_logits", "cpu"), ("processed_logits", "reference")],
)
async def test_each_mode_gives_what_transformers_computes(tiny, mode, kernels):
    options = {"temperature": 0.6, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.4, "seed": 3}
    async with open_engine(tiny, logprobs_mode=mode, kernels=kernels) as engine:
        result = await engine.generate(PROMPT, max_tokens=8, logprobs=6, prompt_logprobs=0, **options)
    log = torch.tensor([PROMPT + result.token_ids])
    raw = AutoModelForCausalLM.from_pretrained(tiny)(log).logits[0].detach()
    steps = [RepetitionPenaltyLogitsProcessor(1.4), TemperatureLogitsWarper(0.6), TopKLogitsWarper(4)]
    process = LogitsProcessorList([*steps, TopPLogitsWarper(0.9)] if "processed" in mode else [])

    def scores(logits):
        return logits if "logits" in mode else logits.log_softmax(-1)

    for position, entry in enumerate(result.logprobs, len(PROMPT)):
        expected = scores(process(log[:, :position], raw[None, position - 1].clone())[0])
        top = expected.topk(min(6, int(expected.isfinite().sum())))
        assert entry.logprob == pytest.approx(float(expected[entry.token_id]), abs=1e-4)
        assert [one.token_id for one in entry.top] == top.indices.tolist()
        assert [one.logprob for one in entry.top] == pytest.approx(top.values.tolist(), abs=1e-4)
    expected = scores(raw)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert [entry.logprob for entry in result.prompt_logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype", "flags"),
    [
        ("llama", "bfloat16", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        ("qwen3_5_moe", "float32", {}),
    ],
)
async def test_a_rollouts_logprobs_equal_its_rescoring_bit_for_bit(tmp_path, kind, dtype, flags):
    """The rollouts share batches and a prefix, and are preempted. Each is rescored alone, in chunks."""
    sizes = {"num_gpu_blocks_override": 16, "max_model_len": 128, "max_num_batched_tokens": 24}
    async with open_engine(
        write_tiny(tmp_path, kind, dtype=dtype), kernels="cpu", **sizes, **flags
    ) as engine:
        rollouts = await asyncio.gather(
            *(
                engine.generate(PROMPT + [30] * seed, max_tokens=60, logprobs=0, seed=seed, ignore_eos=True)
                for seed in range(6)
            )
        )
        assert engine.status().replicas[0].preemptions
        for rollout in rollouts:
            log = rollout.prompt_token_ids + rollout.token_ids
            rescored = (await engine.generate(log, max_tokens=0, prompt_logprobs=0)).prompt_logprobs
            assert [one.logprob for one in rescored[-60:]] == [one.logprob for one in rollout.logprobs]
