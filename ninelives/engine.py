"""The public Engine."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from copy import copy
from functools import partial
from typing import Annotated, Any, Self, TypeVar

from msgspec import Meta

from ninelives.actors.threads import Threads
from ninelives.actors.turns import Turns
from ninelives.config.fields import read_field
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings, read_settings
from ninelives.lifecycle.grammars import GrammarChecker
from ninelives.lifecycle.options import LARGE_OPTIONS
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import Rendered, Result
from ninelives.lifecycle.stream import READERS_PER_PASS, Stream
from ninelives.lifecycle.validation import Validator, ValidRequest
from ninelives.observe.status import Status
from ninelives.startup import start_tree
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]  # each sequence a list or a tuple
Messages = Sequence[Mapping[str, Any]]
ValidateCall = Callable[[object, Mapping[str, Any]], list[ValidRequest]]  # Validator.completion or .chat
Validate = Callable[[], list[ValidRequest]]
T = TypeVar("T")
TenantName = Annotated[str, Meta(max_length=256)]

WORKER_COMMAND = ("ninelives.gpu.worker",)
INLINE_SIZE = 2048  # characters or token ids; a larger input is prepared in a thread
PREPARING_THREADS = 4


class Engine:
    """A model behind supervised actors. Get one from `Engine.open`, and use it on that event loop.

    The options of a call are the fields of `Options`, by name. Any call raises InvalidRequest for bad input,
    EngineBusy if it should be tried again later, and EngineFailed once the engine has given up or been
    closed. A crash of the worker raises nothing: calls pause, and then carry on.
    """

    def __init__(
        self, deployment: Deployment, tokenizer: Tokenizer, generation: Mapping[str, Any], tree: Tree
    ) -> None:
        self._deployment = deployment
        self._tokenizer = tokenizer
        self._validator = Validator(deployment, tokenizer, generation)
        self._grammars = GrammarChecker(deployment.worker.vocabulary)
        self._tree = tree
        self._readers = Turns(READERS_PER_PASS)
        self._threads = Threads(PREPARING_THREADS)
        self._loop = asyncio.get_running_loop()
        self._tenant = ""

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

    def for_tenant(self, tenant: str) -> Self:
        """The same engine, with this as the `tenant` of its calls."""
        view = copy(self)
        view._tenant = read_field("tenant", tenant, TenantName)
        return view

    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a text or a list of token ids, or each of a list of them.

        Raises RequestFailed if this call cannot be finished. Cancelling the task frees its requests.
        """
        async with self.stream(prompt, **options) as stream:
            return await stream.result()

    async def chat(self, messages: Messages, **options: Any) -> Result:
        """Answer a conversation in OpenAI's form, through the chat template. Otherwise as `generate`."""
        async with self.stream_chat(messages, **options) as stream:
            return await stream.result()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """`generate`, delta by delta. Nothing is checked or queued until the stream is entered."""
        return self._stream(self._validator.completion, prompt, options)

    def stream_chat(self, messages: Messages, **options: Any) -> Stream:
        """`chat`, delta by delta. Nothing is checked or queued until the stream is entered."""
        return self._stream(self._validator.chat, messages, options)

    async def render(self, prompt: Prompt, **options: Any) -> list[Rendered]:
        """Check a call to `generate` without running it, and resolve each of its prompts."""
        valids = await self._check(self._validator.completion, prompt, options, will_run=False)
        return self._validator.rendered(valids, options, is_chat=False)

    async def render_chat(self, messages: Messages, **options: Any) -> Rendered:
        """Check a call to `chat` without running it, and resolve it into a call to `generate`."""
        valids = await self._check(self._validator.chat, messages, options, will_run=False)
        return self._validator.rendered(valids, options, is_chat=True)[0]

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, which need not fit the context."""
        with self._preparing():
            work = partial(self._validator.tokenize, text, add_special_tokens)
            return await self._compute(work, _is_small(text))

    async def tokenize_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The prompt of a chat, which need not fit the context."""
        with self._preparing():
            work = partial(self._validator.tokenize_chat, messages, options)
            return await self._compute(work, _is_small_call(messages, options))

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
        return self._tree.status()

    def metrics(self) -> str:
        """The metrics in Prometheus' text format."""
        return self._tree.metrics.render(self.status())

    async def wait_failed(self) -> str:
        """Wait until the engine has given up or been closed, and return why."""
        await self._tree.ended.wait()
        return self._tree.failure

    def _stream(self, validate: ValidateCall, prompt: object, options: Mapping[str, Any]) -> Stream:
        async def start() -> list[Request]:
            rest = dict(options)
            tenant = read_field("tenant", rest.pop("tenant", None) or self._tenant, TenantName)
            return self._tree.submit(await self._check(validate, prompt, rest, will_run=True), tenant)

        timeout_s = self._deployment.settings.queue_timeout
        return Stream(start, self._tree.stop, self._tokenizer, timeout_s, self._readers)

    async def _check(
        self, validate: ValidateCall, prompt: object, options: Mapping[str, Any], *, will_run: bool
    ) -> list[ValidRequest]:
        """Validate a call, and check its grammar in the sandbox."""
        with self._preparing():
            valids = await self._prepare(partial(validate, prompt, options), _is_small_call(prompt, options))
            if grammar_spec := valids[0].grammar_spec:
                await self._grammars.check(grammar_spec, len(valids), will_run=will_run)
        return valids

    async def _prepare(self, validate: Validate, is_small: bool) -> list[ValidRequest]:
        """The simulator overrides this, since a thread would leave its virtual time."""
        return await self._compute(validate, is_small)

    async def _compute(self, work: Callable[[], T], is_small: bool) -> T:
        return work() if is_small else await self._threads.run(work)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Count as an open request meanwhile, so that the limit on those also bounds the threads' queue."""
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "This engine was opened on another event loop; hand the call to that one, "
                "as with asyncio.run_coroutine_threadsafe."
            )
        self._tree.requests.begin_preparing()
        try:
            yield
        finally:
            self._tree.requests.end_preparing()


@asynccontextmanager
async def open_engine(
    model: str, settings: EngineSettings, worker_command: Sequence[str] = WORKER_COMMAND
) -> AsyncIterator[Engine]:
    """`Engine.open`, for the commands. The chaos harness hands in a worker of its own."""
    async with start_tree(model, settings, worker_command) as (tree, prepared):
        engine = Engine(*prepared, tree)
        await tree.start()
        async with aclosing(engine._grammars):
            yield engine


def _is_small_call(prompt: object, options: Mapping[str, Any]) -> bool:
    return _is_small(prompt) and not any(_has_content(options.get(name)) for name in LARGE_OPTIONS)


def _has_content(value: object) -> bool:
    """The value is unchecked, and an array refuses to be true or false."""
    return bool(value) if isinstance(value, str | list | tuple | dict) else value is not None


def _is_small(value: object, depth: int = 0) -> bool:
    """Whether preparing an input takes less time than handing it to a thread.

    That is a short text or list of token ids, or a few short prompts or plain messages.
    """
    if isinstance(value, str):
        return len(value) <= INLINE_SIZE >> depth
    if isinstance(value, Mapping) and len(value) <= 4:
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    if depth == 0 and len(value) <= INLINE_SIZE and set(map(type, value)) == {int}:
        return True
    return depth < 2 and len(value) <= 8 and all(_is_small(item, depth + 1) for item in value)
