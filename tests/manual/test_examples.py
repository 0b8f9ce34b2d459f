"""Runs every example of the manual. Only models, ports and sizes are replaced.

An example belongs to the first pattern that it starts with: one of NOT_RUN, or that of a test under `runs`.
One that belongs to none fails `test_every_example_is_run_or_excused`.
"""

import ast
import json
import re
import shlex
import urllib.request

import psutil
import pytest

from ninelives import StartupError
from ninelives.cli.main import make_parser
from tests.faults.ray_cluster import ray_cluster
from tests.manual.pages import PAGES, examples, read
from tests.manual.reading import check_command
from tests.manual.shell import Shell
from tests.observe.collectors import run_collector
from tests.support.engines import SMOL, check_calm, open_engine
from tests.support.tiny import write_tiny
from tests.text.support import write_thinker

NOT_RUN = {
    r"make (test|lint)": "these are the tests",
    r"make gpu-check": "it needs a card; tests/bench/test_gpu_check.py runs its stages on the CPU",
    r"pip install": "it would change the environment under test",
    r"docker |kubectl ": "they need a Docker engine or a cluster; test_deployment.py checks their files",
    r"ray start": "it reaches beyond loopback, so the Ray example gets a cluster from tests/faults",
    r"vllm-router": "it is another project's program",
    r"python -m bench\.host": "it takes minutes; tests/bench/test_host.py runs its parts",
    r"NUMBA_CPU_NAME=": "it compiles every kernel again, and only for x86",
    r"TRITON_INTERPRET=": "it is slow; tests/gpu/kernels/triton/test_serving.py serves with these flags",
}
STAND_INS = {  # the folders are those of `models`
    r"Qwen/Qwen3\.5-[\w.-]+|(?<=transformers\.py )FOLDER": "./hybrid",
    r"Qwen/[\w.-]+|HuggingFaceTB/[\w.-]+|\bMODEL\b|\bFOLDER\b": "./dense",
}

unclaimed = [example for page in PAGES for example in examples(page, read(page))]
idle_patterns = []


def claim(pattern, language="sh"):
    """The place of each example that starts so, by its text."""
    found = [one for one in unclaimed if one.language == language and re.match(pattern, one.text, re.S)]
    unclaimed[:] = [one for one in unclaimed if one not in found]
    idle_patterns.extend([] if found else [pattern])
    return {one.text: one.place for one in found}


def runs(*patterns, language="sh", adapt=str):
    """Examples that `adapt` makes equal are run once."""
    places = {adapt(text): place for one in patterns for text, place in claim(one, language).items()}
    return pytest.mark.parametrize("text", list(places), ids=list(places.values()))


def shrunk(text):
    for pattern, folder in STAND_INS.items():
        text = re.sub(pattern, folder, text)
    return text


def small_server(command):
    """On any port, with two ranks at most and no spare."""
    return (
        re.sub(r" --port \d+| &$", "", shrunk(command)).replace("-tp 8", "-tp 2")
        + " --port 0 --no-warm-spare"
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Tiny, but with the contexts of Qwen3.5 and Qwen3."""
    folder = tmp_path_factory.mktemp("models")
    return [
        write_thinker(folder / "hybrid", "qwen3_5", max_position_embeddings=262_144),
        write_tiny(folder / "dense", max_position_embeddings=40_960),
    ]


@pytest.fixture
def shell(tmp_path, models):
    return Shell(tmp_path, models)


def check_answers(server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == 8
    check_calm(server.status())
    assert [event["event"] for event in server.events() if event["level"] != "info"] == []


claim(r".*└─", language="")  # a diagram


def test_every_example_is_run_or_excused():
    assert unclaimed == [], "run it in this file, or give the reason in NOT_RUN"
    assert idle_patterns == [], "no example starts so any more"


def test_no_command_or_block_escapes_the_list():
    page = (
        "```sh\na 1 \\\n  2  # why\n\nb '\n' |\n  c\n```\n- x\n  ~~~\n  d\n  ~~~\n```diff\n-e\n+f\n```\n"
        "```sh\ng() { h; }\ng\n```"
    )
    assert examples("p", page) == [
        ("p:2", "sh", "a 1   2"),
        ("p:5", "sh", "b '\n' |\n  c"),
        ("p:11", "", "d"),
        ("p:15", "sh", "f"),
        ("p:18", "sh", "g() { h; }\ng"),
    ]


@runs(*NOT_RUN)
def test_what_cannot_run_here_is_at_least_understood(text):
    check_command(text)


@pytest.mark.slow
@runs(r"engine\(\) .*kill -9")
@pytest.mark.parametrize("start", list(claim(r"make serve$")))
def test_the_readmes_stream_survives_kill_9_unchanged(start, text, shell):
    """With real weights and the README's own sizes, so the kill must land in time as it does for a reader."""
    shell.variables |= {"MODEL": SMOL, "ARGS": "--port 0"}
    with shell.serve(start) as server:
        (victim,) = server.status()["workers"]
        printed = shell.run(text.replace("127.0.0.1:8000", server.url))
        status, metrics = server.status(), server.get("/metrics")[1].decode()
        assert not psutil.pid_exists(victim["pid"])
    *told, counts, verdict = printed.splitlines()
    before, after = "\n".join(told).split(" [kill -9] ")
    assert before + after == (shell.folder / "story.txt").read_text()
    assert len(after.split()) > len(before.split()) > 10
    assert verdict == "identical"
    assert counts == '{"worker_restarts":1,"requests_resumed":1}'
    assert all(f"`{line}`" in read("README.md") for line in (counts, verdict))
    assert [incident["cause"] for incident in status["incidents"]] == ["worker killed"]
    assert re.search(r"(?m)^vllm:generation_tokens_total\S* 400(\.0)?$", metrics)


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    with Shell(tmp_path_factory.mktemp("server"), models).serve(
        small_server("ninelives serve MODEL")
    ) as server:
        yield server


def aimed(command, server):
    return re.sub(r"(http://)?127\.0\.0\.1:\d+", server.url, command)


@pytest.mark.slow
@runs(r"curl .*/v1/chat/completions")
def test_curl_gets_a_stream(text, shell, server):
    printed = shell.run(aimed(text, server))
    assert '"role":"assistant"' in printed and "data: [DONE]" in printed and '"error"' not in printed


@pytest.mark.slow
@runs(r"ninelives bench")
def test_bench_writes_its_table(text, shell, server):
    printed = shell.run(f"{aimed(text, server)} --rounds 1 --vocab-size 256")
    (table,) = shell.folder.glob("*/table.md")
    assert "Tokens/s" in table.read_text() and table.read_text() in printed


@pytest.mark.slow
@runs(r"ninelives serve .*--distributed-executor-backend ray", adapt=small_server)
def test_a_server_answers_from_a_ray_cluster(text, shell):
    with ray_cluster() as cluster:
        node = cluster.add_node(cpus=2)
        shell.variables |= cluster.environment | {"OMP_NUM_THREADS": "1"}
        with shell.serve(text.replace("-tp 2", "-tp 1")) as server:
            check_answers(server)
            assert [worker["node"] for worker in server.status()["workers"]] == [node] * 2


@pytest.mark.slow
@runs(r"(\w+=\S+\s+)*ninelives serve .*--otlp-traces-endpoint", adapt=small_server)
def test_a_server_sends_its_spans(text, shell):
    with (
        run_collector("http/protobuf") as collector,
        shell.serve(re.sub(r"http://\S+", collector.endpoint, text)) as server,
    ):
        check_answers(server)
        assert server.wait_for(lambda: collector.spans)[0].name == "llm_request"


@pytest.mark.slow
@runs(r"ninelives serve", adapt=small_server)
def test_a_server_answers_and_has_nothing_to_warn_of(text, shell):
    with shell.serve(text) as server:
        check_answers(server)


@pytest.mark.slow
@runs(r"model: ", language="yaml", adapt=shrunk)
def test_a_config_file_serves(text, shell):
    (shell.folder / "flags.yaml").write_text(text)
    with shell.serve(small_server("ninelives serve --config flags.yaml")) as server:
        check_answers(server)
        names = [model["id"] for model in json.loads(server.get("/v1/models")[1])["data"]]
        assert f"[{', '.join(names)}]" in text


def run_here(command):
    """In this process, which has done its imports."""
    arguments = make_parser().parse_args(shlex.split(command)[1:])
    assert arguments.run(arguments) == 0


@pytest.fixture
def wide(tmp_path):
    """The heads of Qwen3-30B-A3B, and the context of Qwen3.5."""
    sizes = {
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "hidden_size": 128,
        "intermediate_size": 512,
    }
    return write_tiny(tmp_path, max_position_embeddings=262_144, **sizes)


@runs(r"ninelives plan")
def test_a_plan_is_printed(text, wide, capsys):
    run_here(re.sub(r"Qwen/\S+|MODEL", str(wide), text))
    assert "KV cache" in capsys.readouterr().out


@runs(r"--tensor-parallel-size 7", language="")
def test_the_refusal_reads_as_it_is_quoted(text, wide):
    with pytest.raises(StartupError) as refusal:
        run_here(f"ninelives plan {wide} -tp 7")
    assert str(refusal.value) == text


@runs(r"ninelives chaos sim")
def test_the_simulator_passes(text, capsys):
    run_here(re.sub(r"--seeds \d+", "--seeds 3", text))
    assert re.search(r"3 seeds, 0 with violations|seed \d+: passed", capsys.readouterr().out)


@pytest.mark.slow
@runs(r"ninelives chaos live", adapt=shrunk)
def test_the_live_harness_passes(text, shell):
    printed = shell.run(f"{text} --duration 2 --calls 4 --clients 2 --gap 0.2")
    assert "ok    No token changes" in printed


@pytest.mark.slow
@runs(r"python bench/(runner|versus_transformers)\.py", adapt=shrunk)
def test_a_benchmark_gives_its_figures(text, shell):
    sizes = "1x16x4" if "runner" in text else "--prompt 16 --output 4 --rounds 1"
    assert "tokens_per_s" in shell.run(f"{text} {sizes}")


@pytest.mark.slow
@runs(r"python bench/speculation\.py", adapt=shrunk)
def test_the_benchmark_of_drafts_gives_its_ratio(text, shell):
    assert "copy and edit: median" in shell.run(text.replace("./dense", f"{SMOL} --rounds 1"))


@pytest.mark.slow
@runs(r"import asyncio", language="python")
def test_a_script_prints_its_answers(text, shell):
    (shell.folder / "example.py").write_text(text)
    assert len(shell.run("python example.py").split()) > 30


@pytest.mark.slow
@runs(r"primes = ", language="python")
async def test_a_fragment_gets_the_format_that_it_asks_for(text):
    code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with open_engine(SMOL) as engine:
        await eval(code, names := {"engine": engine})
    assert [type(item) for item in json.loads(names["reply"].text)] == [int] * 3
