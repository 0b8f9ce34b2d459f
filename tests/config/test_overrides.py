"""The flags that change what is read from a model's files."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from ninelives import StartupError
from ninelives.config.files import override_notices, read_model
from ninelives.config.settings import EngineSettings
from tests.support.engines import open_engine
from tests.support.tiny import write_tiny

THETA = 777.0
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def read(folder, **flags):
    return read_model(folder, EngineSettings(**flags))


def edit(folder, name="config.json", without=(), **changes):
    values = json.loads((folder / name).read_text()) | changes
    (folder / name).write_text(json.dumps({key: values[key] for key in values if key not in without}))
    return folder


@pytest.mark.parametrize("overrides", [{"rope_parameters": YARN}, {"rope_scaling": OLD_YARN}])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}},
        {"rope_theta": THETA, "rope_scaling": None, "without": ["rope_parameters"]},
        {
            "rope_theta": THETA,
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "without": ["rope_parameters"],
        },
    ],
)
def test_either_spelling_of_rope_scaling_keeps_the_models_theta(tmp_path, stored, overrides):
    edited = write_tiny(tmp_path / "edited", rope_parameters=YARN | {"rope_theta": THETA})
    spec, _ = read(edit(write_tiny(tmp_path / "plain"), **stored), hf_overrides=overrides)
    assert spec == read(edited)[0]
    assert (spec.max_length, spec.rope.rope_theta) == (2048, THETA)


def test_one_rope_value_can_be_changed_and_scaling_turned_off(tmp_path):
    folder = write_tiny(tmp_path, "yarn")
    overrides = ({"rope_parameters": {"factor": 8.0}}, {"rope_theta": THETA}, {"rope_scaling": None})
    ropes = [read(folder, hf_overrides=one)[0].rope for one in overrides]
    assert [(rope.rope_type, rope.factor, rope.rope_theta) for rope in ropes] == [
        ("yarn", 8, 10000),
        ("yarn", 4, THETA),
        ("default", 1, 10000),
    ]


@pytest.mark.parametrize("overrides", [{"text_config": {"rope_parameters": YARN}}, {"rope_scaling": YARN}])
def test_overrides_reach_a_nested_language_model(tmp_path, overrides):
    plain, _ = read(write_tiny(tmp_path, "qwen3_5"))
    spec, _ = read(tmp_path, hf_overrides=overrides)
    assert (spec.rope.rope_type, spec.max_length) == ("yarn", 2048)
    assert (spec.rotary_dim, spec.rope.rope_theta) == (plain.rotary_dim, plain.rope.rope_theta)
    assert spec.rotary_dim < spec.head_dim


async def test_overrides_change_the_answers_as_in_transformers(tiny):
    flags = {
        "hf_overrides": {"rope_scaling": YARN},
        "override_generation_config": {"temperature": 0, "max_new_tokens": 6},
        "load_format": "rfork",
    }
    prompt = [3 + index * 7 % 200 for index in range(600)]
    async with open_engine(tiny, **flags) as engine:
        result = await engine.generate(prompt, max_tokens=50, ignore_eos=True, logprobs=0)
    oracle = AutoModelForCausalLM.from_pretrained(tiny, rope_parameters=YARN | {"rope_theta": 10000.0})
    with torch.no_grad():
        best = oracle(torch.tensor([prompt + result.token_ids])).logits[0, 599:-1].log_softmax(-1).max(-1)
    assert len(result.token_ids) == 6
    assert result.token_ids == best.indices.tolist()
    assert [one.logprob for one in result.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_sampling_defaults_have_three_sources(tmp_path):
    folder = edit(write_tiny(tmp_path / "m"), "generation_config.json", temperature=0.6, top_k=20)
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')

    def defaults(**flags):
        generation = read(folder, **flags)[1]
        return generation.get("temperature"), generation.get("top_k")

    assert defaults() == (0.6, 20)
    assert defaults(generation_config="vllm") == (None, None)
    assert defaults(generation_config=str(tmp_path)) == (None, 5)
    assert defaults(override_generation_config={"temperature": 0.1}) == (0.1, 20)
    with pytest.raises(StartupError, match=r"absent/generation_config\.json is missing"):
        defaults(generation_config=str(tmp_path / "absent"))


def test_quantization_is_checked_against_the_checkpoint(tiny, tmp_path):
    fp8 = write_tiny(tmp_path, "qwen3", quant="fp8")
    assert read(fp8, quantization="fp8") == read(fp8)
    with pytest.raises(StartupError, match="is gptq_marlin, but the checkpoint is fp8"):
        read(fp8, quantization="gptq_marlin")
    with pytest.raises(StartupError, match="is int8, but the checkpoint is fp8"):
        read(fp8, quantization="int8")
    with pytest.raises(StartupError, match="is awq, but the checkpoint is not quantised"):
        read(tiny, quantization="awq")


@pytest.mark.slow
async def test_a_models_own_code_is_never_run(tmp_path):
    code = {
        "AutoConfig": "own.Config",
        "AutoModelForCausalLM": "own.Model",
        "AutoTokenizer": [None, "own.Fast"],
    }
    folder = edit(edit(write_tiny(tmp_path), auto_map=code), "tokenizer_config.json", auto_map=code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    async with open_engine(folder) as engine:
        await engine.generate("Once", max_tokens=1)
    with pytest.raises(StartupError, match="never run, even with --trust-remote-code"):
        read(edit(folder, architectures=["OwnForCausalLM"], model_type="own"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["yarn", "qwen3_5"])
def test_a_key_that_changes_nothing_gets_a_notice(tmp_path, family):
    def notices(**overrides):
        return override_notices(tmp_path, EngineSettings(hf_overrides=overrides))

    write_tiny(tmp_path, family)
    assert notices(rms_norm_eps=0.01, rope_scaling={"rope_theta": THETA}) == []
    assert notices(
        rms_norm_eps=0.01, max_positon_embeddings=9, rope_scaling={"rope_theta": THETA, "a": 2}
    ) == ["These keys of --hf-overrides change nothing: max_positon_embeddings, rope_scaling.a."]
    longer = YARN | {"factor": 8.0, "original_max_position_embeddings": 128}
    kind = ["These keys of --hf-overrides change nothing: rope_scaling.rope_type."]  # it is yarn already
    assert notices(rope_scaling=longer) == (kind if family == "yarn" else [])
