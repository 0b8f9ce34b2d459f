"""transformers on the same shapes, in bfloat16: its FP8 kernels would have to be downloaded."""

import statistics
from functools import partial
from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.gpu_check import models
from benchmarks.gpu_check.machine import device_of, now
from benchmarks.gpu_check.options import Checks, Figures, Options, Skipped

STEPS = 12


def checks(options: Options) -> Checks:
    return {name: partial(_time, name, options) for name in (models.DENSE, models.HYBRID)}


def _time(name: str, options: Options) -> Figures:
    device, rates = device_of(options), {}
    torch.cuda.empty_cache()
    try:
        with device:  # the weights are drawn there
            config = AutoConfig.for_model(**models.config(name, options.is_tiny))
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for rows in models.reached_batches(name, options):
            rates[str(rows)] = round(rows / _step_s(model, rows, device), 1)
    except torch.OutOfMemoryError:
        if not rates:
            raise Skipped("in bfloat16 it does not fit this GPU") from None
    return {"tokens_per_s": rates}


@torch.inference_mode()
def _step_s(model: PreTrainedModel, rows: int, device: torch.device) -> float:
    tokens = torch.randint(model.config.vocab_size, (rows, models.PROMPT_TOKENS), device=device)
    cache, moments = None, []
    for _ in range(STEPS):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits[:, -1].argmax(1, keepdim=True), output.past_key_values
        moments.append(now(device))
    return statistics.median(after - before for before, after in pairwise(moments))
