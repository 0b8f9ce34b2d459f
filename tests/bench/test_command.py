"""`ninelives bench`, against mocks and against a real server."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest
from aiohttp import web

from ninelives.cli import bench as command
from ninelives.cli.parser import Parser
from ninelives.errors import StartupError
from tests.bench.mock import frame, honest, prompt_length, serve, token, usage
from tests.observe.scraping import scrape
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

SMALL = "single:output=5"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run the command, and return its exit status and its JSON."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*words):
        parser = Parser(prog="ninelives bench")
        command.add_command(parser)
        arguments = parser.parse_args(["-o", str(tmp_path), "--rounds", "1", *words])
        return arguments.run(arguments), json.loads((tmp_path / "results.json").read_text())

    return run


def test_every_workload_runs_on_a_real_server_and_the_counts_are_its_own(tiny, tmp_path):
    workloads = [
        "single",
        "batch",
        "prefill:prompt=400",
        "prefix:shared=320",
        "interrupt:intruder=400",
        "crowd",
    ]
    with run_server(tiny, "--api-key", "secret") as server:
        words = [server.url, "--api-key=secret", "--rounds=1", "--vocab-size=256", f"--output={tmp_path}"]
        done = subprocess.run(
            [sys.executable, "-m", "ninelives", "bench", *words, *(f"--workload={one}" for one in workloads)],
            capture_output=True,
            text=True,
            timeout=300,
        )
        metrics = scrape(server.get("/metrics")[1].decode())
    assert done.returncode == 0, done.stderr
    runs = [score["runs"][0] for score in json.loads((tmp_path / "results.json").read_text())["scores"]]
    assert [run["output_tokens"] for run in runs] == [256, 2048, 2, 512, 512, 8192]
    # Beside those, the server saw the warm-up and the intruder.
    assert metrics["vllm:generation_tokens_total"] == sum(run["output_tokens"] for run in runs) + 8 + 1
    assert metrics["vllm:prompt_tokens_total"] == sum(run["prompt_tokens"] for run in runs) + 64 + 400
    assert metrics["vllm:prefix_cache_hits_total"] in range(8 * 320, 15 * 320 + 1, 16)
    assert (tmp_path / "table.md").read_text() in done.stdout
    assert done.stderr.count("tokens/s") == len(workloads)
    assert not any("secret" in path.read_text() for path in tmp_path.iterdir())


def test_servers_take_turns_with_the_same_prompts_and_no_round_repeats_them(bench):
    journal = []
    with serve(journal=journal) as a, serve(journal=journal) as b:
        status, results = bench(f"a={a.url}", f"b={b.url}/v1/", "-w", "single:requests=1", "--rounds", "3")
    assert status == 0
    assert [mock for mock, body in journal if body["max_tokens"] == 128] == [a, b, b, a, a, b]
    assert a.bodies[2:] == b.bodies[2:]
    assert len({str(body["prompt"]) for body in a.bodies}) == len(a.bodies) == 5
    assert [(score["server"], len(score["runs"])) for score in results["scores"]] == [("a", 3), ("b", 3)]


def test_a_seed_repeats_the_prompts_and_without_one_they_are_new(bench):
    with serve() as mock:
        seed = bench(mock.url, "-w", SMALL)[1]["settings"]["seed"]
        bench(mock.url, "-w", SMALL, "--seed", str(seed))
        bench(mock.url, "-w", SMALL)
    assert mock.bodies[3] == mock.bodies[7] != mock.bodies[11]


def test_a_workload_shares_its_prefix_and_holds_its_concurrency(bench):
    running, most, full = set(), [], asyncio.Event()

    async def answer(body):
        if body["max_tokens"] == 32:
            running.add(body["seed"])
            most.append(len(running))
            if len(running) == 8:
                full.set()
            await full.wait()
            running.remove(body["seed"])
        async for piece in honest(body):
            yield piece

    with serve(answer) as mock:
        assert bench(mock.url, "-w", "prefix", "--timeout", "60")[0] == 0
    prompts = [tuple(body["prompt"]) for body in mock.bodies[2:]]
    assert (len(set(prompts)), len({prompt[:1000] for prompt in prompts}), max(most)) == (16, 1, 8)


def test_the_long_prompt_is_sent_while_every_stream_is_running(bench):
    begun, seen, intruded = [], [], asyncio.Event()

    async def answer(body):
        if body["max_tokens"] == 128:
            await asyncio.sleep(body["seed"] % 50 / 1000)
            begun.append(body)
            yield token()
            await intruded.wait()
        elif prompt_length(body) == 2000:
            seen.append(len(begun))
            intruded.set()
        async for piece in honest(body):
            yield piece

    with serve(answer) as mock:
        status, results = bench(mock.url, "-w", "interrupt", "--timeout", "60")
    assert (status, seen) == (0, [4])
    assert results["scores"][0]["inter_token_s"] is not None


def test_keys_models_and_fields_reach_the_right_server(bench, monkeypatch):
    with serve(key="one", models=("first", "second")) as a, serve(key="two", models=()) as b:
        flags = ["-w", SMALL, "--extra-body", '{"top_k": null, "min_tokens": 5}', "--prompts", "chat"]
        bench(a.url, b.url, "--api-key=one", "--api-key=two", "--model=", "--model=named", *flags)
        assert (a.bodies[-1]["model"], b.bodies[-1]["model"]) == ("first", "named")
        assert (a.bodies[-1]["min_tokens"], "top_k" in a.bodies[-1]) == (5, False)
        assert len(a.bodies[-1]["messages"][0]["content"].split()) == 16
        with pytest.raises(StartupError, match=r"401: Wrong key: Bearer \[key\]. Check --api-key"):
            bench(a.url, "--api-key", "mistyped")
        with pytest.raises(StartupError, match="lists no model"):
            bench(b.url, "--api-key", "two")
        monkeypatch.setenv("VLLM_API_KEY", "one\n")
        assert bench(a.url, "-w", SMALL)[0] == 0
    quoting = pieces(frame(error="one is spent"))
    with serve(quoting) as c, pytest.raises(StartupError, match=r"\[key\] is spent"):
        bench(c.url, "--model", "mock")


def pieces(*frames):
    async def answer(body):
        for piece in frames:
            yield piece

    return answer


async def silent(body):
    yield b": keep-alive\n\n"
    await asyncio.Event().wait()


END = token("x", "length")
FAULTS = {
    "answered /completions with 400: Too long. See": lambda _: web.json_response(
        {"error": {"message": "Too long."}}, status=400
    ),
    "with 503: busy [31m red.": lambda _: web.Response(text="busy\n\x1b[31m red", status=503),
    "with 307: no reason given. Check the URL": lambda _: web.Response(status=307, headers={"Location": "/"}),
    "with application/json, not with a stream": lambda _: web.json_response({}),
    "made 3 tokens where 4 were asked for; if it cannot": pieces(END, usage(32, 3)),
    "made 5 tokens where 4 were asked for.": pieces(END, usage(32, 5)),
    "counted 20 tokens in a prompt of 32": pieces(END, usage(20, 4)),
    "counted 90 tokens in a prompt of 32": pieces(END, usage(90, 4)),
    "reported no usage": pieces(END),
    "no finish_reason": pieces(token(), usage(32, 4)),
    "in the middle of a stream: It broke.": pieces(token(), frame(error={"message": "It broke"})),
    "a chunk that is not OpenAI's: <html>": pieces(b"data: <html>\n\n"),
    "broke off its answer": pieces(token(), None),
    "sent a line of over": pieces(b"x" * 5_000_000),
    "did not finish a request in 0.2 s": silent,
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_server_that_cannot_be_timed_is_named_before_the_rounds(words, bench, tmp_path):
    with serve(FAULTS[words]) as mock, pytest.raises(StartupError, match=f"^odd .*{re.escape(words)}"):
        bench(f"odd={mock.url}", "--model", "mock", "--timeout", "0.2" if "0.2" in words else "60")
    assert list(tmp_path.iterdir()) == []


def test_a_dead_server_is_named(bench):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(
            StartupError, match=r"cannot be reached at .* \(Connection refused\); is it running"
        ):
            bench(f"127.0.0.1:{unlistening.getsockname()[1]}")


def test_short_answers_count_as_they_came_if_allowed(bench):
    async def answer(body):
        yield token() + END + usage(prompt_length(body), 2)

    with serve(answer) as mock:
        status, results = bench(mock.url, "-w", SMALL, "--allow-short")
    (score,) = results["scores"]
    assert (status, score["runs"][0]["output_tokens"]) == (0, 4)
    assert any("were short" in warning for warning in score["warnings"])


def test_only_chunks_with_output_are_timed_however_the_bytes_are_cut(bench):
    async def answer(body):
        deltas = [{"role": "assistant", "content": ""}, {"reasoning": "a"}, {"reasoning_content": "b"}]
        reply = b"".join(frame(choices=[{"delta": delta}]) for delta in deltas) + b": keep-alive\n\n"
        reply += b'data:{"choices":[{"delta":{"content":"\xe2\x82"}}]}\r\n\r\n'  # half a character
        reply += (
            frame(choices=[{"delta": {}, "finish_reason": "length"}]) + usage(50, 4) + b"data: [DONE]\n\n"
        )
        for start in range(0, len(reply), 7):
            yield reply[start : start + 7]
            await asyncio.sleep(0)

    with serve(answer) as mock:
        _, results = bench(mock.url, "-w", "single:output=4", "--prompts", "chat")
    assert results["scores"][0]["runs"][0]["chunks"] == 2 * 3


def test_a_failed_workload_costs_no_other_result_and_words_stay_words(bench, tmp_path):
    def answer(body):
        return web.Response(text="<b>long</b>", status=400) if prompt_length(body) > 99 else honest(body)

    with serve(answer, models=("<m>&\x01",)) as a, serve() as b:
        status, results = bench(f"<a>|&={a.url}", b.url, "-w", "prefill", "-w", SMALL, "--rounds", "2")
    assert status == 1
    assert [len(score["runs"]) for score in results["scores"]] == [0, 2, 2, 2]
    assert [score["ratio"] is None for score in results["scores"]] == [True, True, False, False]
    assert sum(prompt_length(body) > 99 for body in a.bodies) == 1
    assert r"- prefill, \<a>\|&: The server answered /completions with 400: \<b>" in (
        (tmp_path / "table.md").read_text()
    )
    assert {"<a>|&", "<m>&, mock", "failed"} <= set(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("-w quick", "no workload 'quick'; use one of single"),
        ("-w batch:rows=3", "no size 'rows'"),
        ("-w batch:output=0", "output is '0'; use 1 to"),
        ("-w batch:output=²", "output is '²'"),
        ("-w batch:requests=100000,prompt=100000", "lower them to"),
        ("-w interrupt:output=1", "no running stream"),
        ("--model a --model b", "--model is given 2 times"),
        ("URL", "2 servers are called"),
        ("ftp://127.0.0.1", "is not a server's URL"),
        ("127.0.0.1:99999", "is not a server's URL"),
        ("http://me:word@127.0.0.1", "holds a password"),
        ("--model \udc80", "is not a model's name"),
        ("--api-key é", "a header cannot carry"),
    ],
)
def test_bad_words_are_refused_before_any_request(words, problem, bench):
    with serve() as mock, pytest.raises(StartupError, match=problem):
        bench(mock.url, *words.replace("URL", mock.url).split())
    assert mock.bodies == []


def test_a_folder_that_cannot_be_written_is_told_before_the_rounds(bench, tmp_path):
    (tmp_path / "file").touch()
    with serve() as mock, pytest.raises(StartupError, match="Cannot write in"):
        bench(mock.url, "-o", str(tmp_path / "file"))
    assert len(mock.bodies) == 2


@pytest.mark.parametrize("text", ["[]", "{", '{"a": NaN}', '{"a": "\\ud800"}'])
def test_extra_fields_that_could_not_be_sent_are_refused(text, bench, capsys):
    with serve() as mock, pytest.raises(SystemExit, match="2"):
        bench(mock.url, "--extra-body", text)
    assert "is not a JSON object" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_runs_that_have_finished(tmp_path, number):
    (tmp_path / "table.md").write_text("an earlier run")
    is_waiting = threading.Event()

    def answer(body):
        if prompt_length(body) < 1024:
            return honest(body)
        is_waiting.set()
        return silent(body)

    with serve(answer) as mock:
        words = ["-m", "ninelives", "bench", mock.url, "-w", SMALL, "-w", "prefill", "-o", tmp_path]
        with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as process:
            is_waiting.wait(120)
            meanwhile = (tmp_path / "table.md").read_text()
            process.send_signal(number)
            assert "Traceback" not in process.communicate(timeout=120)[1]
    scores = json.loads((tmp_path / "results.json").read_text())["scores"]
    assert (process.returncode, [len(score["runs"]) for score in scores]) == (128 + number, [1, 0])
    assert meanwhile == "an earlier run"
    assert "not run" in (tmp_path / "chart.svg").read_text()


def test_help_imports_no_client():
    slow = {"aiohttp", "tqdm", "asyncio", "matplotlib"}
    script = f"import sys, ninelives.cli.bench; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
