"""What prefill and encoding cost, and how much a CPU can do in a step without stalling the streams."""

from math import inf

from ninelives.config.resolve import Deployment
from ninelives.messages.scheduling import PrefillBudget
from ninelives.scheduler.encoder import EncoderPolicy
from ninelives.specs.device import is_on_cuda
from ninelives.specs.encoder import cache_tokens
from ninelives.specs.model import ModelSpec

MAX_STALL_S = 0.9
THREAD_FLOPS = 50e9  # a second, which is what the kernels reach on a slow server core


def default_prefill_budget(deployment: Deployment, threads: int) -> PrefillBudget | None:
    """`threads` are the machine's. None on a GPU, or if the user's flags decide the size of a step."""
    settings, worker = deployment.settings, deployment.worker
    if settings.max_num_batched_tokens or not settings.enable_chunked_prefill or is_on_cuda(worker.kernels):
        return None
    model, own_threads = worker.local, max(1, threads // worker.neighbours)
    return PrefillBudget(MAX_STALL_S * THREAD_FLOPS * own_threads, _token_flops(model), _context_flops(model))


def encoder_policy(model: ModelSpec, budget: PrefillBudget | None) -> EncoderPolicy:
    if model.vision is None:
        return EncoderPolicy()
    return EncoderPolicy(
        span_flops=model.vision.flops,
        token_flops=_token_flops(model),
        max_step_flops=budget.flops_left if budget else inf,
        cache_tokens=cache_tokens(model),
        is_bidirectional=model.vision.is_bidirectional,
    )


def _token_flops(model: ModelSpec) -> int:
    """Two FLOPs for each weight that a prompt token is multiplied by, which leaves out the LM head."""
    recurrent, experts = model.recurrent, model.experts
    heads = (2 + model.attention_gate) * model.num_heads + 2 * model.num_kv_heads
    width = (
        model.attention_layers * heads * model.head_dim
        + len(recurrent.layers) * (recurrent.channels + 2 * recurrent.value_width)
        + len(experts.layers) * 3 * (experts.per_token * experts.width + experts.shared_width)
        + (model.num_layers - len(experts.layers)) * 3 * model.mlp_width
    )
    return 2 * model.hidden_size * width


def _context_flops(model: ModelSpec) -> int:
    """What each earlier position adds to that: a key and a value for every head."""
    return 4 * model.attention_layers * model.num_heads * model.head_dim
