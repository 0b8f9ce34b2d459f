"""The public Engine."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from ninelives.actors.turns import Turns
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings, read_settings
from ninelives.lifecycle.grammars import GrammarChecker
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import Rendered, Result
from ninelives.lifecycle.stream import READERS_PER_PASS, Stream
from ninelives.lifecycle.validation import Validator, ValidRequest
from ninelives.observe.status import Status
from ninelives.startup import start_tree
from ninelives.text.tokenizer import Tokenizer
from ninelives.tree import Tree

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Messages = Sequence[Mapping[str, Any]]
Validate = Callable[[], list[ValidRequest]]
T = TypeVar("T")

WORKER_COMMAND = ("ninelives.gpu.worker",)
INLINE_SIZE = 2048  # characters or token ids; a larger input is prepared in a thread
PREPARING_THREADS = 4
_BULKY_OPTIONS = (
    "chat_template_kwargs",
    "documents",
    "tools",
    "tool_choice",
    "structured_outputs",
    "bad_words",
)


class Engine:
    """A model behind supervised actors. Get one from `Engine.open`, and use it on that event loop.

    The options of a call are those of docs/library.md, by name. Bad input raises InvalidRequest.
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
        self._threads = anyio.CapacityLimiter(PREPARING_THREADS)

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
        return self._deployment.names

    @property
    def max_model_len(self) -> int:
        return self._deployment.worker.max_length

    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a text or a list of token ids, or each of a list of them."""
        async with self.stream(prompt, **options) as stream:
            return await stream.result()

    async def chat(self, messages: Messages, **options: Any) -> Result:
        """Answer a conversation, rendered by the model's chat template."""
        async with self.stream_chat(messages, **options) as stream:
            return await stream.result()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """`generate`, delta by delta."""
        return self._stream(partial(self._validator.completion, prompt, options), _is_light(prompt, options))

    def stream_chat(self, messages: Messages, **options: Any) -> Stream:
        """`chat`, delta by delta."""
        return self._stream(partial(self._validator.chat, messages, options), _is_light(messages, options))

    async def render(self, prompt: Prompt, **options: Any) -> list[Rendered]:
        """Check a call to `generate` without running it, and resolve each of its prompts."""
        valids = await self._admit(
            partial(self._validator.completion, prompt, options), _is_light(prompt, options), will_run=False
        )
        return self._validator.rendered(valids, options, is_chat=False)

    async def render_chat(self, messages: Messages, **options: Any) -> Rendered:
        """Check a call to `chat` without running it, and resolve it into a call to `generate`."""
        valids = await self._admit(
            partial(self._validator.chat, messages, options), _is_light(messages, options), will_run=False
        )
        return self._validator.rendered(valids, options, is_chat=True)[0]

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text need not fit the context."""
        with self._preparing():
            return await self._run(
                partial(self._validator.tokenize, text, add_special_tokens), _is_small(text)
            )

    async def tokenize_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The prompt of a chat, which need not fit the context."""
        with self._preparing():
            work = partial(self._validator.tokenize_chat, messages, options)
            return await self._run(work, _is_light(messages, options))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, special ones included."""
        self._validator.check_token_ids(token_ids, "token_ids")
        return self._tokenizer.decode(token_ids)

    def token_strings(self, token_ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it."""
        self._validator.check_token_ids(token_ids, "token_ids")
        return list(map(self._tokenizer.name_of, token_ids))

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

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        self._tree.requests.begin_preparing()
        try:
            yield
        finally:
            self._tree.requests.end_preparing()

    async def _run(self, work: Callable[[], T], is_small: bool) -> T:
        return work() if is_small else await anyio.to_thread.run_sync(work, limiter=self._threads)

    async def _prepare(self, validate: Validate, is_small: bool) -> list[ValidRequest]:
        return await self._run(validate, is_small)

    async def _admit(
        self, validate: Validate, is_small: bool, *, will_run: bool = True
    ) -> list[ValidRequest]:
        with self._preparing():
            valids = await self._prepare(validate, is_small)
            if recipe := valids[0].recipe:
                await self._grammars.check(recipe, len(valids), will_run=will_run)
        return valids

    def _stream(self, validate: Validate, is_small: bool) -> Stream:
        async def start() -> list[Request]:
            return self._tree.submit(await self._admit(validate, is_small))

        timeout_s = self._deployment.settings.queue_timeout
        return Stream(start, self._tree.stop, self._tokenizer, timeout_s, self._readers)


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


def _is_light(subject: object, options: Mapping[str, Any]) -> bool:
    return _is_small(subject) and not any(options.get(name) for name in _BULKY_OPTIONS)


def _is_small(value: object, depth: int = 0) -> bool:
    """Whether preparing an input takes less time than handing it to a thread."""
    if isinstance(value, str):
        return len(value) <= INLINE_SIZE >> depth
    if isinstance(value, Mapping) and len(value) <= 4:
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return not isinstance(value, Mapping)
    if depth == 0 and len(value) <= INLINE_SIZE and set(map(type, value)) == {int}:
        return True
    return depth < 2 and len(value) <= 8 and all(_is_small(item, depth + 1) for item in value)
