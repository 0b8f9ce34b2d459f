"""`ninelives chaos live`"""

import argparse
import asyncio
import shlex
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from ninelives.chaos.live.record import Options
from ninelives.cli.exits import unwind_on_signals
from ninelives.cli.limits import allow_many_sockets
from ninelives.cli.values import at_least
from ninelives.errors import StartupError

SERVER_COMMAND = ("ninelives.cli.chaos_server",)

# For each numeric field of Options: its flag, its least value and its help.
_FLAGS: dict[str, tuple[str, float, str]] = {
    "duration_s": ("--duration", 1, "Seconds for which new faults begin."),
    "seed": ("--seed", 0, "Picks the calls and the order of the faults."),
    "clients": ("--clients", 1, "Clients that call without a break."),
    "calls": ("--calls", 1, "Different chats and completions. Some chats go to the other APIs too."),
    "pages": ("--pages", 32, "The server's KV pages. Few of them make it preempt."),
    "slots": ("--slots", 1, "The server's state slots, if the model is a hybrid."),
    "ranks": ("--tensor-parallel-size", 1, "Ranks in each replica. A fault strikes one of them."),
    "replicas": ("--data-parallel-size", 1, "Replicas. A fault strikes one of them."),
    "fault_interval_s": ("--gap", 0, "Mean seconds from one recovery to the next fault."),
    "step_timeout_s": (
        "--step-timeout",
        0.1,
        "The server's watchdog, in seconds. Raise it for a slow model.",
    ),
    "faults_per_minute": ("--faults-per-minute", 0, "The run fails with fewer faults than this."),
    "budget_mib": ("--budget", 16, "With --hostile, the server's --host-memory-budget in MiB."),
    "servers": ("--servers", 0, "Put so many servers behind a router, and fault whole servers too."),
    "tenants": ("--tenants", 0, "Give the servers keys, and share the clients' calls among so many tenants."),
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--report", type=Path, metavar="FILE", help="Where to write the report, as HTML.")
    parser.add_argument(
        "--speculative-config",
        metavar="JSON",
        help="As for `serve`. The run then fails unless drafts are both accepted and rejected.",
    )
    parser.add_argument(
        "--media",
        choices=("image", "video"),
        help="Put pictures, or pictures and videos, in some chats, and send broken files too.",
    )
    parser.add_argument(
        "--reasoning", action="store_true", help="Turn thinking on in some chats, with a short budget."
    )
    parser.add_argument(
        "--adapters",
        nargs="+",
        default=(),
        metavar="PATH",
        help="LoRA adapters for some calls. They are also loaded and unloaded under running streams.",
    )
    parser.add_argument(
        "--new-weights",
        default="",
        metavar="FOLDER",
        help="Another checkpoint of MODEL, which must be a folder too. Updates switch between the two.",
    )
    parser.add_argument(
        "--admin", action="store_true", help="Also pause, sleep, add a replica and reset the prefix cache."
    )
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="Keep the servers' logs there.")
    parser.add_argument(
        "--serve-args", type=shlex.split, default=(), metavar="FLAGS", help="More flags for `serve`, quoted."
    )
    parser.add_argument(
        "--hostile",
        action="store_true",
        help="In place of the faults, send costly calls beside a bystander. The cases share the duration. "
        "With --tenants, one more tenant sends them among the faults.",
    )
    parser.add_argument(
        "--case", default="", metavar="TEXT", help="Only the hostile cases with this in their name."
    )
    for name, (flag, least, text) in _FLAGS.items():
        default = getattr(Options, name)
        parser.add_argument(
            flag,
            dest=name,
            type=at_least(type(default), least),
            default=default,
            metavar="N" if isinstance(default, int) else "X",
            help=f"{text} Default: {default:g}.",
        )
    parser.set_defaults(run=run)


@unwind_on_signals()
def run(arguments: argparse.Namespace, server_command: Sequence[str] = SERVER_COMMAND) -> int:
    # aiohttp and matplotlib are slow to import, and --help has no need of them.
    from ninelives.chaos.live import report, summary, verdict
    from ninelives.chaos.live.hostile_run import run_hostile
    from ninelives.chaos.live.run import run_live

    options = Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)})
    is_hostile_run = options.hostile and not options.tenants
    if is_hostile_run and options.servers:
        raise StartupError(
            "--hostile with --servers needs --tenants, or the costly calls would be everyone's."
        )
    if options.new_weights and not Path(options.model).is_dir():
        raise StartupError("--new-weights needs MODEL to be a folder, since updates go back to it.")
    if options.logs:
        _make_folder(options.logs)
    if arguments.report:  # a path that cannot be written is told before the run, and an old verdict goes
        _write(arguments.report, "This run has not finished.\n")
    if options.hostile:
        allow_many_sockets()
    if is_hostile_run:
        checks = asyncio.run(run_hostile(options, server_command))
        text, render = summary.list_checks(checks), partial(report.render_hostile, options)
    else:
        record = asyncio.run(run_live(options, server_command))
        checks = verdict.run_checks(record)
        text, render = summary.summarise(record, checks), partial(report.render, record)
    print(text)
    if arguments.report:
        _write(arguments.report, render(checks))
        print(f"The report is in {arguments.report}.")
    return 0 if all(check.holds for check in checks) else 1


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"Cannot make {path} ({error.strerror}); use another --logs.") from None


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise StartupError(f"Cannot write {path} ({error.strerror}); use another --report.") from None
