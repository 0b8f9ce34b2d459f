"""The LoRA flags, as `ninelives plan` resolves them."""

import pytest

from ninelives import StartupError
from ninelives.cli.plan import describe, render
from ninelives.config.declarations import read_settings
from ninelives.config.files import read_model
from ninelives.config.lora import initial_adapters
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings

MEMORY = Memory(8 * GIB, 8 * GIB)


def deploy(tiny, **flags):
    settings = read_settings(EngineSettings, {"enable_lora": True} | flags)
    return resolve("base", tiny, read_model(tiny)[0], settings, MEMORY)


def test_both_forms_of_a_module_are_read(tiny):
    modules = ["a=x=y", '{"name": "b", "path": "org/z", "base_model_name": "base"}']
    assert initial_adapters(deploy(tiny, lora_modules=modules).settings) == [("a", "x=y"), ("b", "org/z")]


def test_the_plan_counts_the_slots_and_what_the_host_holds(tiny):
    plan = describe(deploy(tiny, lora_target_modules=["q_proj", "k_proj"], lora_dtype="float16"), MEMORY)
    each_bytes = 2 * 16 * (72 + 72 + 72 + 24) * 2  # layers, rank, inputs and outputs, bytes
    assert (plan["per_rank"]["adapter_bytes"], plan["lora"]["host_bytes"]) == (
        4 * each_bytes,
        16 * each_bytes,
    )
    assert "lora" in plan["kernels"] and "adapter slots" in render(plan)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"lora_modules": "a=b", "enable_lora": False}, "--lora-modules needs --enable-lora"),
        ({"lora_modules": "folder"}, "use NAME=PATH"),
        ({"lora_modules": '{"name": "a"}'}, "missing required field `path`"),
        ({"lora_modules": ["a=b", "a=c"]}, "names a twice"),
        ({"lora_modules": "base=b"}, "base is a name of the model"),
        ({"max_cpu_loras": 2}, "raise it to 4"),
        ({"lora_target_modules": "qkv"}, "cannot be qkv; use down_proj, embed_tokens"),
        ({"max_cpu_loras": 100_000}, "lower --max-loras, --max-lora-rank or --max-cpu-loras"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(tiny, flags, words):
    with pytest.raises(StartupError, match=words):
        deploy(tiny, **flags)
