"""Which of a backend's kernels give the scores of each `--logprobs-mode`."""

from ninelives.kernels.batch import Array, ForwardBatch, Scores
from ninelives.kernels.interface import Kernels, T
from ninelives.specs.worker import LogprobsMode


def sample_and_score(
    kernels: Kernels[T], mode: LogprobsMode, logits: T, batch: ForwardBatch, picks: slice
) -> None:
    if mode.startswith("processed"):
        logits = kernels.sample_processed(logits, batch, picks.start)
    else:
        kernels.sample(logits, batch, picks.start)
    scores = Scores(*(array[picks] for array in batch.scores))
    score(kernels, mode, logits, batch.outputs.sampled[picks], batch.inputs.logprobs[picks], scores)


def score(
    kernels: Kernels[T], mode: LogprobsMode, logits: T, tokens: Array, counts: Array, scores: Scores
) -> None:
    (kernels.score_logits if mode.endswith("logits") else kernels.score)(logits, tokens, counts, scores)
