"""What PEFT can save is served as PEFT would, or refused by name."""

import dataclasses
import shutil
import warnings
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from ninelives import StartupError
from ninelives.config.files import read_model
from ninelives.models.lora import adaptable_modules
from ninelives.specs.lora import LoraSpec
from ninelives.weights import peft_config
from ninelives.weights.checkpoint import find_tensors
from ninelives.weights.peft import WEIGHTS_FILE, read_adapter
from tests.support.adapters import FOUR, edit_config, write_adapter
from tests.support.tiny_oracle import load_oracle

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def read(tiny):
    def read(folder, **changes):
        lora = LoraSpec(**{"slots": 1, "rank": 16, "dtype": "float32"} | changes)
        return read_adapter(
            folder, adaptable_modules(read_model(tiny)[0], lora), lora, partial(find_tensors, tiny)
        )

    return read


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    return write_adapter(tiny, tmp_path_factory.mktemp("sound"), r=4, target_modules=["q_proj", "lm_head"])


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / WEIGHTS_FILE))
    save_file(tensors, folder / WEIGHTS_FILE)


def test_every_field_of_peft_s_config_is_read_or_refused_or_known_to_be_harmless():
    known = {*peft_config._Fields.__struct_fields__, *peft_config._UNSERVED, *peft_config._HARMLESS}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == known


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"lora_bias": True},
        {"bias": "lora_only"},
        {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"},
        {"trainable_token_indices": [5]},
        {"target_parameters": ["mlp.up_proj.weight"]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
    ],
    ids=lambda config: "{}={}".format(*next(iter(config.items()))),
)
def test_a_variant_that_peft_wrote_is_refused_by_name(tiny, read, tmp_path, config):
    write_adapter(tiny, tmp_path, target_modules=["q_proj"], **config)
    with pytest.raises(StartupError, match=next(iter(config))):
        read(tmp_path)


def test_another_kind_of_adapter_is_refused_by_name(tiny, read, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(load_oracle(tiny), peft.IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="peft_type is 'IA3'"):
        read(tmp_path)


@pytest.mark.parametrize("init", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_an_initialisation_that_is_served_leaves_the_base_and_the_product_plain(tiny, read, tmp_path, init):
    write_adapter(tiny, tmp_path, target_modules=["q_proj"], init_lora_weights=init)
    factors, x = read(tmp_path).factors[0], torch.ones(72)
    a, b = (torch.frombuffer(bytearray(one), dtype=torch.float32) for one in (factors.a, factors.b))
    base, adapted = (
        model.get_submodule(f"{root}.layers.0.self_attn.q_proj")(x)
        for model, root in (
            (load_oracle(tiny), "model"),
            (peft.PeftModel.from_pretrained(load_oracle(tiny), tmp_path), "base_model.model.model"),
        )
    )
    torch.testing.assert_close(base + factors.scale * b.view(72, 8) @ a.view(8, 72) @ x, adapted)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_magic": 1}, "sets use_magic, which this release does not know"),
        ({"arrow_config": {}}, "sets arrow_config"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"ensure_weight_tying": True}, "ensure_weight_tying"),
        ({"r": 5}, r"shape \[4, 72\], but this model and its rank of 5"),
        ({"r": "four"}, r"not valid: .*\$\.r"),
        ({"lora_alpha": 1e300}, "lora_alpha .* too large"),
        ({"target_modules": ["lm_head"]}, "q_proj, which its adapter_config.json does not target"),
        ({"exclude_modules": ".*head"}, "lm_head, which its"),
        ({"layers_to_transform": 0}, r"layers\.1\.self_attn\.q_proj, which its"),
        ({"rank_pattern": {"(": 4}}, "no regular expression"),
        ({"rank_pattern": {"(x{999}){999}": 4}}, "too large"),
        (
            {"alpha_pattern": {r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\3\4\5\6\7\8\9\10\11\12\d": 4}},
            "simplify them",
        ),
    ],
)
def test_a_bad_config_is_refused_by_name(read, folder, changes, words, monkeypatch):
    monkeypatch.setattr(peft_config, "MAX_MATCHING_S", 0.2)
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=words):
        read(folder)


def moved(to):
    return lambda tensors: tensors.update({f"{to}.lora_A.weight": tensors.pop(f"{Q}.lora_A.weight")})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors[f"{Q}.lora_B.weight"][0].fill_(torch.nan), "q_proj.lora_B.* not finite"),
        (lambda tensors: tensors[f"{Q}.lora_A.weight"][0].fill_(1e5), "not finite in float16"),
        (lambda tensors: tensors.update({f"{Q}.lora_A.weight": torch.ones(4, 72).long()}), "stored as I64"),
        (lambda tensors: tensors.pop(f"{Q}.lora_A.weight"), "only the factor B"),
        (lambda tensors: tensors.update({f"{Q}.bias": torch.ones(72)}), "q_proj.bias, which is not"),
        (lambda tensors: tensors["base_model.model.lm_head.base_layer.weight"][-1].neg_(), "differs from"),
        (moved(Q.replace(".0.", ".2.")), "no such projection"),
        (moved("model.visual.blocks.0.attn.qkv"), "a tower takes no adapter"),
        (moved("model.layers.0.mlp.experts.0.up_proj"), "routed experts"),
        (dict.clear, "holds no factors"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(read, folder, edit, words):
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=words):
        read(folder, dtype="float16")


def test_a_bad_file_is_refused(read, folder):
    with pytest.raises(StartupError, match="--lora-target-modules leaves"):
        read(folder, targets=("q_proj",))
    (path := folder / WEIGHTS_FILE).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StartupError, match="truncated"):
        read(folder)
    path.rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match="pickle"):
        read(folder)


def test_the_digest_follows_the_content_and_not_the_root_or_an_idle_key(tiny, read, sound, folder, tmp_path):
    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.layers", "model.language_model.layers")] = tensors.pop(name)

    edit_tensors(folder, nest)
    edit_config(folder, use_magic=False, lora_dropout=0.5)
    assert read(folder).digest == read(sound).digest
    edit_config(folder, lora_alpha=9)
    other = write_adapter(tiny, tmp_path / "other", **FOUR["vocabulary"])
    assert len({read(one).digest for one in (folder, sound, other)}) == 3
