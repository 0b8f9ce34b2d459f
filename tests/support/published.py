"""Where the published configs and chat templates are. They are not part of the repository."""

from pathlib import Path

QWEN_FILES = Path(__file__).parents[3] / "shared" / "qwen"
FAMILY_FILES = QWEN_FILES.parent / "families" / "configs"
