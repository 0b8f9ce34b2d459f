"""The servers of a run, the router before them if it has one, and their keys."""

import secrets
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

from msgspec.structs import replace

from ninelives.chaos.live.catalogue import MAX_MODEL_LEN, adapter_names
from ninelives.chaos.live.faults import POISON_INTERVAL_S
from ninelives.chaos.live.record import MIB, Options
from ninelives.chaos.live.server import Server, start_server, until
from ninelives.messages.reports import Incident
from ninelives.observe.status import Status

ROUTER_COMMAND = ("ninelives.cli.chaos_router",)
STEP_TOKENS = 128  # short steps let the watchdog's deadline be short too
KEEP_ALIVE_S = 1.0
WAIT_TIMEOUT_S = 300.0  # beside the step timeout, for a recovery, or for calls to come, to move or to end
TOKENS = "tokens generated"
MOVED = "calls moved to another server"
_COUNTERS = {
    TOKENS: "vllm:generation_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
    "prompt tokens found in the cache": "vllm:prompt_tokens_cached_total",
    "drafts verified": "vllm:spec_decode_num_draft_tokens_total",
    "drafts accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "spans encoded": "ninelives:spans_encoded_total",
    "spoilt prefixes found": 'ninelives:faults_total{cause="cache spoilt"',
    "worker restarts": "ninelives:worker_restarts_total",
    "requests resumed": "ninelives:requests_resumed_total",
    "requests quarantined": "ninelives:requests_quarantined_total",
}


def make_keys(*tenants: str) -> dict[str, str]:
    return {tenant: secrets.token_hex(16) for tenant in tenants}


def key_flags(keys: dict[str, str]) -> list[str]:
    return ["--named-api-key", *(f"{tenant}={key}" for tenant, key in keys.items())] if keys else []


def server_words(options: Options, command: Sequence[str], *flags: str) -> list[str]:
    """`command` is a module that serves with the harness's worker."""
    return [
        *command,
        options.model,
        "--kernels=cpu",  # a GPU's tokens depend on the batch, so they cannot be compared
        f"--max-model-len={MAX_MODEL_LEN}",
        f"--tensor-parallel-size={options.ranks}",
        f"--data-parallel-size={options.replicas}",
        *flags,
        *options.serve_args,
    ]


class Host:
    """A port, and the server that has it now."""

    server: Server

    def __init__(self, words: Sequence[str], key: str, logs: Iterator[Path | None]) -> None:
        self.port = 0
        self.is_in_service = True
        self._words, self._key, self._logs = words, key, logs
        self._visitors = 0
        self._life = AsyncExitStack()

    async def start(self) -> None:
        await self.stop()
        starting = start_server(self._words, self._key, port=self.port, log_path=next(self._logs))
        self.server = await self._life.enter_async_context(starting)
        self.port = urlsplit(self.server.url).port or 0

    async def stop(self) -> None:
        await self._life.aclose()

    @contextmanager
    def visit(self) -> Iterator[Server]:
        """For whoever calls a server in service directly, beside the faults: it lives through the block."""
        self._visitors += 1
        try:
            yield self.server
        finally:
            self._visitors -= 1

    @asynccontextmanager
    async def out_of_service(self) -> AsyncIterator[None]:
        """For a fault of the whole server. If that raises, the server stays out of service."""

        async def is_alone() -> bool:
            return not self._visitors

        self.is_in_service = False
        await until("A direct call to a server did not end", is_alone, WAIT_TIMEOUT_S)
        yield
        self.is_in_service = True


class Fleet:
    front: Server  # which the clients call: the router, or the only server

    def __init__(self, options: Options, server_command: Sequence[str], state_dir: str) -> None:
        self.options = options
        self.keys = make_keys(*_tenants(options))
        self.key = next(iter(self.keys.values()), "")  # the harness's own
        self.admin_key = secrets.token_hex(16)
        self.weights = options.model  # the folder that every server is to serve
        self.timeout_s = WAIT_TIMEOUT_S + options.step_timeout_s
        self.shared_flags = [f"--sse-keep-alive-interval={KEEP_ALIVE_S}", *key_flags(self.keys)]
        if options.hostile:
            self.shared_flags.append(f"--host-memory-budget={options.budget_mib * MIB}")
        flags = [*self.shared_flags, *_flags(options), f"--admin-key={self.admin_key}"]
        words = server_words(options, server_command, *flags, f"--state-dir={state_dir}")
        logs = (options.log_path(f"server-{number}") for number in count())
        self.hosts = [Host(words, self.key, logs) for _ in range(options.servers or 1)]
        self._counts: dict[Server, Counter[str]] = {}  # the last that was read of each, living or not

    @property
    def in_service(self) -> Iterator[Host]:
        return (host for host in self.hosts if host.is_in_service)

    def first_replica(self, host: Host) -> int:
        """A run numbers the replicas of all its servers in one series."""
        return self.hosts.index(host) * self.options.replicas

    async def busy_host(self, random: Random) -> Host:
        """The router keeps calls where their prefixes are, so a server may well have none."""

        async def find() -> Host | None:
            host = random.choice(self.hosts)
            return host if (await host.server.status()).requests["running"] else None

        return await until("No server ran a call", find, self.timeout_s)

    async def wait_for_recovery(self) -> list[Incident]:
        """Wait until no recovery is under way, and return the latest incidents of every server."""
        incidents = []
        for host in self.hosts:
            status = await host.server.wait_for("recover", is_recovered, self.timeout_s)
            first = self.first_replica(host)
            incidents += [replace(one, replica=first + one.replica) for one in status.incidents]
        return incidents

    async def counters(self) -> Counter[str]:
        """Summed over every server that there has been."""
        for host in self.in_service:
            with host.visit() as server:
                self._counts[server] = await server.counters(_COUNTERS)
        if self.options.servers:
            self._counts[self.front] = await self.front.counters(
                {MOVED: "ninelives:router_calls_moved_total"}
            )
        total = Counter[str]()
        for counts in self._counts.values():
            total.update(counts)
        return total


@asynccontextmanager
async def start_fleet(options: Options, server_command: Sequence[str]) -> AsyncIterator[Fleet]:
    """The servers share one store of responses. Raises ServerLost."""
    async with AsyncExitStack() as stack:
        state_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="ninelives-chaos-"))
        fleet = Fleet(options, server_command, state_dir)
        for host in fleet.hosts:
            stack.push_async_callback(host.stop)
            await host.start()
        fleet.front = fleet.hosts[0].server
        if options.servers:
            words = [*ROUTER_COMMAND, *(host.server.url for host in fleet.hosts), *fleet.shared_flags]
            words.append(f"--server-timeout={options.step_timeout_s}")
            router = start_server(words, fleet.key, log_path=options.log_path("router"))
            fleet.front = await stack.enter_async_context(router)
        yield fleet


def is_recovered(status: Status) -> bool:
    are_serving = all(replica.state == "serving" for replica in status.replicas)
    return are_serving and all(incident.recovery_s is not None for incident in status.incidents)


def _tenants(options: Options) -> list[str]:
    """Who sends poison or hangs up may be throttled, and so is a tenant apart from the innocent."""
    if not options.tenants:
        return []
    poisons = 2 + int(options.duration_s / POISON_INTERVAL_S)
    sizes = {"client": options.tenants, "impatient": options.tenants, "poisoner": poisons}
    return ["harness", "hostile", *(f"{role}-{n}" for role, size in sizes.items() for n in range(size))]


def _flags(options: Options) -> list[str]:
    flags = [
        f"--num-gpu-blocks-override={options.pages}",
        f"--num-state-slots={options.slots}",
        "--scheduling-policy=priority",
        f"--max-num-batched-tokens={STEP_TOKENS}",
        f"--step-timeout={options.step_timeout_s}",
        "--enable-prompt-tokens-details",
    ]
    if options.speculative_config:
        flags.append(f"--speculative-config={options.speculative_config}")
    if options.admin:
        flags.append("--enable-sleep-mode")
    if adapters := adapter_names(options.adapters):
        slots = max(1, len(adapters) - 1)  # so that they take turns
        flags += ["--enable-lora", f"--max-loras={slots}", f"--max-cpu-loras={len(adapters) + 4}"]
        flags += ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
    return flags
