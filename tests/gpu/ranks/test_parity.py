"""Whole models on real gloo ranks, against transformers in fp32."""

import pytest

from ninelives.messages.steps import Sampling
from ninelives.specs.speculation import Speculation
from tests.gpu.ranks.grouping import open_ranks
from tests.gpu.worker.driving import BACKENDS, Host, Request, canary_of, random_tokens, worker_spec
from tests.models.test_parity import TINY, largest_error, smol  # noqa: F401 (a fixture)
from tests.support.tiny import write_tiny

# Two ranks have a KV head and a key head each, and four share them. Seven experts never divide.
WIDTHS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 20}
HYBRID_WIDTHS = WIDTHS | {"head_dim": 36, "linear_value_head_dim": 40}
MODELS = {name: model for name, model in TINY.items() if not name.startswith(("llama3", "yarn", "linear"))}
MODELS |= {
    "uneven-heads": ("qwen3_5_moe", {
        "num_attention_heads": 15, "num_key_value_heads": 5, "linear_num_key_heads": 7,
        "linear_num_value_heads": 14, "vocab_size": 331, "quant": "fp8",
    }),
    "one-kv-head": ("qwen3_5", {"num_key_value_heads": 1, "linear_num_key_heads": 1}),
}  # fmt: skip
QUICK = ("qwen2", "biases", "qwen3_moe-gptq", "qwen3_5_moe", "qwen3_5_moe-gptq_act_order", "uneven-heads")


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def ranks(request):
    with open_ranks(request.param) as group:
        yield group


def write_model(folder, name):
    kind, settings = MODELS[name]
    widths = HYBRID_WIDTHS if kind.startswith("qwen3_5") else WIDTHS
    if name == "biases":
        settings = settings | {"num_key_value_heads": 8}
    return write_tiny(folder, kind, **widths | settings)


def ways_for(name):
    return (False, True) if any(word in MODELS[name][0] for word in ("moe", "oss", "minimax")) else (False,)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_tiny_models_match_transformers(tmp_path, ranks, name):
    folder, requests = write_model(tmp_path, name), []
    for kernels in BACKENDS:
        for by_expert in ways_for(name):
            batch = [Request(random_tokens(length, length)) for length in (1, 40)]
            ranks.host(folder, kernels, expert_parallel=by_expert).generate(batch, 2, chunk=25)
            assert all(list(request.scores) == list(range(1, len(request.tokens))) for request in batch)
            requests += batch
    assert largest_error(folder, requests) < 1e-3


def speculate(host):
    """Return the requests, and how many tokens each row of each step gave."""
    sampling = Sampling(seed=5, logprobs=3, top_k=12, allowed_token_ids=tuple(range(20, 26)))
    requests = [Request(random_tokens(length, length, below=26), sampling) for length in (5, 20)]
    host.step(requests)
    steps = [host.step(requests, drafts=3) for _ in range(8)]
    return requests, [(row.drafted, len(row.tokens)) for rows in steps for row in rows]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("llama", "ngram"),
        ("qwen3_5", "ngram"),
        ("qwen3_5_moe-fp8", "mtp"),
        pytest.param("qwen3_moe-gptq", "ngram", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "mtp", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe-gptq", "mtp", marks=pytest.mark.slow),
    ],
)
def test_drafts_are_those_of_one_rank_and_change_nothing(tmp_path, monkeypatch, ranks, name, method):
    folder = write_model(tmp_path, name)
    speculation = Speculation(method=method, drafts=3, longest_match=2)
    _, expected = speculate(Host(folder, speculation=speculation))
    assert any(tokens > 1 for _, tokens in expected)
    assert any(drafted >= tokens for drafted, tokens in expected)
    for by_expert in ways_for(name):
        requests, found = speculate(ranks.host(folder, speculation=speculation, expert_parallel=by_expert))
        assert found == expected
        assert largest_error(folder, requests) < 1e-3


def test_a_row_does_not_depend_on_its_batch_or_its_chunks(tmp_path, ranks):
    host = ranks.host(write_model(tmp_path, "qwen3_5_moe"))
    alone, crowded = Request(random_tokens(60)), Request(random_tokens(60))
    host.generate([alone], 4, chunk=7)
    host.generate([Request(random_tokens(200, 1)), crowded], 4)
    assert (alone.tokens, alone.scores) == (crowded.tokens, crowded.scores)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_moe-fp8", "qwen3_5_moe-gptq_act_order"])
def test_dummy_weights_are_those_of_one_rank(tmp_path, ranks, name):
    folder = write_model(tmp_path, name)
    ranks.host(folder, load_format="dummy")
    assert ranks.canary == pytest.approx(canary_of(worker_spec(folder, load_format="dummy")), abs=1e-3)


@pytest.mark.slow
def test_smollm2_matches_transformers_although_its_nine_heads_do_not_divide(smol):  # noqa: F811
    request = Request(random_tokens(33, below=49152))
    with open_ranks(2) as group:
        group.host(smol).generate([request], 3)
    assert largest_error(smol, [request]) < 1e-3


@pytest.mark.slow
def test_the_triton_kernels_take_a_ranks_slices(tmp_path, interpreter):
    shapes = HYBRID_WIDTHS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    shapes |= {"num_experts": 3, "num_experts_per_tok": 2, "num_attention_heads": 4}
    with open_ranks(2) as group:
        for quant, by_expert in (("fp8", True), ("gptq_act_order", False)):
            folder = write_tiny(tmp_path / quant, "qwen3_5_moe", quant=quant, **shapes)
            request = Request(random_tokens(5))
            group.host(folder, "triton", expert_parallel=by_expert).generate([request], 1)
            assert largest_error(folder, [request]) < 1e-3
