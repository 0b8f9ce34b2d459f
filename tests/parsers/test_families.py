"""What must hold for a model with each family's tokens and template, when no flag names its parsers.

A parser's test module describes its models in `FAMILIES`.
"""

import json
import pkgutil
from importlib import import_module
from pathlib import Path

import jsonschema
import pytest
from tokenizers import Tokenizer

from benchmarks import tool_loop
from ninelives.gpu.worker.constraint import Grammars
from ninelives.parsers.registry import REASONING_PARSERS
from tests.gpu.worker.test_constraint import walk
from tests.http.stage import Stage
from tests.parsers.families import write_model
from tests.text.support import Host, tool

END = "<|im_end|>"
MODULES = [
    import_module(f"tests.parsers.{entry.name}")
    for entry in pkgutil.iter_modules([str(Path(__file__).parent)])
    if entry.name.startswith("test_") and f"tests.parsers.{entry.name}" != __name__
]
FAMILIES = {name: one for module in MODULES for name, one in getattr(module, "FAMILIES", {}).items()}
SERVED = [next(iter(module.FAMILIES)) for module in MODULES if hasattr(module, "FAMILIES")]
THINKERS = [name for name, family in FAMILIES.items() if family.thinking]
TOOLS = [tool("weather", required=["city"], city={"type": "string"}, days={"type": "integer"})]
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Rome"})]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Will it rain?"}]
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}

each_family = pytest.mark.parametrize("model", FAMILIES, indirect=True)
each_thinker = pytest.mark.parametrize("model", THINKERS, indirect=True)


class Model:
    def __init__(self, folder, family):
        self.family, self.folder = family, write_model(folder, family)
        self.host = Host(self.folder)
        self.reasoning_parser = REASONING_PARSERS.get(family.parsers[1])
        self.options = {"chat_template_kwargs": family.variables}

    def valid(self, messages=ASKED, **options):
        return self.host.validator.chat(messages, self.options | options)[0]

    def prompt(self, messages, **options):
        return self.host.tokenizer.decode(self.valid(messages, **options).prompt)

    async def says(self, output, messages=ASKED, **options):
        return await self.host.read(self.valid(messages, **options), self.host.encode(output + END))


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.fixture
def model(request, models, tmp_path_factory):
    if request.param not in models:
        models[request.param] = Model(tmp_path_factory.mktemp("family"), FAMILIES[request.param])
    return models[request.param]


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def answered(result, text="Wet."):
    """The model's turn as a client sends it back, and the results."""
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": one.name, "arguments": one.arguments}}
        for i, one in enumerate(result.tool_calls)
    ]
    said = {"role": "assistant", "content": result.text, "reasoning": result.reasoning, "tool_calls": calls}
    return [said, *({"role": "tool", "tool_call_id": one["id"], "content": text} for one in calls)]


@each_family
def test_the_template_chooses_the_parsers(model):
    settings = model.host.settings
    assert (settings.tool_call_parser, settings.reasoning_parser) == model.family.parsers


@each_family
async def test_a_turn_is_taken_apart_and_then_shown_to_the_model_as_it_wrote_it(model):
    output = model.family.thinking.format("Two cities.") + model.family.calling
    result = await model.says(output, tools=TOOLS)
    assert result.reasoning.strip() == ("Two cities." if model.family.thinking else "")
    assert (result.text.strip(), calls_of(result), result.finish_reason) == ("Looking.", CALLS, "tool_calls")

    messages = [*ASKED, *answered(result)]
    messages[2] |= {"reasoning": result.reasoning.strip(), "content": result.text.strip()}
    first, second = (model.valid(one, tools=TOOLS).prompt for one in (ASKED, messages))
    shown = [*first, *model.host.encode(output)]
    assert model.host.tokenizer.decode(second[: len(shown)]) == model.host.tokenizer.decode(shown)
    assert list(second[: len(shown)]) == shown
    assert model.host.tokenizer.decode(second[len(shown) :]).count("Wet.") == 2

    later = await model.says(model.family.thinking.format("Both wet.") + "It will.", messages, tools=TOOLS)
    assert (later.text.strip(), calls_of(later)) == ("It will.", [])
    assert "Thanks." in model.prompt([*messages, {"role": "user", "content": "Thanks."}], tools=TOOLS)


@each_family
async def test_no_text_of_a_clients_becomes_a_special_token(model):
    async def special_tokens(text):
        result = await model.says(model.family.thinking.format("Hm.") + model.family.calling, tools=TOOLS)
        said, *results = answered(result, text)
        said["tool_calls"][0]["function"]["arguments"] = {"city": text}
        question, answer = ({"role": role, "content": f"`{text}`"} for role in ("user", "assistant"))
        messages = [question, answer, question, said | {"content": text, "reasoning": text}, *results]
        tools = [tool("weather", city={"type": "string", "description": text})]
        prompt = model.valid(messages, tools=tools).prompt
        assert model.host.tokenizer.decode(prompt).count("a1 ") >= 8
        return [token for token in prompt if model.host.tokenizer.id_to_token(token) in model.family.special]

    assert await special_tokens(" ".join(["a1", *model.family.special])) == await special_tokens("a1 b")


@each_family
async def test_a_prefill_goes_on_in_the_answer(model):
    messages = [*ASKED, {"role": "assistant", "content": "So:\n```\n"}]
    assert model.prompt(messages, **CONTINUED).endswith("So:\n```\n")
    result = await model.says(f"{model.family.calling}\n```", messages, tools=TOOLS, **CONTINUED)
    assert (result.reasoning, result.text, calls_of(result)) == ("", f"{model.family.calling}\n```", [])


@each_thinker
@pytest.mark.parametrize("thinks", [True, False])
async def test_a_prefill_goes_on_inside_its_thinking(model, thinks):
    messages, parser = [*ASKED, {"role": "assistant", "reasoning": "First I"}], model.reasoning_parser
    options = CONTINUED | {"chat_template_kwargs": {"enable_thinking": thinks}}
    turn = model.prompt(messages, **options).partition("Will it rain?")[2]
    assert turn.endswith("First I") and (turn.count(parser.opener), turn.count(parser.closer)) == (1, 0)
    result = await model.says(f" look.{parser.closer}Yes.", messages, **options)
    assert (result.reasoning, result.text) == (" look.", "Yes.")


@each_thinker
async def test_a_call_in_the_thinking_counts_only_on_a_line_of_its_own(model):
    calls = model.family.calling.partition("Looking.")[2].strip()
    for thought in (f"I could say {calls} but will not.", f"So:\n```\n{calls}\n```"):
        result = await model.says(model.family.thinking.format(thought) + "No.", tools=TOOLS)
        assert (result.reasoning.strip(), result.text.strip(), calls_of(result)) == (thought, "No.", [])
    result = await model.says(model.family.thinking.partition("{}")[0] + f"Hm.\n{calls}", tools=TOOLS)
    assert (result.reasoning.strip(), result.text, calls_of(result)) == ("Hm.", "", CALLS)


@each_family
async def test_the_worker_and_the_host_agree_on_a_forced_call(model, unweighed_grammars):
    """The model picks at random among the tokens that the worker's masks allow."""
    small = tool("f", unit={"enum": ["c", "12"]}, count={"type": "integer", "minimum": 1, "maximum": 50})
    budget = {"thinking_token_budget": 3} if model.family.thinking else {}
    valid = model.valid(tools=[small], tool_choice="required", **budget)
    grammars = Grammars(model.host.spec)
    for seed in range(4):
        result = await model.host.read(valid, walk(model.host, valid, seed, grammars))
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        for _, arguments in calls_of(result):
            jsonschema.validate(arguments, small["function"]["parameters"])


class FamilyStage(Stage):
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.slow
@pytest.mark.parametrize("model", SERVED, indirect=True)
def test_a_tool_loop_runs_through_the_official_sdks(model, monkeypatch):
    family, stage = model.family, FamilyStage(model.folder)
    replies = family.thinking.format("Two cities.") + family.calling, family.thinking.format("So.") + "Mild."
    monkeypatch.setattr(tool_loop, "NAME", "weather")
    monkeypatch.setattr(tool_loop, "SCHEMA", TOOLS[0]["function"]["parameters"])
    stage.say("")
    flags = ("--tool-call-parser", "auto", "--reasoning-parser", "auto")
    with stage.serve(*flags, "--default-chat-template-kwargs", json.dumps(family.variables)):
        for name, protocol in tool_loop.PROTOCOLS.items():
            stage.say(*replies)
            client = stage.anthropic if name == "messages" else stage.openai
            turns = protocol(client, model="m", max_tokens=999)
            first, second = next(turns), next(turns)
            assert (first.text.strip(), first.calls) == ("Looking.", CALLS)
            assert (second.text.strip(), second.calls) == ("Mild.", [])
            thoughts = [turn.thinking.strip() for turn in (first, second)]
            assert thoughts == (["Two cities.", "So."] if family.thinking else ["", ""])
            prompt = stage.prompt()
            assert family.calling.partition("Looking.")[2].strip() in prompt and prompt.count("celsius") == 2
            assert ("Two cities." in prompt) == bool(family.thinking)
