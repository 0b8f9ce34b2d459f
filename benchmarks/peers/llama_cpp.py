"""Drives llama.cpp's batch API, through llama-cpp-python: python -m benchmarks.peers.llama_cpp MODEL.gguf"""

import sys

import llama_cpp as api

from benchmarks.peers.driver import THREADS, serve

SEQUENCES, CONTEXT, BATCH_TOKENS = 16, 1280, 2048


class Engine:
    def __init__(self, path: str) -> None:
        api.llama_backend_init()
        options = api.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.n_batch = SEQUENCES, SEQUENCES * CONTEXT, BATCH_TOKENS
        options.n_threads = options.n_threads_batch = THREADS
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self._context = api.llama_init_from_model(model, options)
        self._batch = api.llama_batch_init(BATCH_TOKENS, 0, 1)

    def generate(self, prompts: list[list[int]], output: int) -> None:
        """Nothing is sampled: each decode step feeds a sequence its last prompt token again."""
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        start, inputs = 0, prompts
        for _ in range(output):
            self._forward(inputs, start)
            start, inputs = start + len(inputs[0]), [tokens[-1:] for tokens in inputs]

    def _forward(self, inputs: list[list[int]], start: int) -> None:
        batch, row = self._batch, 0
        if sum(map(len, inputs)) > BATCH_TOKENS:
            sys.exit(f"A step has over {BATCH_TOKENS} tokens; use a smaller workload.")
        for sequence, tokens in enumerate(inputs):
            for position, token in enumerate(tokens, start):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
        batch.n_tokens = row
        if status := api.llama_decode(self._context, batch):
            sys.exit(f"llama_decode returned {status}.")
        api.llama_synchronize(self._context)


if __name__ == "__main__":
    serve(Engine(sys.argv[1]).generate, caches_prefixes=False)
