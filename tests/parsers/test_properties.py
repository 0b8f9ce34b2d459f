"""What every registered parser must do.

The tool parser in `ninelives/parsers/NAME.py` needs `write_calls` in `tests/parsers/test_NAME.py`, which
writes a list of names and arguments as the model does. That module may add `FRAGMENTS` of broken markup,
and `FAMILIES` for test_families.py.
"""

import json
import random
import re
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ninelives
from ninelives.parsers.registry import REASONING_PARSERS, TOOL_PARSERS, tool_parser_class
from ninelives.text.grammars.matcher import Matchers
from ninelives.text.grammars.spec import GrammarSpec, Vocabulary, write_grammar_spec
from ninelives.text.thinking import ThinkingTracker
from ninelives.text.tools import read_tools
from tests.parsers.madeup import MadeUpReasoningParser, MadeUpToolParser
from tests.parsers.support import PARSERS, TYPES, make_config, make_parser, parse_with
from tests.text.support import Host, tool, write_thinker

NAMES = [*PARSERS, "madeup"]
MATCHERS = Matchers(msgspec.msgpack.encode(Vocabulary([bytes([byte]) for byte in range(256)], [])))
END = "<|im_end|>"
SMALL = {"unit": {"enum": ["c", "12"]}, "count": {"type": "integer", "minimum": -5, "maximum": 50}}
SMALL_TOOLS = read_tools([tool("f", required=["count"], **SMALL, flag={"type": "boolean"}), tool("g")])


@pytest.fixture(scope="module", autouse=True)
def madeup_is_registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TOOL_PARSERS, "madeup", MadeUpToolParser)
        patch.setitem(REASONING_PARSERS, "madeup", MadeUpReasoningParser)
        yield


def module_of(name):
    return import_module(f"tests.parsers.test_{TOOL_PARSERS[name].__module__.rpartition('.')[2]}")


def write(name, *calls):
    if name is None:
        objects = ({"name": tool, "arguments": values} for tool, values in calls)
        return "\n".join(json.dumps(one, ensure_ascii=False) for one in objects)
    return module_of(name).write_calls(calls)


@cache
def fragments_of(name):
    """Markup, and its starts, ends and words."""
    whole = write(name, ("f", {"text": "a b", "count": 1, "tags": []}), ("g", {}))
    cuts = range(0, len(whole), len(whole) // 8)
    own = [*(whole[:cut] for cut in cuts), *(whole[cut:] for cut in cuts), *re.findall(r"\w+", whole)]
    if name is not None:
        own += [*TOOL_PARSERS[name].marker_tokens, *getattr(module_of(name), "FRAGMENTS", ())]
    return [*own, *TYPES, "true", "None", "nul", "12", "é", "\\u00", "```", *"<>{}[]\":,\\ \n`~'"]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


CONFIGS = st.fixed_dictionaries(
    {
        "other_content": st.sampled_from(["text", "text", "format", "nothing"]),
        "is_enforced": st.booleans(),
        "is_single": st.booleans(),
        "is_whole": st.booleans(),
    }
)


@pytest.mark.parametrize("name", [*NAMES, None])
@settings(max_examples=200)
@given(st.lists(st.integers(0, 999), min_size=5, max_size=30), st.sets(st.integers(0, 200)), CONFIGS)
def test_any_split_of_any_output_gives_the_same_result(name, picks, cuts, config):
    fragments, cuts = fragments_of(name), sorted(cuts)
    output = "".join(fragments[pick % len(fragments)] for pick in picks)
    pieces = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = parse_with(name, output, **config)
    assert whole == parse_with(name, *pieces, **config) == parse_with(name, *output, **config)


ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text(),
        "count": st.integers(),
        "flag": st.booleans(),
        "tags": st.lists(st.text() | st.none()),
    },
)


@pytest.mark.parametrize("name", [*NAMES, None])
@given(ARGUMENTS)
def test_calls_come_back_as_the_model_wrote_them(name, arguments):
    written = [("f", arguments), ("g", {})]
    text, calls = parse_with(name, *write(name, *written))
    assert (text, loaded(calls)) == ("", written)


@pytest.mark.parametrize("name", NAMES)
def test_text_is_kept_with_calls_or_without(name):
    assert parse_with(name, *"a < b {[ \n") == ("a < b {[ \n", [])
    assert parse_with(name, *f"Now.\n\n{write(name, ('g', {}))}") == ("Now.", [("g", "{}")])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "quote",
    [
        "So:\n```xml\n{0}\n```\nThat is all.",
        "So: ```\n{0}\n```",
        "- So:\n  ~~~\n{0}\n{0}\n  ~~~",
        "````md\n```\n{0}\n```\n{0}\n````",
        "```{0}```",
        "Write `{0}` for that.",
        "Write ``a ` {0}\n{0}\n``.",
    ],
)
def test_a_call_that_is_quoted_as_code_is_text_and_one_after_it_is_a_call(name, quote):
    call = write(name, ("f", {"text": "a"}))
    text = quote.format(call)
    assert parse_with(name, text) == parse_with(name, *text) == (text, [])
    assert parse_with(name, *f"{text}\n{call}") == (text, [("f", '{"text": "a"}')])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "text", ["Press the ` key.", "Fence it with ``` first.", "```\na```", "About ~~3~~ 4"]
)
def test_a_stray_backtick_hides_no_call(name, text):
    written = [("f", {"text": "`ls`\n```\n"}), ("g", {})]
    found, calls = parse_with(name, *f"{text}\n{write(name, *written)}")
    assert (found, loaded(calls)) == (text, written)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("indent", ["    ", "\t"])
def test_a_call_in_an_indented_code_block_is_text(name, indent):
    call = write(name, ("f", {"text": "a"}))
    text = f"For example:\n\n{textwrap.indent(call, indent)}\n\n{textwrap.indent(call, indent)}"
    assert parse_with(name, text) == parse_with(name, *text) == (text, [])
    assert parse_with(name, *f"{text}\n{call}") == (text, [("f", '{"text": "a"}')])


@pytest.mark.parametrize("before", ["    ", "\n\n    ", "Now:\n    ", "Now:\n\n   "])
def test_an_indent_that_begins_no_code_block_hides_no_call(before):
    assert parse_with("hermes", *before, write("hermes", ("g", {})))[1] == [("g", "{}")]


@pytest.mark.parametrize("name", ["gemma4", "glm45", "minimax_m2", "qwen3_coder"])
def test_a_call_that_is_cut_short_is_not_closed_by_a_call_that_it_quotes(name):
    quoted = write(name, ("g", {"text": "a"}))
    output = write(name, ("f", {"text": "@ and more"})).replace("@", quoted)
    assert loaded(parse_with(name, output)[1]) == [("f", {"text": f"{quoted} and more"})]
    for cut in range(output.index(" and more") + 1):
        for _, arguments in parse_with(name, output[:cut], is_whole=False)[1]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_is_cut_short_leaves_no_markup_in_the_text(name):
    call = write(name, ("f", {"text": "a"}))
    for cut in range(len(TOOL_PARSERS[name].opener), len(call)):
        assert parse_with(name, f"Now.\n{call[:cut]}", is_whole=False)[0].rstrip() == "Now."


@pytest.mark.parametrize("name", NAMES)
def test_a_marker_inside_a_formatted_answer_is_text(name):
    call, config = write(name, ("g", {})), {"other_content": "format", "is_enforced": True}
    answer = json.dumps({"a": call}, ensure_ascii=False)
    assert parse_with(name, *answer, **config) == (answer, [])
    assert parse_with(name, *call, **config) == ("", [("g", "{}")])


@pytest.mark.parametrize("name", [*NAMES, None])
def test_arguments_that_were_cut_short_are_never_closed(name):
    output = write(name, ("f", {"text": "abc", "count": 12}))
    cuts = range(output.rindex("12") + 3)
    calls = [call for cut in cuts for call in parse_with(name, output[:cut], is_whole=False)[1]]
    assert calls
    for _, arguments in calls:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@pytest.mark.parametrize("name", [*NAMES, None])
def test_a_long_string_streams_as_it_comes(name):
    parser, output = make_parser(name), write(name, ("f", {"text": "first"}))
    assert parser.push(output[: output.index("first")] + "first")[1][0].name == "f"
    assert [parser.push(word)[1][0].arguments for word in (" second", " third")] == [" second", " third"]


@pytest.mark.parametrize("name", [*NAMES, None])
def test_the_text_that_is_read_again_does_not_grow_with_the_output(name):
    """Each push scans what is unread, so this bound keeps the time linear."""
    words = " ".join(fragment for fragment in fragments_of(name) if not re.search(r"[<>|`]", fragment)) * 9
    calls = [("f", {"text": words, "tags": [[words], *range(999)]}), *[("g", {})] * 99]
    parser, longest = make_parser(name), 0
    for character in ("" if name is None else "Some words. " * 99 + "\n") + write(name, *calls):
        parser.push(character)
        longest = max(longest, len(parser.reader.unread))
    assert parser.count == len(calls) and longest < 100


@pytest.mark.parametrize("name", [*PARSERS, None])
@pytest.mark.parametrize("called", ["get-the.weather", "get the weather", "météo (v2)", "g'[0]"])
def test_a_tool_is_called_by_any_name_that_it_may_have(name, called):
    tools, output = read_tools([tool("get"), tool(called)]), write(name, (called, {}))
    assert parse_with(name, *output, tools=tools) == ("", [(called, "{}")])
    assert allows(name, "nothing", output, tools)


@pytest.mark.parametrize("name", [*NAMES, None])
def test_a_single_call_ends_the_answer(name):
    parser = make_parser(name, is_single=True)
    assert [call.name for call in parser.push(write(name, ("g", {}), ("f", {})))[1]] == ["g"]
    assert parser.is_done


def compile_grammar(name, other_content, tools=SMALL_TOOLS):
    config = make_config(name, other_content, is_enforced=True, tools=tools)
    return MATCHERS.compile(write_grammar_spec(GrammarSpec(None, config)))


def allows(name, other_content, output, tools=SMALL_TOOLS):
    matcher, tokens = compile_grammar(name, other_content, tools), list(output.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", [*NAMES, None])
def test_the_grammar_allows_the_models_own_calls_if_they_fit_the_schema(name):
    valid = write(name, ("f", {"unit": "12", "count": 7, "flag": True}), ("g", {}))
    assert allows(name, "nothing", valid)
    assert not allows(name, "nothing", f"Now.{valid}")
    for invalid in (write(name, ("f", {"count": 51})), write(name, ("f", {})), write(name, ("h", {}))):
        assert not allows(name, "nothing", invalid)
        assert name is None or not allows(name, "text", f"Now.{invalid}")
    assert name is None or (allows(name, "text", "Now.") and allows(name, "text", f"Now.{valid}"))


@pytest.mark.parametrize("name", [*NAMES, None])
def test_whatever_the_grammar_forces_is_parsed_into_valid_calls(name):
    rng, called = random.Random(0), set()
    for _ in range(20):
        matcher, output = compile_grammar(name, "nothing"), bytearray()
        while True:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            token = rng.choice([token for token in range(MATCHERS.end + 1) if mask >> token & 1])
            if token == MATCHERS.end:
                break
            matcher.consume_token(token)
            output.append(token)
        config = {"other_content": "nothing", "is_enforced": True, "tools": SMALL_TOOLS}
        text, calls = parse_with(name, output.decode(), **config)
        assert calls and not text
        for tool_name, arguments in loaded(calls):
            jsonschema.validate(arguments, SMALL_TOOLS[tool_name].parameters)
            called.add(tool_name)
    assert called == {"f", "g"}


@pytest.fixture(
    scope="module", params=[*(name for name in REASONING_PARSERS if name != "openai_gptoss"), "madeup"]
)
def thinker(request, tmp_path_factory):
    """A reasoning parser, and a host whose model has its tokens.

    No one token opens Harmony's thinking, so `tests/text/harmony/` has these tests in its terms.
    """
    parser = REASONING_PARSERS[request.param]
    folder = write_thinker(tmp_path_factory.mktemp("thinker"), tags=(parser.opener, parser.closer))
    return parser, Host(folder, unchecked={"reasoning_parser": request.param})


def without_stray_closers(answer, opener, closer):
    """Those that begin a line, and match no opener."""
    kept, *parts = answer.split(closer)
    for part in parts:
        is_stray = kept[-1:] in ("", "\n") and opener not in kept.rpartition(closer)[2]
        kept += part if is_stray else closer + part
    return kept


async def test_thinking_is_what_the_prompt_or_the_first_token_opens_up_to_the_closer(thinker):
    (parser, host), rng = thinker, random.Random(0)
    opener, closer = parser.opener, parser.closer
    for _ in range(100):
        words = rng.choices([opener, closer, "é🙂", " the", "\n"], k=6)
        prompt = rng.choice(["Hi", f"Hi{opener}", f"Hi{opener}{closer}", f"{opener}Hm{END}Hi"])
        output = "".join(words)
        if parser.lead and words[0] == parser.lead and not prompt.endswith((opener, closer)):
            del words[0]
        reasoning, text = "", "".join(words)
        if prompt.endswith(opener) or (words[0] == opener and not prompt.endswith(closer)):
            reasoning, _, text = text.partition(closer)
        if not prompt.endswith(closer):
            text = without_stray_closers(text, opener, closer)
        (valid,) = host.validator.completion(prompt, {"parse_reasoning": True})
        result = await host.read(valid, host.encode(output + END))
        assert (result.reasoning, result.text) == (reasoning.replace(opener, ""), text)


def test_a_spent_budget_forces_the_closer_and_then_the_gap_before_a_grammar(thinker):
    parser, host = thinker
    options = {"thinking_token_budget": 2, "structured_outputs": {"regex": "a"}}
    (valid,) = host.validator.completion(f"Hi{parser.opener}", options)
    thought, forced = ThinkingTracker(valid.sampling.grammar.thinking), []
    for token in host.encode("ab"):
        assert thought.forced is None
        thought.take(token)
    while (token := thought.forced) is not None:
        forced.append(token)
        thought.take(token)
    assert forced == host.encode(parser.closer) + host.encode(parser.gap)


def test_no_marker_is_found_outside_the_parsers_own_modules():
    parsers = [*TOOL_PARSERS.values(), *REASONING_PARSERS.values()]
    own = {Path(import_module(parser.__module__).__file__) for parser in parsers}
    markers = {"<function=", "</function>", "<parameter=", "</parameter>", "<tool_response>"}
    markers |= {marker for parser in parsers for marker in (parser.opener, parser.closer) if marker}
    markers |= {token for name in TOOL_PARSERS for token in tool_parser_class(name).marker_tokens}
    files = [path for path in Path(ninelives.__file__).parent.rglob("*") if "__pycache__" not in path.parts]
    texts = {path: path.read_text(errors="replace") for path in files if path.is_file()}
    found = {path for path, text in texts.items() if any(marker in text for marker in markers)}
    assert found
    assert found - own == set()
