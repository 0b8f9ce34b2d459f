"""The progress bar of the first load. It shows only on a terminal."""

from typing import NoReturn

from tqdm import tqdm

from ninelives.messages.workers import Starting


class LoadingBar:
    """One bar over all the replicas, which each read the same number of bytes."""

    def __init__(self, replicas: int) -> None:
        self._done_bytes = [0] * replicas
        self._bar: tqdm[NoReturn] | None = None

    def show(self, replica: int, progress: Starting) -> None:
        if not progress.total_bytes:
            return  # the worker is still importing or compiling
        if self._bar is None:
            size = progress.total_bytes * len(self._done_bytes)
            self._bar = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, disable=None)
        self._done_bytes[replica] = progress.done_bytes
        self._bar.update(sum(self._done_bytes) - self._bar.n)

    def close(self, *, is_loaded: bool) -> None:
        if self._bar is not None:
            if is_loaded:
                self._bar.update((self._bar.total or 0) - self._bar.n)
            self._bar.close()
