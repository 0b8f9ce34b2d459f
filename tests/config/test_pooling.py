"""What a pooling model's files and the flags decide, and what is refused before any weight is read."""

import json
import shutil

import pytest

from ninelives import StartupError
from ninelives.cli.plan import describe, render
from ninelives.config.files import file_notices, read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from tests.support import tiny_pooling
from tests.support.tiny_pooling import MAX_LENGTH, RERANKER_OVERRIDES, edit_json

MEMORY = Memory(64 * GIB, 64 * GIB)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, tiny):
    new = tmp_path_factory.mktemp
    return {
        "encoder": tiny_pooling.write_embedder(new("encoder"), pooling="mean", dense=True),
        "bare": tiny_pooling.write_encoder(new("bare"), "BertForMaskedLM"),
        "cross": tiny_pooling.write_encoder(new("cross"), "BertForSequenceClassification"),
        "qwen3": tiny_pooling.write_qwen3_embedder(new("qwen3")),
        "reranker": tiny_pooling.write_qwen3_reranker(new("reranker")),
        "llama": tiny,
    }


@pytest.fixture
def deploy(originals, tmp_path):
    def deploy(model, edits, **flags):
        folder, settings = shutil.copytree(originals[model], tmp_path / "model"), EngineSettings(**flags)
        for name, values in edits.items():
            edit_json(folder / name, **values)
        spec = read_model(folder, settings)[0]
        assert file_notices(folder, spec, settings) == []
        return resolve(model, folder, spec, settings, MEMORY)

    return deploy


@pytest.mark.parametrize(
    ("model", "edits", "flags", "pooling", "length"),
    [
        ("encoder", {}, {}, ("embed", "mean", 24, "unit length"), MAX_LENGTH),
        (
            "encoder",
            {"sentence_bert_config.json": {"max_seq_length": 50}},
            {},
            ("embed", "mean", 24, "unit length"),
            50,
        ),
        (
            "encoder",
            {"tokenizer_config.json": {"model_max_length": 1e30}},
            {},
            ("embed", "mean", 24, "unit length"),
            128,
        ),
        (
            "encoder",
            {},
            {
                "max_model_len": 120,
                "pooler_config": {"pooling_type": "CLS", "normalize": False, "dimensions": 8},
            },
            ("embed", "cls", 8, "none"),
            120,
        ),
        ("bare", {}, {"convert": "embed"}, ("embed", "cls", 72, "unit length"), MAX_LENGTH),
        ("cross", {}, {}, ("score", "cls", 1, "sigmoid"), MAX_LENGTH),
        (
            "cross",
            {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}},
            {},
            ("score", "cls", 1, "none"),
            MAX_LENGTH,
        ),
        ("qwen3", {}, {}, ("embed", "last", 72, "unit length"), 512),
        ("qwen3", {}, {"runner": "generate"}, (), 512),
        ("reranker", {}, {}, (), 512),
        ("reranker", {}, {"hf_overrides": RERANKER_OVERRIDES}, ("score", "last", 1, "sigmoid"), 512),
        ("llama", {}, {"runner": "pooling"}, ("embed", "last", 72, "unit length"), 512),
    ],
)
def test_the_plan_tells_what_the_files_and_the_flags_decide(deploy, model, edits, flags, pooling, length):
    deployment = deploy(model, edits, **flags)
    plan = describe(deployment, MEMORY)
    assert (tuple(plan["pooling"].values()), plan["max_model_len"]) == (pooling, length)
    assert ("KV cache" in render(plan)) != deployment.worker.model.is_encoder


@pytest.mark.parametrize(
    ("model", "edits", "flags", "words"),
    [
        ("encoder", {"1_Pooling/config.json": {"pooling_mode": "max"}}, {}, "asks for max pooling"),
        (
            "qwen3",
            {"1_Pooling/config.json": {"pooling_mode_cls_token": True}},
            {},
            "lasttoken and cls pooling",
        ),
        ("encoder", {"1_Pooling/config.json": {"include_prompt": False}}, {}, "include_prompt"),
        ("encoder", {"2_Dense/config.json": {"activation_function": "torch.nn.ReLU"}}, {}, "activation ReLU"),
        ("encoder", {"3_Dense/config.json": {"in_features": 9}}, {}, "takes 9 values, but is given 40"),
        ("encoder", {"config.json": {"position_embedding_type": "relative_key"}}, {}, "not relative_key"),
        ("encoder", {"config.json": {"architectures": ["MPNetModel"]}}, {}, "MPNetModel cannot be served"),
        ("qwen3", {"config.json": {"architectures": ["Qwen3VLForConditionalGeneration"]}}, {}, "text alone"),
        ("encoder", {}, {"tensor_parallel_size": 3}, "An encoder runs on one rank"),
        ("encoder", {}, {"runner": "generate"}, "XLMRobertaModel cannot generate"),
        ("encoder", {}, {"max_model_len": 129}, "takes 2 to 128"),
        ("encoder", {}, {"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ("cross", {"config.json": {"id2label": {"0": "a", "1": "b"}}}, {}, "this model has 2"),
        ("qwen3", {}, {"pooler_config": {"pooling_type": "MEAN"}}, "pooled by its last token"),
        ("qwen3", {}, {"speculative_config": {"method": "ngram"}}, "no tokens to draft"),
        ("llama", {}, {"pooler_config": {"normalize": True}}, "add --runner pooling"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(deploy, model, edits, flags, words):
    with pytest.raises(StartupError, match=words):
        deploy(model, edits, **flags)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ({"type": "sentence_transformers.models.LayerNorm", "path": "5"}, "the module LayerNorm"),
        ({"type": "own_code.Normalize", "path": "5"}, "the module own_code.Normalize"),
        ({"type": "sentence_transformers.models.Dense", "path": "2_Dense"}, "the only supported order"),
        ({"type": "sentence_transformers.models.Dense", "path": "../other"}, "not a folder beside it"),
    ],
)
def test_a_module_is_never_passed_over(originals, tmp_path, module, words):
    path = shutil.copytree(originals["encoder"], tmp_path / "model") / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    with pytest.raises(StartupError, match=words):
        read_model(path.parent)
