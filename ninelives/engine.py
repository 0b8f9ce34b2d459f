"""The public Engine."""

import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Container,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from copy import copy
from functools import partial, wraps
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from msgspec import Meta

from ninelives.actors.memory import Account, Charge, MemoryBudget
from ninelives.actors.turns import Turns
from ninelives.actors.window import window_for
from ninelives.config.declarations import read_settings
from ninelives.config.fields import read_field
from ninelives.config.settings import EngineSettings
from ninelives.controls import DRAIN_TIMEOUT_S, MAX_TIMEOUT_S, Controls
from ninelives.errors import InvalidRequest
from ninelives.intake import Intake, UncheckedCall
from ninelives.lifecycle.adapters import LoraAdapter
from ninelives.lifecycle.lists import Item, ListRun, Outcome, list_items
from ninelives.lifecycle.media import take_media
from ninelives.lifecycle.pooling_call import Embeddings, PoolingCall, Ranking, Scores
from ninelives.lifecycle.presets import Presets
from ninelives.lifecycle.record import RequestRecord
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import OpenRequest, Rendered, Result
from ninelives.lifecycle.stream import READERS_PER_PASS, Stream
from ninelives.media.items import MediaKind
from ninelives.observe.lora import render_lora
from ninelives.observe.status import Status
from ninelives.startup import start_tree
from ninelives.status import read_status

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]  # each sequence a list or a tuple
Texts = str | Sequence[str]
Messages = Sequence[Mapping[str, Any]]
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])
TenantName = Annotated[str, Meta(max_length=256)]

WORKER_COMMAND = ("ninelives.gpu.worker",)


def _retried_when_full(method: Method) -> Method:
    """Retry a call that finds no room. That is safe only for one that shows nothing before its end."""

    @wraps(method)
    async def call(engine: "Engine", /, *args: Any, **options: Any) -> Any:
        may_repeat = engine._account is None and options.get("wait") is not False
        return await engine._line.keep_trying(partial(method, engine, *args, **options), lambda: may_repeat)

    return cast(Method, call)


class Engine(Controls):
    """A model behind supervised actors. Get one from `Engine.open`, and use it on that event loop.

    The options of a call are the fields of `Options`, by name, `tenant` and `wait`. A call waits for room in
    a full engine, unless `wait` is false. Any call raises InvalidRequest for bad input, EngineBusy if it
    should be tried again later, and EngineFailed once the engine has given up or been closed. A crash of the
    worker raises nothing: calls pause, and then carry on.
    """

    def __init__(self, intake: Intake) -> None:
        self._deployment, self._tokenizer, self._tree = intake.deployment, intake.tokenizer, intake.tree
        self._intake = intake
        self._validator, self._line = intake.validator, intake.line
        self._adapters = intake.validator.adapters
        self._readers = Turns(READERS_PER_PASS)
        # By default each call has an account of its own.
        self._account: Account | None = None
        self._presets = Presets()

    @staticmethod
    def open(model: str | os.PathLike[str], **flags: Any) -> AbstractAsyncContextManager["Engine"]:
        """Serve a hub id or a folder until the block ends. `flags` are the engine flags of `ninelives serve`.

        Raises StartupError if the flags or the model cannot work. No process outlives the block.
        """
        return open_engine(os.fspath(model), read_settings(EngineSettings, flags))

    @property
    def model(self) -> str:
        """The hub id or folder."""
        return self._deployment.model

    @property
    def served_model_names(self) -> tuple[str, ...]:
        """The names that HTTP clients may ask for. Replies carry the first."""
        return self._deployment.names

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._deployment.worker.max_length

    @property
    def max_running(self) -> int:
        """The most requests that run at once, over all replicas."""
        return self._deployment.max_running * len(self._tree.cores)

    @property
    def task(self) -> Literal["generate", "embed", "score"]:
        """What the model does. One that embeds can score too."""
        return pooling.task if (pooling := self._deployment.worker.model.pooling) else "generate"

    @property
    def fingerprint(self) -> str:
        """A digest of the weights, the tokenizer and the chat template.

        A call resumes only where it is the same.
        """
        return self._tree.switchboard.weights.version.fingerprint

    @property
    def media_fingerprint(self) -> str:
        """A digest of how images and videos are prepared.

        A call with media resumes only where it is the same.
        """
        return self._validator.media_fingerprint

    @property
    def weight_version(self) -> str:
        """The name of the weights that a new call gets."""
        return self._tree.switchboard.weights.version.name

    @property
    def media_kinds(self) -> tuple[MediaKind, ...]:
        """What a chat may hold beside text: "image", "video", both or neither."""
        return self._intake.media_kinds

    @property
    def memory_budget(self) -> MemoryBudget:
        """The host's memory budget. A server charges to it what it holds itself for a client."""
        return self._tree.budget

    def is_using_the_cpu(self) -> bool:
        """Whether a worker computes on the host's own cores now. Any thread may ask."""
        return self._tree.is_using_the_cpu()

    def on_account(self, account: Account) -> Self:
        """The same engine, with its calls made for this account's tenant, and charged to the account."""
        view = copy(self)
        view._account = account
        return view

    def repeatable(self, seed: int, local_time_s: int) -> Self:
        """The same engine, with this seed behind its unseeded calls, and this time for chat templates."""
        return self._with(Presets(seed, local_time_s))

    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a text or a list of token ids, or each of a list of them, however long that is.

        Raises RequestFailed if this call cannot be finished. An error about an item of a list has its
        `index`, and ends the rest. Cancelling the task frees its requests.
        """
        if items := list_items(prompt, options, is_chat=False):
            return await self._list_run().gather(items)
        return await self._complete(prompt, False, **options)

    async def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> Result:
        """Answer a conversation in OpenAI's form, or each of a list of them. Otherwise as `generate`."""
        if items := list_items(messages, options, is_chat=True):
            return await self._list_run().gather(items)
        return await self._complete(messages, True, **options)

    def map(self, items: Iterable[Any] | AsyncIterable[Any], **options: Any) -> AsyncGenerator[Outcome]:
        """Yield each item's index and its Result or its error, as it ends, in bounded memory.

        An item is a prompt, a conversation, or a mapping of `prompt` or `messages` and options of its own.
        Iterating raises EngineFailed, and what `items` raises. Closing the generator frees its requests.
        """
        return self._list_run().map(items, options)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """`generate`, delta by delta. Nothing is checked or queued until the stream is entered."""
        return self._stream(prompt, options, is_chat=False)

    def stream_chat(self, messages: Messages, **options: Any) -> Stream:
        """`chat`, delta by delta. Nothing is checked or queued until the stream is entered."""
        return self._stream(messages, options, is_chat=True)

    @_retried_when_full
    async def embed(self, input: Prompt, **options: Any) -> Embeddings:
        """Embed a text or a list of token ids, or each of a list of them. It takes a pooling model."""
        return await self._pooling_call(options).embed(input)

    @_retried_when_full
    async def score(self, queries: Texts, documents: Texts, **options: Any) -> Scores:
        """Score each document for the one query, or for its own. An embedding model gives their cosine."""
        return await self._pooling_call(options).score(queries, documents)

    @_retried_when_full
    async def rerank(
        self, query: str, documents: Texts, *, top_n: int | None = None, **options: Any
    ) -> Ranking:
        """`score`, with the best documents first."""
        return await self._pooling_call(options).rerank(query, documents, top_n)

    @_retried_when_full
    async def render(self, prompt: Prompt, **options: Any) -> list[Rendered]:
        """Check a call to `generate` without running it, and resolve each of its prompts."""
        return await self._render(prompt, options, is_chat=False)

    @_retried_when_full
    async def render_chat(self, messages: Messages, **options: Any) -> Rendered:
        """Check a call to `chat` without running it, and resolve it into a call to `generate`."""
        return (await self._render(messages, options, is_chat=True))[0]

    @_retried_when_full
    async def tokenize(
        self, text: str, *, add_special_tokens: bool = True, tenant: str = "", wait: bool = True
    ) -> list[int]:
        """The token ids of a text, which need not fit the context."""
        return await self._intake.tokenize(text, add_special_tokens, self._account_of(tenant, wait))

    @_retried_when_full
    async def tokenize_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The prompt of a chat, which need not fit the context."""
        with self._take_account(options).charge() as charge:
            return await self._intake.tokenize_chat(messages, options, charge)

    async def fetch_images(self, urls: Sequence[str], *, tenant: str = "") -> dict[str, bytes]:
        """Download the files of the URLs that are not data URLs, under the same rules as in a chat."""
        with self._account_of(tenant).charge() as charge:
            return await self._intake.fetch_images(urls, charge)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, special ones included. Any thread may call it."""
        self._validator.check_token_ids(token_ids, "token_ids")
        return self._tokenizer.decode(token_ids)

    def token_strings(self, token_ids: Sequence[int]) -> list[str]:
        """Each token's string in the vocabulary. Any thread may call it."""
        self._validator.check_token_ids(token_ids, "token_ids")
        return list(map(self._tokenizer.id_to_token, token_ids))

    def status(self) -> Status:
        """Workers, pool, requests and recent incidents. It never waits for a step."""
        return read_status(self._tree)

    def open_requests(self) -> list[OpenRequest]:
        """The requests that wait or run, oldest first, without their text."""
        return self._tree.requests.open_requests()

    def abort(self, request: int) -> bool:
        """Fail the call that this request belongs to, and return whether the request was open."""
        messages = self._tree.requests.abort(request)
        self._tree.post(*messages)
        return bool(messages)

    async def scale(self, replicas: int, *, drain_timeout: float = DRAIN_TIMEOUT_S) -> None:
        """Change the number of replicas. Calls carry on, and move off those that leave.

        If it raises, nothing has changed: RequestFailed if a new replica does not start, and TimeoutError if
        for `drain_timeout` seconds the requests cannot move.
        """
        count = read_field("replicas", replicas, Annotated[int, Meta(ge=1)])
        timeout_s = read_field("drain_timeout", drain_timeout, Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_S)])
        await self._tree.scale(count, timeout_s)
        self._validator.replicas = count

    @property
    def takes_adapters(self) -> bool:
        """Whether it was opened with `enable_lora`."""
        return self._deployment.worker.lora is not None

    @property
    def lora_adapters(self) -> Mapping[str, LoraAdapter]:
        """The adapters that are loaded now, by the name that a call gives as `adapter`."""
        return MappingProxyType(self._adapters.loaded)

    async def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Read a PEFT adapter from a folder or the hub. With `load_inplace`, it replaces its namesake.

        If it raises, nothing has changed: InvalidRequest says why the adapter cannot be served.
        """
        await self._adapters.load(
            name, path, self._tree.switchboard.weights.spec.folder, may_replace=load_inplace
        )

    def unload_lora_adapter(self, name: str) -> None:
        """New calls can no longer name it. The open requests that have it carry on."""
        self._adapters.unload(name)

    def metrics(self, *, tenants: Container[str] | None = None) -> str:
        """The metrics in Prometheus' text format. With `tenants`, the other tenants' series are left out."""
        text, lora = self._tree.metrics.render(self.status(), tenants), self._deployment.worker.lora
        return text + render_lora(lora, self._tree.requests) if lora else text

    async def wait_failed(self) -> str:
        """Wait until the engine has given up or been closed, and return why."""
        await self._tree.ended.wait()
        return self._tree.failure

    def _account_of(self, tenant: object, wait: object = None) -> Account:
        name = read_field("tenant", "" if tenant is None else tenant, TenantName)
        may_wait = wait is None or read_field("wait", wait, bool)
        return self._account or Account(self._tree.budget, name, may_wait=may_wait)

    def _take_account(self, options: dict[str, Any]) -> Account:
        return self._account_of(options.pop("tenant", None), options.pop("wait", None))

    def _call(
        self, prompt: object, options: Mapping[str, Any], charge: Charge, is_chat: bool
    ) -> UncheckedCall:
        return UncheckedCall(prompt, options, charge, is_chat, self._presets)

    def _with(self, presets: Presets) -> Self:
        view = copy(self)
        view._presets = presets
        return view

    def _list_run(self) -> ListRun:
        own = self._presets

        async def complete(item: Item, presets: Presets) -> Result:
            return await self._with(presets)._complete(item.prompt, item.is_chat, **item.options)

        async def check(item: Item, presets: Presets) -> None:
            await self._with(presets)._check_only(item.prompt, item.is_chat, **item.options)

        seed = self._validator.draw_seed() if own.seed is None else own.seed
        shared = Presets(seed, own.local_time_s, self._tree.requests.new_group(), is_item=True)
        return ListRun(complete, check, window_for(self.max_running), shared)

    @_retried_when_full
    async def _complete(self, prompt: object, is_chat: bool, /, **options: Any) -> Result:
        async with self._stream(prompt, options, is_chat=is_chat) as stream:
            return await stream.result()

    @_retried_when_full
    async def _check_only(self, prompt: object, is_chat: bool, /, **options: Any) -> None:
        if is_chat and take_media(prompt, self.media_kinds)[1]:
            return  # its URLs would be fetched twice
        with self._take_account(options).charge() as charge:
            await self._intake.check(self._call(prompt, options, charge, is_chat), will_run=False)

    def _pooling_call(self, options: dict[str, Any]) -> PoolingCall:
        if not (inputs := self._validator.pooling):
            raise InvalidRequest(
                "This model only generates; serve a pooling model, or use --convert embed.",
                "model",
            )
        account = self._take_account(options)
        deployment = self._deployment
        open_stream = partial(self.on_account(account)._stream, is_chat=False)
        places = deployment.max_running + deployment.settings.max_num_queued_reqs
        is_a_servers = self._account is not None and not account.may_wait
        return PoolingCall(
            inputs, options, open_stream, account, places, self._line if is_a_servers else None
        )

    def _stream(self, prompt: object, options: dict[str, Any], *, is_chat: bool) -> Stream:
        charge = self._take_account(options).charge()

        async def start_with_room(record: RequestRecord | None) -> list[Request]:
            attempt = partial(self._intake.submit, self._call(prompt, options, charge, is_chat), record)
            return await self._line.keep_trying(
                attempt, lambda: charge.account.may_wait and charge.start_over()
            )

        return Stream(
            start=start_with_room,
            stop=self._tree.stop,
            tokenizer=self._tokenizer,
            queue_timeout_s=self._deployment.settings.queue_timeout,
            turns=self._readers,
            charge=charge,
            timings=self._tree.requests.timings,
            validate=partial(self._intake.grammars.validate, charge.account.tenant),
            paused_s=self._tree.gate.paused_s,
            # An item of a list waits behind the other items, so it times out only if the engine stands still.
            is_excused=self._line.watch() if self._presets.is_item else lambda: False,
        )

    async def _render(self, prompt: object, options: dict[str, Any], *, is_chat: bool) -> list[Rendered]:
        with self._take_account(options).charge() as charge:
            valids = await self._intake.check(self._call(prompt, options, charge, is_chat), will_run=False)
            return self._validator.rendered(valids, options, is_chat=is_chat)


@asynccontextmanager
async def open_engine(
    model: str, settings: EngineSettings, worker_command: Sequence[str] = WORKER_COMMAND
) -> AsyncIterator[Engine]:
    """`Engine.open`, for the commands. The chaos harness hands in a worker of its own."""
    async with start_tree(model, settings, worker_command) as (tree, prepared):
        intake = Intake(prepared.deployment, prepared.tokenizer, prepared.generation, tree)
        await intake.validator.adapters.load_initial()
        await tree.start()
        async with aclosing(intake.grammars), aclosing(intake.media_loader):
            yield Engine(intake)
