"""Keeps torch out of a command's own process. Workers are other processes, and may import it."""

import sys


def hide_torch() -> None:
    """transformers reads configs and tokenizers without torch, but imports it if it can find it.

    That takes longer than all the rest of a start. The library hides nothing, as the process is not its own.
    """
    if "transformers" not in sys.modules:  # or it has already looked
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # None bars the import
