"""Profiles the cpu kernels on one thread: where a step's time goes, by operation.

python benchmarks/operations.py [--model ID_OR_FOLDER] [--quantization int4] [--repeats 3]
    [ROWSxCONTEXTxTOKENS ...]

A workload is one step in which each of ROWS leases computes TOKENS tokens after CONTEXT that they all share.
Each instruction counts with its fastest run, in CPU time, so other work on the machine matters little.
"""

import argparse
import time
from collections import Counter

from runner import PAGE_SIZE, local_folder, pages_for, worker_spec

from ninelives import machine
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import set_up
from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.stream import Stream
from ninelives.messages.steps import Opening, Plan, Row, Sampling

OPERATIONS = ("MATMUL", "NARROW", "QUANTISE_ROWS", "RMS_NORM", "ROPE", "STORE_KV", "ATTEND", "SAMPLE")


def profile(runner: Runner, plan: Plan) -> list[tuple[str, float]]:
    names, finish, timed = {getattr(encoding, name): name for name in OPERATIONS}, Stream.finish, []

    def one_by_one(stream: Stream) -> None:
        instructions, held = stream._instructions[:], stream._held[:]
        for instruction in instructions:
            stream._instructions[:], stream._held[:] = [instruction], held
            began = time.thread_time()
            finish(stream)
            timed.append((names.get(instruction[0], "others"), time.thread_time() - began))

    Stream.finish, began = one_by_one, time.thread_time()
    runner.execute(plan)
    Stream.finish = finish
    return [*timed, ("Python", time.thread_time() - began - sum(seconds for _, seconds in timed))]


def make_plan(epoch: int, rows: int, context: int, tokens: int) -> Plan:
    shared, own, length = context // PAGE_SIZE, pages_for(PAGE_SIZE, tokens), context + tokens
    log = tuple(range(100, 100 + length))
    openings = [Opening(row, log, length, Sampling(seed=row, top_k=40), length) for row in range(rows)]
    tables = [(*range(shared), *range(shared + row * own, shared + (row + 1) * own)) for row in range(rows)]
    return Plan(epoch, 1, [], openings, [Row(row, context, length, tables[row]) for row in range(rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["1x80x1", "16x128x1", "1x384x256", "8x1040x1"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quantization")
    options = parser.parse_args()
    folder = local_folder(options.model)
    machine.thread_count = lambda: 1
    spec = worker_spec(folder, [(4, 2048, 0)], options.quantization, kernels="cpu", dtype="bfloat16")
    # It is given no recordings, so each instruction is queued by itself.
    runner, epoch = Runner(spec, set_up(spec, lambda done, total: None)), 0
    for workload in options.workloads:
        runs, totals = [], Counter[str]()
        for _ in range(1 + options.repeats):
            runs.append(profile(runner, make_plan(epoch := epoch + 1, *map(int, workload.split("x")))))
        for same in zip(*runs, strict=True):
            totals[same[0][0].lower()] += 1e3 * min(seconds for _, seconds in same)
        parts = ", ".join(f"{name} {ms:.1f}" for name, ms in totals.most_common())
        print(f"{workload}: {totals.total():.1f} ms ({parts})", flush=True)


if __name__ == "__main__":
    main()
