"""The part of the public Engine that a trainer uses: new weights, pause and sleep."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta

from ninelives.config.fields import read_field
from ninelives.core.switchboard import PauseMode, WakeTag
from ninelives.messages.weights import MAX_NAME_CHARS
from ninelives.tree import Tree

DRAIN_TIMEOUT_S = 120.0
LOAD_TIMEOUT_S = 600.0
MAX_TIMEOUT_S = 86400

_Timeout = Annotated[float, Meta(ge=0, le=MAX_TIMEOUT_S)]
_Folder = Annotated[str, Meta(min_length=1, max_length=4096)]
_Name = Annotated[str, Meta(pattern=r"^[ -~]+\Z", max_length=MAX_NAME_CHARS)]


class Controls:
    """Updates, pauses and sleeps run one at a time, in order. Cancelling the caller does not stop one."""

    _tree: Tree

    @property
    def is_paused(self) -> bool:
        """True from `pause` until `resume`."""
        return self._tree.switchboard.is_paused

    @property
    def is_sleeping(self) -> bool:
        """True from `sleep` until every tag has been woken."""
        return self._tree.switchboard.sleep_level is not None

    async def update_weights(
        self,
        folder: str | os.PathLike[str],
        *,
        weight_version: str | None = None,
        drain_timeout: float = DRAIN_TIMEOUT_S,
        load_timeout: float = LOAD_TIMEOUT_S,
    ) -> str:
        """Switch to a checkpoint of the same model, and return the name that results give its weights.

        Calls that have begun get `drain_timeout` seconds to finish on the old weights, and then fail with
        WeightsChanged. The others wait for the new ones. If it raises, the old weights still serve:
        InvalidRequest if the files are unfit, and RequestFailed if a worker cannot load them.
        """
        version = await self._tree.switchboard.update(
            read_field("folder", os.fspath(folder) if isinstance(folder, os.PathLike) else folder, _Folder),
            read_field("weight_version", weight_version, _Name | None),
            read_field("drain_timeout", drain_timeout, _Timeout),
            read_field("load_timeout", load_timeout, _Timeout),
        )
        return version.name

    async def pause(
        self, mode: PauseMode = "abort", *, clear_cache: bool = True, drain_timeout: float = DRAIN_TIMEOUT_S
    ) -> None:
        """Run nothing until `resume`. New calls wait.

        "abort" fails the open calls with RequestFailed. "keep" holds them, and clears no cache. "wait" lets
        those that have begun finish, and holds what is left after `drain_timeout` seconds.
        """
        await self._tree.switchboard.pause(
            read_field("mode", mode, PauseMode),
            read_field("drain_timeout", drain_timeout, _Timeout),
            clears_cache=read_field("clear_cache", clear_cache, bool),
        )

    async def resume(self) -> None:
        """End a pause."""
        await self._tree.switchboard.resume()

    async def sleep(
        self, level: int = 1, mode: PauseMode = "abort", *, drain_timeout: float = DRAIN_TIMEOUT_S
    ) -> None:
        """Stop as `pause` does, until `wake_up`, and give memory back.

        Level 0 gives none. Level 1 ends the workers, frees the cache, and keeps the weights in the host's
        memory. Level 2 frees those too. Both need `enable_sleep_mode`.
        """
        await self._tree.switchboard.sleep(
            read_field("level", level, Literal[0, 1, 2]),
            read_field("mode", mode, PauseMode),
            read_field("drain_timeout", drain_timeout, _Timeout),
        )

    async def wake_up(self, tags: Sequence[WakeTag] | None = None) -> None:
        """Wake these parts, or all. If it raises RequestFailed, the engine is still asleep."""
        woken = read_field("tags", tags, set[WakeTag] | None)
        await self._tree.switchboard.wake_up(woken or set(get_args(WakeTag)))

    def reset_prefix_cache(self, *, reset_running_requests: bool = False) -> bool:
        """Empty the prefix cache. While requests run it returns False, unless those may be recomputed."""
        recalls = read_field("reset_running_requests", reset_running_requests, bool)
        return self._tree.switchboard.reset_prefix_cache(recalls=recalls)
