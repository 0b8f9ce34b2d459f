"""Where drafts come from. A drafter can change how fast tokens come, and never which."""

from ninelives.gpu.worker.drafts.interface import Drafter
from ninelives.gpu.worker.drafts.mtp import MtpDrafter
from ninelives.gpu.worker.drafts.ngram import NgramDrafter
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.kernels.interface import T
from ninelives.specs.worker import WorkerSpec


def open_drafter(spec: WorkerSpec, loaded: LoadedModel[T]) -> Drafter[T] | None:
    if spec.speculation is None:
        return None
    head = loaded.model.draft_head
    return MtpDrafter(spec, loaded, head) if head else NgramDrafter(spec, spec.speculation, loaded.kernels)
