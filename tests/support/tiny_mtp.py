"""Qwen3.5's draft head out of transformers' own layers, and a tiny hybrid that is trained with one."""

import copy
import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from tests.support.tiny import write_tiny, write_weights
from tests.support.tiny_oracle import load_oracle, with_experts_stacked

SYMBOLS = range(20, 28)
_RULE = {(a, b): random.Random(100 * a).sample(SYMBOLS, 8)[b - 20] for a in SYMBOLS for b in SYMBOLS}


class OracleHead(nn.Module):
    """As published: the tokens are shifted left by one, and the positions are those of the hidden states."""

    def __init__(self, model, folder):
        super().__init__()
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.decoder = type(model.model)(config)
        self.decoder.embed_tokens = None
        self.pre_fc_norm_embedding = copy.deepcopy(model.model.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(model.model.norm)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        stored = load_file(Path(folder, "model.safetensors"))
        tensors = {name[4:]: tensor.float() for name, tensor in stored.items() if name.startswith("mtp.")}
        self.load_state_dict({_own_name(name): x for name, x in with_experts_stacked(tensors).items()})

    def forward(self, next_embeddings, hidden):
        both = [self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(hidden)]
        return self.decoder(inputs_embeds=self.fc(torch.cat(both, -1)), use_cache=False).last_hidden_state


def _own_name(name):
    return f"decoder.{name}" if name.startswith(("layers.", "norm.")) else name


@torch.no_grad()
def draft_logits(model, head, log, drafts):
    """The logits from which each of the drafts after the log is picked."""
    hidden, tokens, logits = model.model(torch.tensor([log[:-1]])).last_hidden_state, list(log[1:]), []
    for draft in drafts:
        last = head(model.model.embed_tokens(torch.tensor([tokens])), hidden)[:, -1:]
        logits.append(model.lm_head(last)[0, 0])
        hidden, tokens = torch.cat([hidden, last], 1), [*tokens, draft]
    return torch.stack(logits)


def sentence(rng, length):
    """Each symbol follows from the two before it, and from neither alone. So a head needs both its inputs."""
    tokens = rng.choices(SYMBOLS, k=2)
    while len(tokens) < length:
        tokens.append(_RULE[tokens[-2], tokens[-1]])
    return tokens


def write_trained(folder, steps=120):
    kinds = ["linear_attention", "full_attention"]
    write_tiny(folder, "qwen3_5", num_hidden_layers=2, layer_types=kinds)
    model, rng = load_oracle(folder), random.Random(0)
    head = OracleHead(model, folder)
    optimiser = torch.optim.Adam([*model.parameters(), *head.parameters()], 4e-3)
    for _ in range(steps):
        tokens = torch.tensor([sentence(rng, 32) for _ in range(8)])
        hidden, loss = model.model(tokens, use_cache=False).last_hidden_state, 0
        for ahead in (1, 2, 3):  # the model, the head, and the head on its own output
            if ahead > 1:
                hidden = head(model.model.embed_tokens(tokens[:, ahead - 1 :]), hidden[:, :-1])
            loss += functional.cross_entropy(model.lm_head(hidden[:, 1:-1]).mT, tokens[:, ahead + 1 :])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    tensors = load_file(Path(folder, "model.safetensors"))
    tensors |= {f"model.language_model.{name}": x for name, x in model.model.state_dict().items()}
    tensors |= {f"mtp.{name.removeprefix('decoder.')}": x for name, x in head.state_dict().items()}
    write_weights(Path(folder), {name: x.clone() for name, x in tensors.items()}, 1)
    return folder
