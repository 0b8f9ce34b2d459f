"""Drives OpenVINO GenAI's continuous batching, greedily: python -m benchmarks.peers.openvino FOLDER"""

import sys

import numpy as np
import openvino
import openvino_genai

from benchmarks.peers.driver import THREADS, serve


class Engine:
    def __init__(self, folder: str) -> None:
        limits = openvino_genai.SchedulerConfig()
        limits.enable_prefix_caching = True
        limits.max_num_batched_tokens = 512
        limits.cache_size = 2  # GB
        properties = {"KV_CACHE_PRECISION": "f16", "INFERENCE_NUM_THREADS": THREADS}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, limits, "CPU", properties)

    def generate(self, prompts: list[list[int]], output: int) -> None:
        options = openvino_genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
        tensors = [openvino.Tensor(np.array(prompt, np.int64)[None]) for prompt in prompts]
        for result in self._pipeline.generate(tensors, [options for _ in prompts]):
            if (count := len(result.m_generation_ids[0])) != output:
                sys.exit(f"OpenVINO gave {count} tokens in place of {output}.")


if __name__ == "__main__":
    serve(Engine(sys.argv[1]).generate, caches_prefixes=True)
