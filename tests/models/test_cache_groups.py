"""Layers with heads of their own get a pool of their own. The oracle is made of transformers' layers."""

import copy

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaAttention

from ninelives.config.files import read_model
from ninelives.models.manifest import manifest
from ninelives.specs.model import AttentionSpec
from ninelives.specs.sharding import Indivisible, share_out
from tests.gpu.ranks.grouping import open_ranks
from tests.gpu.worker import driving
from tests.gpu.worker.driving import BACKENDS, Host, Request, random_tokens
from tests.support.tiny import write_tiny
from tests.support.tiny_oracle import load_oracle

OTHER = AttentionSpec(layers=(1,), num_heads=6, num_kv_heads=1, head_dim=16)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    folder = write_tiny(tmp_path_factory.mktemp("mixed"), **sizes)
    oracle = load_oracle(folder)
    config = copy.copy(oracle.config)
    config.num_attention_heads, config.num_key_value_heads = OTHER.num_heads, OTHER.num_kv_heads
    torch.manual_seed(0)
    oracle.model.layers[1].self_attn = LlamaAttention(config, 1).eval()
    save_file({name: one.clone() for name, one in oracle.state_dict().items()}, folder / "model.safetensors")
    return folder, oracle


@pytest.fixture
def declared(monkeypatch):
    def read(folder):
        spec, generation = read_model(folder)
        return replace(spec, other_attention=(OTHER,)), generation

    monkeypatch.setattr(driving, "read_model", read)


def check(host, oracle):
    donor = Request(random_tokens(37))
    host.generate([donor, Request(random_tokens(3, 1))], 5, chunk=11)
    host.generate([hit := host.after_hit(donor, pages=2)], 5)
    with torch.no_grad():
        expected = oracle(torch.tensor([donor.tokens]), use_cache=False).logits[0].log_softmax(1)
    assert hit.tokens == donor.tokens
    for at, score in (*donor.scores.items(), *hit.scores.items()):
        assert score.logprob == pytest.approx(float(expected[at - 1, donor.tokens[at]]), abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_layer_with_other_heads_matches_transformers(mixed, declared, backend):
    check(Host(mixed[0], backend), mixed[1])


@pytest.mark.slow
def test_ranks_share_each_group_by_its_own_heads(mixed, declared):
    with open_ranks(2) as ranks:
        check(ranks.host(mixed[0]), mixed[1])


def test_the_forecast_and_the_shares_count_every_group(mixed):
    folder, oracle = mixed
    spec = replace(read_model(folder)[0], other_attention=(replace(OTHER, dtype="float16"),))
    shapes = {name: tuple(tensor.shape) for name, tensor in oracle.state_dict().items()}
    assert all(tensor.shape == shapes[tensor.name] for tensor in manifest(spec))
    assert spec.kv_bytes_per_token("float32") == 2 * (2 * 2 * 16 * 4) + 2 * 1 * 16 * 2
    with pytest.raises(Indivisible, match="6 attention heads"):
        share_out(spec, 4)
