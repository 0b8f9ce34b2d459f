"""`ninelives plan`: what `serve` would do, from the model's configuration alone."""

import argparse
import json
from itertools import groupby
from typing import Any

import msgspec

from ninelives.cli import serve
from ninelives.cli.command_line import read_command_line
from ninelives.cli.exits import exit_on_signals
from ninelives.cli.limits import check_address_space
from ninelives.cli.shares import describe_shares
from ninelives.cli.values import memory_size
from ninelives.config.backend import UNKNOWN_GPU, expected_memory
from ninelives.config.files import file_notices, read_model
from ninelives.config.lora import max_host_adapters
from ninelives.config.memory import Memory, format_bytes
from ninelives.config.operations import chosen_kernels
from ninelives.config.placement import place
from ninelives.config.pools import standby_bytes
from ninelives.config.resolve import Deployment
from ninelives.config.source import CONFIG_FILES, Source
from ninelives.errors import StartupError
from ninelives.lifecycle.options import model_defaults
from ninelives.models.manifest import tower_bytes
from ninelives.selfcheck.cache import ResultCache
from ninelives.selfcheck.tuning import remembered
from ninelives.specs.model import ModelSpec


def add_command(parser: argparse.ArgumentParser) -> None:
    serve.add_command(parser)
    parser.add_argument(
        "--device-memory",
        type=memory_size,
        metavar="SIZE",
        help="Plan for one dedicated device of this size a rank, such as 80GiB. Default: this machine.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.set_defaults(run=run)


@exit_on_signals()
def run(arguments: argparse.Namespace) -> int:
    model, settings, _, notices = read_command_line(arguments)
    check_address_space()
    folder = Source(model, settings.revision, settings.download_dir).fetch(CONFIG_FILES)
    spec, generation = read_model(folder, settings)
    model_defaults(generation)
    size = arguments.device_memory
    memory = Memory(size, size, is_dedicated=True) if size else expected_memory(settings)
    if memory is UNKNOWN_GPU:
        raise StartupError("No GPU tells its size here; give --device-memory, such as 80GiB.")
    plan = describe(place(model, folder, spec, settings, memory), memory)
    plan["notices"] = notices + file_notices(folder, spec, settings) + plan["notices"]
    print(json.dumps(plan, indent=2) if arguments.json else render(plan))
    return 0


def describe(deployment: Deployment, memory: Memory) -> dict[str, Any]:
    worker, capacity, sizes = deployment.worker, deployment.capacity, deployment.sizes
    running = deployment.max_running
    tuning = remembered(ResultCache(worker), worker) if worker.device.tuning_limit_s else None
    return {
        "model": deployment.model,
        "pooling": _describe_pooling(worker.model),
        "dtype": worker.dtype,
        "kv_dtype": worker.model.kv_dtype or worker.dtype,
        "max_model_len": worker.max_length,
        "window": capacity.window,
        "max_num_seqs": running,
        "max_num_batched_tokens": worker.max_step_tokens,
        "full_length_requests": min(running, capacity.requests_of(worker.max_length)),
        "full_window_requests": min(running, capacity.admitted_window_pages // capacity.window_span),
        "max_span_tokens": worker.model.vision.max_span_tokens if worker.model.vision else 0,
        "speculation": msgspec.to_builtins(worker.speculation),
        "lora": _describe_lora(deployment),
        "replicas": deployment.settings.data_parallel_size,
        "ranks": worker.ranks,
        "executor": deployment.settings.distributed_executor_backend,
        "expert_parallel": worker.expert_parallel,
        "shares": describe_shares(worker.model, worker.shares) if worker.ranks > 1 else {},
        "per_rank": {
            "memory_bytes": memory.total_bytes // sizes.sharers,
            "weight_bytes": sizes.weight_bytes,
            "kv_bytes": capacity.num_pages * sizes.page_bytes,
            "kv_pages": capacity.full_pages,
            "window_bytes": capacity.num_window_pages * sizes.window_page_bytes,
            "window_pages": capacity.num_window_pages,
            "page_tokens": capacity.page_size,
            "state_bytes": capacity.num_slots * sizes.slot_bytes,
            "state_slots": capacity.num_slots,
            "tower_bytes": tower_bytes(worker.model, worker.share),
            "tower_peak_bytes": sizes.vision.peak,
            "encodings_bytes": sizes.vision.encodings,
            "adapter_bytes": sizes.adapter_bytes,
            "standby_bytes": standby_bytes(deployment.settings, sizes, memory),
        },
        "backend": worker.kernels,
        "kernels": chosen_kernels(worker),
        "choices": msgspec.to_builtins(tuning.choices) if tuning else [],
        "will_tune": bool(worker.device.tuning_limit_s and not tuning),
        "notices": deployment.notices,
    }


def _describe_pooling(model: ModelSpec) -> dict[str, Any]:
    if (pooling := model.pooling) is None:
        return {}
    activation = "unit length" if pooling.task == "embed" else "sigmoid" if pooling.has_sigmoid else "none"
    return {
        "task": pooling.task,
        "method": pooling.method,
        "dimensions": pooling.dimensions or pooling.width(model.hidden_size),
        "activation": activation if pooling.use_activation else "none",
    }


def _describe_lora(deployment: Deployment) -> dict[str, Any] | None:
    if (lora := deployment.worker.lora) is None:
        return None
    return {
        "max_loras": lora.slots,
        "max_lora_rank": lora.rank,
        "dtype": lora.dtype,
        "max_cpu_loras": max_host_adapters(deployment.settings),
        "host_bytes": deployment.sizes.host_adapter_bytes,
    }


def render(plan: dict[str, Any]) -> str:
    rank = plan["per_rank"]
    drafts = plan["speculation"]
    sections = {
        "Pooling": plan["pooling"],
        "Workers": {
            "replicas": plan["replicas"],
            "ranks in each": plan["ranks"],
            "in all": f"{plan['replicas'] * plan['ranks']}, "
            + ("on Ray" if plan["executor"] == "ray" else "on this machine"),
        },
        "A rank's share": plan["shares"],
        f"Memory per rank (of {format_bytes(rank['memory_bytes'])})": _memory_rows(plan),
        "Capacity of a replica": {
            "context": f"{plan['max_model_len']:,} tokens",
            "full-length requests": f"{plan['full_length_requests']:,} at once",
            **({"past the window": f"{plan['full_window_requests']:,} at once"} if plan["window"] else {}),
            "short requests": f"{plan['max_num_seqs']:,} at once",
            "step": f"{plan['max_num_batched_tokens']:,} tokens",
            "drafts": f"{drafts['method']}, up to {drafts['drafts']} a step" if drafts else "none",
        },
        f"Kernels ({plan['backend']})": plan["kernels"],
    }
    lines = [plan["model"]]
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {name:<22}{value}" for name, value in rows.items())]
    lines += _tuning_lines(plan)
    lines += ["", "Notices", *(f"  {notice}" for notice in plan["notices"] or ["none"])]
    return "\n".join(lines)


def _memory_rows(plan: dict[str, Any]) -> dict[str, str]:
    rank = plan["per_rank"]
    rows = {"weights": format_bytes(rank["weight_bytes"])}
    if rank["tower_bytes"]:
        rows["weights"] += f", of which the vision tower has {format_bytes(rank['tower_bytes'])}"
        longest = f"spans of up to {plan['max_span_tokens']:,} tokens"
        rows["tower's peak"] = f"{format_bytes(rank['tower_peak_bytes'])}, for {longest}"
        rows["encodings"] = format_bytes(rank["encodings_bytes"])
    for name, kind in (("KV cache", "kv"), ("window KV cache", "window")):
        if count := rank[f"{kind}_pages"]:
            pages = f"{count:,} pages of {rank['page_tokens']} tokens"
            rows[name] = f"{format_bytes(rank[f'{kind}_bytes'])} in {plan['kv_dtype']}: {pages}"
    if plan["window"]:
        rows["window KV cache"] += f", for a window of {plan['window']:,}"
    rows["recurrent state"] = f"{format_bytes(rank['state_bytes'])}: {rank['state_slots']:,} slots"
    if lora := plan["lora"]:
        rows["adapter slots"] = (
            f"{format_bytes(rank['adapter_bytes'])} in {lora['dtype']}: {lora['max_loras']} of rank "
            f"{lora['max_lora_rank']}, and in the host up to {format_bytes(lora['host_bytes'])} for "
            f"{lora['max_cpu_loras']} adapters"
        )
    return rows | ({"standby": format_bytes(rank["standby_bytes"])} if rank["standby_bytes"] else {})


def _tuning_lines(plan: dict[str, Any]) -> list[str]:
    if plan["will_tune"]:
        return ["", "Tuned kernels", "  none yet; the first start on this GPU times the candidates"]
    lines = ["", "Tuned kernels"] if plan["choices"] else []
    for case, choices in groupby(plan["choices"], lambda one: f"{one['operation']}, {one['shape']}"):
        lines.append(f"  {case}")
        lines += (
            f"    {one['rows']:>5,} rows {one['time_ns'] / 1000:>10,.1f} us  {one['kernel']}"
            for one in choices
        )
    return lines
