"""`ninelives bench`"""

import argparse
import os
import random
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec

from ninelives.bench.target import Settings, Target, read_target
from ninelives.bench.workloads import DEFAULT_WORKLOADS, SIZES, WORKLOADS, PromptForm, read_workload
from ninelives.cli.exits import unwind_on_signals
from ninelives.cli.limits import allow_many_sockets
from ninelives.cli.values import at_least, json_object
from ninelives.errors import StartupError

FILES = ("table.md", "results.json", "chart.svg")


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "workloads, in tokens:\n" + "\n".join(
        f"  {name:<10} {workload.describe()}" for name, workload in WORKLOADS.items()
    )
    add = parser.add_argument
    add("urls", nargs="+", metavar="URL", help="A server, such as http://127.0.0.1:8000, or LABEL=URL.")
    add(
        "-w",
        "--workload",
        action="append",
        metavar="NAME[:SIZE=N,...]",
        help=f"A workload from below; repeat it for more. The sizes are {', '.join(SIZES)}. "
        f"Default: {', '.join(DEFAULT_WORKLOADS)}.",
    )
    add(
        "--rounds",
        type=at_least(int, 1, most=1000),
        default=Settings.rounds,
        metavar="N",
        help="Times that each server runs each workload. Default: %(default)s.",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help=f"Gets {', '.join(FILES)}. Default: bench-DATE-TIME.",
    )
    each = "Give it once, or once for each URL."
    add("--model", action="append", metavar="NAME", help=f"{each} Default: the first that a server lists.")
    add("--api-key", action="append", metavar="KEY", help=f"{each} Default: $VLLM_API_KEY.")
    _add_request_flags(parser)
    parser.set_defaults(run=run)


def _add_request_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompts",
        choices=get_args(PromptForm),
        default=Settings.form,
        help="Send token ids, random words, or those words as a chat. Default: %(default)s.",
    )
    add(
        "--vocab-size",
        type=at_least(int, 64, most=1 << 24),
        default=Settings.vocab_size,
        metavar="N",
        help="Token ids stay below this. Default: %(default)s.",
    )
    add(
        "--extra-body",
        type=_extra_body,
        default={},
        metavar="JSON",
        help="Fields to set in every request. A null leaves one out.",
    )
    add("--allow-short", action="store_true", help="Accept answers that end early, and count what came.")
    add(
        "--timeout",
        type=at_least(float, 0.1),
        default=Settings.timeout_s,
        metavar="S",
        help="Seconds that one request may take. Default: %(default)g.",
    )
    add(
        "--seed",
        type=int,
        metavar="N",
        help="Picks the prompts. Default: a new one, which no cache has seen.",
    )


@unwind_on_signals()
def run(arguments: argparse.Namespace) -> int:
    targets = _read_targets(arguments)
    workloads = [read_workload(text) for text in dict.fromkeys(arguments.workload or DEFAULT_WORKLOADS)]
    settings = Settings(
        seed=random.getrandbits(31) if arguments.seed is None else arguments.seed,
        rounds=arguments.rounds,
        form=arguments.prompts,
        vocab_size=arguments.vocab_size,
        timeout_s=arguments.timeout,
        allows_short=arguments.allow_short,
        extra_body=arguments.extra_body,
    )
    folder = arguments.output or Path(time.strftime("bench-%Y%m%d-%H%M%S"))

    # These are slow to import, and neither --help nor a refusal has need of them.
    import asyncio

    from ninelives.bench.chart import render_chart
    from ninelives.bench.run import Benchmark
    from ninelives.bench.table import render_table

    allow_many_sockets()
    benchmark = Benchmark(targets, workloads, settings)
    asyncio.run(benchmark.warm_up())
    _write(folder, dict.fromkeys(FILES, ""), "a")  # a folder that cannot be written is told before the rounds
    try:
        asyncio.run(benchmark.run())
    finally:  # after Ctrl-C too
        results = benchmark.results()
        table, data = render_table(results), msgspec.json.format(msgspec.json.encode(results)).decode()
        try:
            _write(folder, dict(zip(FILES, (table, data + "\n", render_chart(results)), strict=True)), "w")
        finally:  # the disk or the terminal may fail, and the other still has the results
            print(f"\n{table}")
        print(f"The table, the JSON and the chart are in {folder}.")
    return int(any(score.failure for score in results.scores))


def _read_targets(arguments: argparse.Namespace) -> list[Target]:
    count = len(arguments.urls)
    models = _for_each("--model", arguments.model or [""], count)
    keys = _for_each("--api-key", arguments.api_key or [os.environ.get("VLLM_API_KEY", "").strip()], count)
    targets = list(map(read_target, arguments.urls, models, keys))
    label, uses = Counter(target.label for target in targets).most_common(1)[0]
    if uses > 1:
        raise StartupError(f"{uses} servers are called {label}; tell them apart with LABEL=URL.")
    return targets


def _for_each(flag: str, values: list[str], count: int) -> Iterable[str]:
    if len(values) not in (1, count):
        raise StartupError(f"{flag} is given {len(values)} times; give it once, or once for each URL.")
    return values * (count // len(values))


def _extra_body(text: str) -> dict[str, Any]:
    try:
        return json_object(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not {error}") from None


def _write(folder: Path, texts: Mapping[str, str], mode: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open(mode, encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise StartupError(f"Cannot write in {folder} ({error.strerror}); use another --output.") from None
