"""Measures offline work: its memory over many prompts, its speed beside a server's, and what kills cost it.

python -m benchmarks.offline memory [--prompts 100000]
python -m benchmarks.offline speed [--model M] [--workload batch] [--rounds 3]
python -m benchmarks.offline kills [--model M] [--kills 50]

Each exits with 1 if it misses its target.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

import ninelives
from ninelives.bench.run import Benchmark
from ninelives.bench.target import Settings, read_target
from ninelives.bench.workloads import WORDS, Workload, read_workload, sample_requests
from ninelives.chaos.live.server import start_server

MAX_GROWTH_MIB = 10.0  # from a fifth of the prompts to the last
MIN_SPEED_RATIO = 0.95
CACHE_PAGES = 1024  # so few that the prefix cache is full before the first sample
POLL_S = 0.02
EARLY_KILLS = 0.2  # the share that comes during start-up

Json = dict[str, Any]


class Run:
    """One `ninelives run-batch`."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self._log = process, log

    def event(self, name: str) -> Json | None:
        lines = self._log.read_text().splitlines(keepends=True)
        events = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n"))
        return next((event for event in events if event["event"] == name), None)

    def wait_started(self) -> None:
        while self.process.poll() is None and not self.event("batch started"):
            time.sleep(POLL_S)

    def finish(self) -> Json:
        if self.process.wait() or not (finished := self.event("batch finished")) or finished["errors"]:
            sys.exit(f"run-batch failed:\n{self._log.read_text()}")
        return finished


@contextmanager
def run_batch(model: str, source: Path, target: Path, *flags: object) -> Iterator[Run]:
    words = [
        "ninelives",
        "run-batch",
        "-i",
        source,
        "-o",
        target,
        "--model",
        model,
        "--no-warm-spare",
        *flags,
    ]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stderr=log)
        try:
            yield Run(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def write_requests(path: Path, url: str, bodies: Iterable[Json]) -> Path:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            print(
                json.dumps({"custom_id": str(number), "method": "POST", "url": url, "body": body}), file=file
            )
    return path


def prompts(count: int) -> Iterator[str]:
    source = random.Random(0)
    return (" ".join(source.choices(WORDS, k=3)) for _ in range(count))


class Memory:
    """The resident memory of a host and of its children, at each tenth of the work."""

    def __init__(self, pid: int, total: int) -> None:
        self._host, self._total = psutil.Process(pid), total
        self._samples: list[tuple[float, float]] = []

    def note(self, done: int) -> None:
        if len(self._samples) < 10 and done >= (len(self._samples) + 0.9) * self._total / 10:
            with suppress(psutil.NoSuchProcess):
                children = sum(one.memory_info().rss for one in self._host.children(recursive=True))
                if host := self._host.memory_info().rss:
                    self._samples.append((host / 2**20, children / 2**20))

    def report(self, name: str, seconds: float) -> bool:
        print(f"{name}: {self._total} prompts in {seconds:.1f} s")
        if len(self._samples) < 5:
            sys.exit("The run was too short to sample; raise --prompts.")
        growths = []
        for title, sizes in zip(("host", "worker"), zip(*self._samples, strict=True), strict=True):
            growths.append(max(sizes[1:]) - sizes[1])
            print(f"  {title:<7}MiB {' '.join(f'{one:.0f}' for one in sizes)}; grew by {growths[-1]:.1f}")
        return max(growths) <= MAX_GROWTH_MIB


async def map_memory(model: Path, count: int) -> bool:
    async with ninelives.Engine.open(model, warm_spare=False, num_gpu_blocks_override=CACHE_PAGES) as engine:
        memory, began, done, indices = Memory(psutil.Process().pid, count), time.monotonic(), 0, 0
        async for index, outcome in engine.map(prompts(count), max_tokens=4):
            if isinstance(outcome, Exception):
                raise outcome
            done, indices = done + 1, indices + index
            memory.note(done)
        if (done, indices) != (count, sum(range(count))):
            sys.exit("map lost or repeated an item.")
        return memory.report("map", time.monotonic() - began)


def measure_memory(arguments: argparse.Namespace, folder: Path) -> bool:
    count, model, target = arguments.prompts, folder / "tiny", folder / "out.jsonl"
    script = "import sys; from tests.support.tiny import write_tiny; write_tiny(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, model], check=True)
    is_flat = asyncio.run(map_memory(model, count))
    bodies = ({"prompt": one, "max_tokens": 4} for one in prompts(count))
    source = write_requests(folder / "in.jsonl", "/v1/completions", bodies)
    target.touch()
    with (
        run_batch(str(model), source, target, "--num-gpu-blocks-override", CACHE_PAGES) as run,
        target.open("rb") as file,
    ):
        memory, done = Memory(run.process.pid, count), 0
        while run.process.poll() is None:
            memory.note(done := done + file.read().count(b"\n"))
            time.sleep(POLL_S)
        seconds = run.finish()["seconds"]
    if sorted(int(json.loads(line)["custom_id"]) for line in target.read_bytes().splitlines()) != [
        *range(count)
    ]:
        sys.exit("run-batch lost or repeated a line.")
    return memory.report("run-batch", seconds) and is_flat


def batch_speed(model: str, workload: Workload, settings: Settings, folder: Path) -> float:
    """With the very requests that `ninelives bench` sends, as many at a time."""
    requests, _ = sample_requests(workload, settings.token_ids, f"{settings.seed} {workload.name} 0")
    shared = {"ignore_eos": True, "temperature": 1.0, "top_k": 40}
    bodies = (shared | {"prompt": one.prompt, "max_tokens": one.output, "seed": one.seed} for one in requests)
    source = write_requests(folder / "in.jsonl", "/v1/completions", bodies)
    target = folder / f"out-{settings.seed}.jsonl"
    with run_batch(model, source, target, "--max-num-seqs", workload.concurrency) as run:
        seconds: float = run.finish()["seconds"]
    usages = (json.loads(line)["response"]["body"]["usage"] for line in target.read_bytes().splitlines())
    return int(sum(one["completion_tokens"] for one in usages)) / seconds


async def measure_speed(arguments: argparse.Namespace, folder: Path) -> bool:
    workload, ratios = read_workload(arguments.workload), []
    print(f"{workload.describe()}. run-batch is timed from its loaded model to its fsync.")
    async with start_server(["ninelives", "serve", arguments.model, "--no-warm-spare"]) as server:
        for number in range(arguments.rounds):
            settings, speeds = Settings(seed=number, rounds=1), {}
            for name in ("server", "run-batch")[:: -1 if number % 2 else 1]:
                if name == "run-batch":
                    speeds[name] = batch_speed(arguments.model, workload, settings, folder)
                    continue
                benchmark = Benchmark([read_target(server.url, "", "")], [workload], settings)
                await benchmark.warm_up()
                await benchmark.run()
                speeds[name] = benchmark.results().scores[0].runs[0].tokens_per_s
            ratios.append(speeds["run-batch"] / speeds["server"])
            shown = ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
            print(f"round {number + 1}: tokens/s: {shown}; ratio {ratios[-1]:.3f}")
    median = statistics.median(ratios)
    print(f"median ratio {median:.3f} ({min(ratios):.3f} to {max(ratios):.3f}); target {MIN_SPEED_RATIO}")
    return median >= MIN_SPEED_RATIO


def answers_in(path: Path) -> list[tuple[str, str]]:
    lines = map(json.loads, path.read_bytes().splitlines())
    return [(one["custom_id"], json.dumps(one["response"]["body"]["choices"])) for one in lines]


def measure_kills(arguments: argparse.Namespace, folder: Path) -> bool:
    """The requests are sampled and have no seeds. A job that ends before the last kill is begun again."""
    source, flags = random.Random(arguments.seed), ("--max-num-seqs", 4)
    bodies = (
        {
            "messages": [{"role": "user", "content": one}],
            "max_tokens": source.randint(2, 16),
            "return_token_ids": True,
        }
        for one in prompts(6 * arguments.kills)
    )
    requests, began = write_requests(folder / "in.jsonl", "/v1/chat/completions", bodies), time.monotonic()
    with run_batch(arguments.model, requests, folder / "calm.jsonl", *flags) as run:
        run.wait_started()
        start_s, run_s = time.monotonic() - began, run.finish()["seconds"]
    expected, target = dict(answers_in(folder / "calm.jsonl")), folder / "out.jsonl"
    kills, faults = Counter[str](), Counter(lost=0, repeated=0, changed=0)
    while True:
        with run_batch(arguments.model, requests, target, *flags) as run:
            if kills.total() < arguments.kills:
                is_early = source.random() < EARLY_KILLS
                if not is_early:
                    run.wait_started()
                time.sleep(source.uniform(0, start_s if is_early else 3 * run_s / arguments.kills))
                if run.process.poll() is None:
                    kills["during start-up" if is_early else "during the work"] += 1
                    continue  # leaving the block kills it
            run.finish()
        got = answers_in(target)
        faults.update(
            lost=len(expected.keys() - dict(got).keys()),
            repeated=len(got) - len(dict(got)),
            changed=sum(expected.get(name) != choices for name, choices in got),
        )
        target.unlink()
        if kills.total() == arguments.kills:
            break
    print(f"{len(expected)} requests, and {kills.total()} SIGKILLs: {dict(kills)}")
    print(", ".join(f"{name} {count}" for name, count in faults.items()))
    return not faults.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("memory").add_argument("--prompts", type=int, default=100_000)
    speed, kills = parts.add_parser("speed"), parts.add_parser("kills")
    speed.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    speed.add_argument("--workload", default="batch")
    speed.add_argument("--rounds", type=int, default=3)
    kills.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    kills.add_argument("--kills", type=int, default=50)
    kills.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.part == "speed":
            holds = asyncio.run(measure_speed(arguments, Path(name)))
        else:
            holds = (measure_memory if arguments.part == "memory" else measure_kills)(arguments, Path(name))
    print("The target holds." if holds else "The target is missed.")
    sys.exit(not holds)


if __name__ == "__main__":
    main()
