"""Bad grammars end in a sandbox process, and nobody else notices."""

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import aclosing, suppress
from functools import partial

import msgspec
import psutil
import pytest

from ninelives import EngineBusy, EngineFailed, InvalidRequest
from ninelives.lifecycle import grammars
from ninelives.lifecycle.grammars import SANDBOX_MODULE, GrammarChecker
from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs, Vocabulary, write_grammar_spec
from tests.support.engines import open_engine, until
from tests.text.support import tool

BYTES = msgspec.msgpack.encode(Vocabulary([bytes([byte]) for byte in range(256)], []))
EXPLOSIVE = {"json": {"allOf": [{"anyOf": [{"required": [f"{key}{i}"]} for key in "ab"]} for i in range(30)]}}
SLOW = {
    "grammar": 'root ::= "a"\n' + "".join(f'r{i} ::= r{i + 1} "a"\n' for i in range(9000)) + 'r9000 ::= "a"'
}
NAMED = {"type": "function", "function": {"name": "f"}}
BAD = [
    {"json": "{"},
    {"json": {"type": "colour"}},
    {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
    {"json": {"type": "string", "pattern": "(", "x-guidance": {"lenient": True}}},
    {"json": {"$ref": "#"}},
    {"json": {"$ref": "other.json"}},
    {"regex": "(?=a)b"},
    {"regex": r"[^\s\S]"},
    {"regex": "(" * 100_000 + "a" + ")" * 100_000},
    {"grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000},
    {"grammar": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000},
    {"grammar": "start: A0\n" + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(40_000)) + 'A40000: "a"'},
    {"grammar": "start: missing"},
    {"grammar": "start: start"},
    {"grammar": "start: s\ns: s s s s | s s | /./"},
    {"structural_tag": {"type": "structural_tag", "format": {}}},
    EXPLOSIVE,
    SLOW,
]


def grammar_spec(**asked):
    return write_grammar_spec(GrammarSpec(StructuredOutputs(**asked), None))


def sandboxes(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if SANDBOX_MODULE in child.cmdline() else []
    return found


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(grammars, "QUEUE_TIMEOUT_S", 300.0)


@pytest.mark.slow
async def test_bad_grammars_are_refused_while_others_are_served(tiny):
    async def refusal(**options):
        with pytest.raises(InvalidRequest, match="cannot be enforced") as caught:
            await engine.generate("a", ignore_eos=True, **options)
        assert len(str(caught.value)) < 400
        return caught.value.param

    good = {"structured_outputs": {"regex": "[a-z]{40}"}, "seed": 1}
    async with open_engine(tiny) as engine:
        await engine.generate("a", max_tokens=1)
        assert not sandboxes()
        alone = await engine.generate("a", **good)
        assert re.fullmatch("[a-z]{40}", alone.text)
        *params, beside = await asyncio.gather(
            *(refusal(structured_outputs=asked) for asked in BAD), engine.generate("a", **good)
        )
        assert (set(params), beside.text) == ({"structured_outputs"}, alone.text)

        odd = {"type": "array", "uniqueItems": "yes", "maxItems": 0}
        assert await refusal(tools=[tool("f", strict=True, a=odd)], tool_choice="required") == "tools"
        assert (await engine.generate("a", tools=[tool("f", a=odd)], tool_choice="required")).tool_calls
    assert not sandboxes()


async def test_an_answer_that_breaks_what_no_grammar_holds_ends_in_an_error_that_names_it(tiny):
    def ones(count):
        return {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 1}} | {
            "minItems": count,
            "maxItems": count,
            "uniqueItems": True,
        }

    slow = {"const": "a" * 60, "pattern": "^(?=(a|a|aa)+b|a)"}
    async with open_engine(tiny) as engine:
        ask = partial(engine.generate, "a", max_tokens=200)
        results = await ask(structured_outputs={"json": ones(1)}, n=3)
        assert [json.loads(choice.text) for choice in results.choices] == [[1]] * 3
        with pytest.raises(InvalidRequest, match=r"the answer breaks uniqueItems at \$"):
            async with engine.stream("a", structured_outputs={"json": ones(2)}, max_tokens=200) as stream:
                async for delta in stream:
                    assert delta.finish_reason is None
        assert (await ask(structured_outputs={"json": ones(2)}, max_tokens=2)).finish_reason == "length"
        with pytest.raises(InvalidRequest, match=r"the call to f breaks uniqueItems at \$\.a") as caught:
            await ask(tools=[tool("f", strict=True, a=ones(2))], tool_choice=NAMED)
        assert caught.value.param == "tools"
        assert (await ask(tools=[tool("f", a=ones(2))], tool_choice=NAMED)).tool_calls
        with pytest.raises(InvalidRequest, match="s to validate"):
            await ask(structured_outputs={"json": slow})


async def test_a_grammar_that_runs_out_of_fuel_late_fails_its_own_request_alone(tiny):
    late = {"grammar": 'start: "' + "x" * 70 + '" s\ns: s s s s | s s | /./'}
    async with open_engine(tiny) as engine:
        text = ""
        with pytest.raises(InvalidRequest, match="cannot be enforced past"):
            async with engine.stream("a", structured_outputs=late, ignore_eos=True) as stream:
                async for delta in stream:
                    text += delta.text
        assert text.startswith("x" * 70)
        assert (await engine.generate("a", structured_outputs=late, max_tokens=5)).text == "xxxxx"


async def test_an_ordinary_grammar_overtakes_the_slow_ones_and_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_WAITING", 4)
    checker = GrammarChecker(BYTES)
    async with aclosing(checker):
        slow = [grammar_spec(grammar=SLOW["grammar"] + " " * i) for i in range(5)]
        checks = [asyncio.create_task(checker.check(one, 1)) for one in slow]
        with pytest.raises(EngineBusy, match="4 grammars are waiting"):
            await checks.pop()
        await until(lambda: len(sandboxes()) == 2)
        await checker.check(grammar_spec(regex="a"), 1)
        assert not checks[-1].done()
    assert isinstance((await asyncio.gather(*checks, return_exceptions=True))[-1], EngineFailed)
    assert not sandboxes()


async def test_a_tenant_that_fills_a_sandboxs_line_holds_up_no_other_and_takes_its_checks_along(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_WAITING", 40)
    async with aclosing(GrammarChecker(BYTES)) as checker:
        many = [asyncio.create_task(checker.check(grammar_spec(regex=f"a{i}"), 1, "bob")) for i in range(41)]
        with pytest.raises(EngineBusy, match="40 grammars are waiting"):
            await many.pop()
        await checker.check(grammar_spec(regex="b"), 1, "ann")
        assert sum(one.done() for one in many) <= 2
        for one in many:
            one.cancel()
        await until(lambda: not checker._running)
        assert len(checker._results) <= 4
        await checker.check(grammar_spec(regex="a39"), 1, "bob")


async def test_a_killed_or_frozen_sandbox_is_replaced_and_results_are_cached(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_CACHED_RESULTS", 2)
    async with aclosing(GrammarChecker(BYTES)) as checker:
        await checker.check(grammar_spec(regex="a"), 1)
        sandboxes()[0].kill()
        await checker.check(grammar_spec(regex="b"), 1)
        (frozen,) = sandboxes()
        frozen.suspend()
        await checker.check(grammar_spec(regex="a"), 1)
        assert sandboxes() == [frozen]

        monkeypatch.setattr(grammars, "REPLY_TIMEOUT_S", 0.2)
        leaver = asyncio.create_task(checker.check(grammar_spec(regex="("), 1))
        await asyncio.sleep(0.05)
        monkeypatch.setattr(grammars, "REPLY_TIMEOUT_S", 30)
        leaver.cancel()
        await checker.check(grammar_spec(regex="c"), 1)
        assert not frozen.is_running()
        with pytest.raises(InvalidRequest):
            await checker.check(grammar_spec(regex="("), 1)
        assert len(checker._results) == 2


async def test_an_odd_vocabulary_works_and_one_that_llguidance_cannot_take_is_a_refusal():
    odd = Vocabulary([b"a", b"a", b"", b"b" * 200, b"<s>"], [4])
    async with aclosing(GrammarChecker(msgspec.msgpack.encode(odd))) as checker:
        await checker.check(grammar_spec(regex="a+"), 1)
        with pytest.raises(InvalidRequest, match="no text matches"):
            await checker.check(grammar_spec(regex="<s>"), 1)
    async with aclosing(GrammarChecker(msgspec.msgpack.encode(Vocabulary([b"a" * 5000], [])))) as checker:
        with pytest.raises(InvalidRequest, match="tokenizer"):
            await checker.check(grammar_spec(regex="a+"), 1)


async def test_a_costly_grammar_is_rate_limited(monkeypatch):
    monkeypatch.setattr(grammars, "CHEAP_COMPILE_S", 0)
    monkeypatch.setattr(grammars, "MAX_COMPILE_SHARE", 1e-12)
    async with aclosing(GrammarChecker(BYTES)) as checker:
        with pytest.raises(InvalidRequest, match="fewer choices"):
            await checker.check(grammar_spec(regex="a"), 10**9)
        await checker.check(grammar_spec(regex="a"), 1, will_run=False)
        await checker.check(grammar_spec(regex="a"), 1)
        with pytest.raises(EngineBusy):
            await checker.check(grammar_spec(regex="a"), 1)
        await checker.check(grammar_spec(regex="a"), 1, "another tenant")


async def test_a_call_that_leaves_while_it_waits_is_not_charged():
    limiter = grammars.CompileRateLimiter()
    await limiter.wait(0.6 * grammars.QUEUE_TIMEOUT_S)
    for _ in range(3):
        waiting = asyncio.create_task(limiter.wait(grammars.QUEUE_TIMEOUT_S))
        await asyncio.sleep(0)
        assert waiting.cancel()
        await asyncio.wait([waiting])


HOST = """
import asyncio, sys
from ninelives.lifecycle.grammars import GrammarChecker

async def main():
    await (checker := GrammarChecker(bytes.fromhex(sys.argv[1]))).check(sys.argv[2], 1)
    print(flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_sandbox_dies_with_its_host(is_frozen):
    arguments = ("-c", HOST, BYTES.hex(), grammar_spec(regex="a"))
    host = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
    await host.stdout.readline()
    (sandbox,) = sandboxes(host.pid)
    if is_frozen:
        sandbox.suspend()
        await until(lambda: sandbox.status() == psutil.STATUS_STOPPED)
    os.kill(host.pid, signal.SIGKILL)
    await host.wait()

    def is_gone():
        with suppress(psutil.NoSuchProcess):
            return sandbox.status() == psutil.STATUS_ZOMBIE
        return True

    await until(is_gone)
