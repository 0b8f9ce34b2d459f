"""A driver's side of the pipe. It runs under the peer's own Python, so it imports nothing of ninelives."""

import json
import os
import sys
from collections.abc import Callable

THREADS = len(os.sched_getaffinity(0))


def serve(generate: Callable[[list[list[int]], int], None], caches_prefixes: bool) -> None:
    """Run each job's batches one after another, and answer with a line when the job is done."""
    print(json.dumps({"caches_prefixes": caches_prefixes}), flush=True)
    for job in map(json.loads, sys.stdin):
        for prompts in job["batches"]:
            generate(prompts, job["output"])
        print("{}", flush=True)
