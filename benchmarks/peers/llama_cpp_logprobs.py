"""Scores prompts with llama.cpp for perplexity.py: python -m benchmarks.peers.llama_cpp_logprobs MODEL.gguf

It reads a JSON list of prompts, as token ids, and writes the logprob of every token but each prompt's first.
"""

import json
import sys

from llama_cpp import Llama

from benchmarks.peers.driver import THREADS


def main() -> None:
    prompts, logprobs = json.load(sys.stdin), []
    longest = max(map(len, prompts))
    model = Llama(
        sys.argv[1], n_ctx=longest, logits_all=True, n_threads=THREADS, n_threads_batch=THREADS, verbose=False
    )
    for tokens in prompts:
        model.reset()
        model.eval(tokens)
        table = Llama.logits_to_logprobs(model.scores[: len(tokens) - 1])
        logprobs += [float(row[token]) for row, token in zip(table, tokens[1:], strict=True)]
    json.dump(logprobs, sys.stdout)


if __name__ == "__main__":
    main()
