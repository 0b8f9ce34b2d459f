"""No key of a model's files is dropped: each is served, refused by name, harmless, or named in a notice."""

import json
import shutil
import subprocess
import sys
from os import environ

import pytest

from ninelives import StartupError
from ninelives.config.files import file_notices
from ninelives.config.settings import EngineSettings
from tests.cli.hub import MODEL, run_hub
from tests.config.test_overrides import edit, read
from tests.support.published import QWEN_FILES
from tests.support.tiny import IM_END, write_tiny
from tests.text.support import Host

GENERATION = "generation_config.json"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def notices(folder, **flags):
    return file_notices(folder, read(folder, **flags)[0], EngineSettings(**flags))


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"output_gate_type": "sigmoid"},
        {"partial_rotary_factor": 0.5},
        {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}},
        {"attn_output_gate": True},
        {"final_logit_softcapping": 30.0},
    ],
    ids=str,
)
def test_a_key_that_changes_the_maths_is_refused_with_a_way_out(folder, changes):
    (key,) = changes
    with pytest.raises(StartupError, match=f"sets {key} to .*--hf-overrides"):
        read(folder, hf_overrides=changes)
    plain = read(folder)
    with pytest.raises(StartupError, match=f"sets {key} to"):
        read(edit(folder, **changes))
    assert read(folder, hf_overrides={key: None}) == plain


def test_such_a_key_is_found_in_the_language_model_and_in_its_rope(folder, tmp_path):
    with pytest.raises(StartupError, match="partial_rotary_factor"):
        read(folder, hf_overrides={"rope_parameters": {"partial_rotary_factor": 0.5}})
    hybrid = write_tiny(tmp_path / "hybrid", "qwen3_5", output_gate_type="swish")
    assert notices(hybrid) == []
    with pytest.raises(StartupError, match=r'"sigmoid".*only "swish" or "silu"'):
        read(hybrid, hf_overrides={"text_config": {"output_gate_type": "sigmoid"}})


def test_only_unknown_keys_get_a_notice(folder):
    edit(folder, is_causal=True, attention_dropout=0.1, _name_or_path="a", unheard_of=None)
    edit(folder, GENERATION, do_sample=True, num_beams=1, pad_token_id=0, _from_model_config=True)
    assert notices(folder) == []
    edit(edit(folder, unheard_of=2, num_experts=4), GENERATION, temprature=0.1)
    config, generation = notices(folder)
    assert "config.json" in config and config.endswith(": num_experts, unheard_of.")
    assert GENERATION in generation and generation.endswith(": temprature.")
    assert notices(folder, generation_config="vllm") == [config]


def test_the_published_configs_need_no_notice(tmp_path):
    families = QWEN_FILES.parent / "families" / "configs"
    paths = [*QWEN_FILES.glob("*.config.json"), *families.glob("Qwen3.8-*"), *families.glob("Meta-Llama-*")]
    if not paths:
        pytest.skip("the published configs are not beside the repository")
    for path in paths:
        (tmp_path / "config.json").write_bytes(path.read_bytes())
        assert notices(tmp_path) == [], path.name


DEFAULTS = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "skip_special_tokens": False}


@pytest.mark.parametrize("is_overridden", [False, True])
def test_penalties_stops_and_greediness_are_defaults_that_a_call_can_replace(folder, is_overridden):
    values = DEFAULTS | {"stop_strings": ["END"], "do_sample": False}
    flags = {"override_generation_config": values} if is_overridden else {}
    host = Host(folder if is_overridden else edit(folder, GENERATION, **values), **flags)

    def settings(valid):
        sampling = valid.sampling
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        return *penalties, valid.skip_special_tokens, valid.stops, sampling.temperature

    assert settings(host.valid()) == (1.5, 0.5, False, ("END",), 0.0)
    asked = dict.fromkeys(DEFAULTS, 0.0) | {"skip_special_tokens": True, "stop": [], "temperature": 1.0}
    valid = host.valid(**asked)
    (rendered,) = host.validator.rendered([valid], asked, is_chat=True)
    (again,) = host.validator.completion(rendered.token_ids, rendered.options)
    assert settings(valid) == settings(again) == (0.0, 0.0, True, (), 1.0)


@pytest.mark.parametrize("changes", [{"num_beams": 4}, {"typical_p": 0.9}, {"min_length": 3}], ids=str)
def test_a_way_of_sampling_that_is_not_served_is_refused_with_a_way_out(folder, changes):
    (key,) = changes
    with pytest.raises(StartupError, match=f"sets {key} to .*--override-generation-config"):
        read(edit(folder, GENERATION, **changes))
    assert (
        read(folder, override_generation_config={key: None})[0] == read(folder, generation_config="vllm")[0]
    )


def test_suppressed_tokens_are_biased_beside_those_of_a_call(folder):
    host = Host(edit(folder, GENERATION, suppress_tokens=[3, 5, 10**6]))
    assert notices(folder) == []
    assert dict(host.valid().sampling.logit_bias) == {3: -100, 5: -100}
    assert dict(host.valid(logit_bias={5: 1.0, 7: 2.0}).sampling.logit_bias) == {3: -100, 5: 1, 7: 2}
    with pytest.raises(StartupError, match="suppress_tokens must list"):
        Host(edit(folder, GENERATION, suppress_tokens=["<eoi>"]))


def test_the_end_of_text_comes_from_the_first_source_that_has_one(folder, tmp_path):
    def ends(**flags):
        return read(folder, **flags)[1]["eos_token_id"]

    edit(folder, GENERATION, eos_token_id=[7, 8])
    assert ends() == ends(generation_config="vllm") == [7, 8]
    (tmp_path / GENERATION).write_text("{}")
    assert ends(generation_config=str(tmp_path)) == [7, 8]
    edit(tmp_path, GENERATION, eos_token_id=9)
    assert ends(generation_config=str(tmp_path)) == [9]
    assert ends(generation_config=str(tmp_path), override_generation_config={"eos_token_id": 5}) == [5]
    with pytest.raises(StartupError, match="eos_token_id holds '</s>'"):
        ends(override_generation_config={"eos_token_id": "</s>"})
    (folder / GENERATION).unlink()
    assert ends() == [IM_END]


def run(script, **env):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environ | env, capture_output=True, text=True, timeout=120)


def test_a_download_has_every_template_and_a_cache_may_lack_what_nothing_reads(folder, tmp_path):
    script = f"from ninelives.config.source import *; print(Source({MODEL!r}).fetch(SMALL_FILES), end='')"
    with run_hub(folder, tmp_path / "home") as hub:
        settings = json.loads(hub.files["tokenizer_config.json"])
        hub.files |= {
            "chat_template.jinja": settings.pop("chat_template").encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
            "additional_chat_templates/tool_use.jinja": b"{{ tools[0].function.name }}",
            "onnx/config.json": b"{}",
            "trainer_state.json": b"{}",
        }
        cached = type(folder)(run(script, **hub.env).stdout)
    tools = [{"type": "function", "function": {"name": "read"}}]
    assert Host(cached).prompt([{"role": "user", "content": "Hi"}], tools=tools) == "read"
    assert not (cached / "onnx").exists()
    (cached / "trainer_state.json").unlink()
    assert run(script, **hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == str(cached)
    (cached / "additional_chat_templates" / "tool_use.jinja").unlink()
    assert "HF_HUB_OFFLINE" in run(script, **hub.env | {"HF_HUB_OFFLINE": "1"}).stderr


OVERLAPPING = """
from concurrent.futures import ThreadPoolExecutor
from ninelives.cli.torchless import hide_torch
from ninelives.config.settings import EngineSettings
from ninelives.config.source import Source
from ninelives.startup import load_text, read_provisional

def start(folder):
    return load_text(*read_provisional(Source(folder), EngineSettings())[:2]).end_of_text

hide_torch()
print(*ThreadPoolExecutor(4).map(start, [{!r}] * 4))
"""


def test_starts_that_overlap_import_transformers_safely(tiny):
    done = run(OVERLAPPING.format(str(tiny)))
    assert done.stdout.split() == [str(IM_END)] * 4, done.stderr
