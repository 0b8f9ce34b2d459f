"""Times the runner and transformers on the same shapes, both with made-up weights.

python benchmarks/versus_transformers.py FOLDER_WITH_CONFIG_JSON [--prompt 512] [--output 32] [--rounds 3]

The three contenders (ninelives, and transformers in bf16 and in fp32) take turns, so that a change in the
machine's load falls on all of them. Each figure is the median of the rounds, after one round of warm-up.
transformers always runs unquantised, and computes logits for the last token only, as the runner does.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count, pairwise

import torch
from runner import time_steps, worker_spec
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ninelives import machine
from ninelives.gpu.worker.startup import start

OURS = "ninelives"
Contender = Callable[[int, int, int], list[float]]  # (rows, prompt, output) to each step's seconds


def open_ours(folder: str, shapes: list[tuple[int, ...]]) -> Contender:
    spec = worker_spec(folder, shapes, kernels="cpu", dtype="bfloat16", load_format="dummy")
    (runner, _), epochs = start(spec, lambda done, total: None), count()
    return lambda *shape: time_steps(runner, spec, next(epochs), *shape)


def open_transformers(folder: str, dtype: torch.dtype) -> Contender:
    config = AutoConfig.from_pretrained(folder).get_text_config()
    return partial(time_transformers, AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


@torch.inference_mode()
def time_transformers(model: PreTrainedModel, rows: int, prompt: int, output: int) -> list[float]:
    """Time `generate` from one token to the next, through the stopping test that it calls after each."""
    tokens, moments = torch.randint(model.config.vocab_size, (rows, prompt)), [time.perf_counter()]

    def note(log: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        moments.append(time.perf_counter())
        return torch.zeros(len(log), dtype=torch.bool)

    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        min_new_tokens=output,
        max_new_tokens=output,
        pad_token_id=0,
        stopping_criteria=[note],
    )
    return [after - before for before, after in pairwise(moments)]


def compare(contenders: dict[str, Contender], shape: tuple[int, ...], rounds: int) -> dict[str, object]:
    """Time the prefill of a shape with one output token, and the decode steps of any other."""
    rows, prompt, output = shape
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            first, *later = run(*shape)
            rates[name].append(rows / statistics.median(later) if later else rows * prompt / first)
    medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
    return {
        "phase": "decode" if output > 1 else "prefill",
        "shape": "x".join(map(str, shape)),
        "tokens_per_s": {name: round(rate, 1) for name, rate in medians.items()},
        "ratio": round(medians[OURS] / max(rate for name, rate in medians.items() if name != OURS), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--rows", type=int, default=1, help="streams that decode together")
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the timed prefill")
    parser.add_argument("--output", type=int, default=32, help="tokens of the timed decode")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shapes = [(options.rows, 16, options.output), (1, options.prompt, 1)]
    torch.set_num_threads(machine.thread_count())
    contenders = {
        OURS: open_ours(options.folder, shapes),
        "transformers bfloat16": open_transformers(options.folder, torch.bfloat16),
        "transformers float32": open_transformers(options.folder, torch.float32),
    }
    for shape in shapes:
        print(json.dumps(compare(contenders, shape, options.rounds)), flush=True)


if __name__ == "__main__":
    main()
