"""vLLM's gauge of the adapters in use, by which a gateway sends a call where its adapter is."""

import time

from ninelives.lifecycle.states import State
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.observe.exposition import Family, labels
from ninelives.specs.lora import LoraSpec

LORA_INFO = Family(
    "vllm:lora_requests_info", "gauge", "The adapters of the open requests, as labels. The value is the time."
)


def render_lora(lora: LoraSpec, requests: RequestSupervisor) -> str:
    running, waiting = (
        ",".join(sorted({adapter.name for adapter in requests.adapters(state)}))
        for state in (State.RUNNING, State.QUEUED)
    )
    named = labels(max_lora=lora.slots, running_lora_adapters=running, waiting_lora_adapters=waiting)
    return LORA_INFO.render([f"{LORA_INFO.name}{named} {time.time()}\n"])
