"""Runs every example of the manual. Only models, ports and sizes are replaced.

An example belongs to the first pattern that it starts with: one of NOT_RUN, or that of a test under `runs`.
One that belongs to none fails `test_every_example_is_run_or_excused`.
"""

import ast
import json
import platform
import re
import shlex
import socket
import sysconfig
import urllib.request
import venv
from pathlib import Path

import psutil
import pytest
from PIL import Image

from ninelives import StartupError
from ninelives.cli.main import make_parser
from tests.faults.ray_cluster import ray_cluster
from tests.manual.kubernetes import kubernetes
from tests.manual.pages import PAGES, ROOT, examples, read
from tests.manual.shell import Shell
from tests.observe.collectors import run_collector
from tests.support.adapters import write_adapter
from tests.support.engines import SMOL, check_calm, open_engine
from tests.support.servers import Server, free_ports
from tests.support.tiny import write_tiny
from tests.support.tiny_transformers import write_architecture
from tests.support.tiny_vision import write_tiny_vision
from tests.text.harmony.support import write_harmony
from tests.text.support import write_thinker

NOT_RUN = {r"docker ": "it needs a Docker engine; test_deployment.py checks the Dockerfile"}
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


def ask(url):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}
    headers = {"Content-Type": "application/json", "Authorization": "Bearer sk-one"}  # the manual's key
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == 8


def check_answers(server):
    ask(server.url)
    check_calm(server.status({"x-api-key": "sk-one"}))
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
def test_docker_is_given_the_image_that_the_manifest_names(text):
    (image,) = set(re.findall(r"image: (\S+)", read("deploy/kubernetes.yaml")))
    assert image in text.split()


@pytest.mark.slow
@runs(r"make test$")
def test_make_runs_the_tests(text, shell):
    assert " passed" in shell.run(f"{text} ARGS=tests/actors")


@pytest.mark.slow
@runs(r"pip install")
def test_pip_installs_the_command_with_an_extra(text, shell):
    """Into a new environment that sees the libraries of this one, so an extra must ask for no other."""
    target = shell.folder / "new"
    venv.create(target)
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": target}))
    (libraries / "tested.pth").write_text(sysconfig.get_path("purelib"))
    printed = shell.run(f"cd {ROOT} && {target}/bin/python -m {text} --no-build-isolation --no-compile")
    assert "Successfully installed ninelives" in printed and "does not provide the extra" not in printed
    del shell.variables["PYTHONPATH"]
    assert "1 seed" in shell.run(f"{target}/bin/ninelives chaos sim --seeds 1")


@pytest.mark.kubernetes
@pytest.mark.parametrize("script", ["\n".join(claim(r"kubectl "))], ids=["docs/deployment.md"])
def test_kubernetes_takes_the_manifest_and_its_key(script, shell):
    with kubernetes(shell.folder) as config:
        shell.variables |= {"KUBECONFIG": str(config), "KUBECACHEDIR": str(shell.folder)}
        assert "Warning" not in shell.run(script)
        stored = shell.run(
            "kubectl get secret,statefulset,service --field-selector metadata.name=ninelives -o json"
        )
        secret, servers, _ = json.loads(stored)["items"]
        (container,) = servers["spec"]["template"]["spec"]["containers"]
        (key,) = (variable["valueFrom"]["secretKeyRef"] for variable in container["env"])
        assert key["name"] == secret["metadata"]["name"] and secret["data"][key["key"]]
        for slip, told, status in (
            ("s/livenessProbe/liveProbe/", "unknown field", 1),
            ("/seccomp/d", "Warning", 0),
        ):
            assert told in shell.run(f"sed {slip} deploy/kubernetes.yaml | kubectl apply -f -", status)


@pytest.mark.slow
@runs(r"engine\(\) .*kill -9")
@pytest.mark.parametrize("second_act", list(claim(r"server\(\) .*kill -9")), ids=["and the server's"])
@pytest.mark.parametrize("start", list(claim(r"make serve$")))
def test_the_readmes_stream_survives_kill_9_unchanged(start, text, second_act, shell):
    """With real weights and the README's own sizes, so the kill must land in time as it does for a reader."""
    port, routers = free_ports(2)
    shell.variables |= {"MODEL": SMOL, "ARGS": f"--port {port}"}
    with shell.serve(start) as server:
        (victim,) = server.status()["workers"]
        printed = shell.run(text.replace("127.0.0.1:8000", server.url))
        status, metrics = server.status(), server.get("/metrics")[1].decode()
        assert not psutil.pid_exists(victim["pid"])
        script = text[: text.index("story | tee")] + second_act.replace("8001", str(routers))
        with shell.start(script.replace("127.0.0.1:8000", server.url)) as (second, log):
            server.process.wait(120)
            assert second.poll() is None
            with shell.serve(start) as again:
                assert second.wait(120) == 0, log.read_text()
                assert 0 < again.status()["tokens"]["output"] < 190
    story = (shell.folder / "story.txt").read_text()
    assert log.read_text().replace(" [kill -9] ", "", 1) == f"{story}\nidentical\n"
    *told, counts, verdict = printed.splitlines()
    before, after = "\n".join(told).split(" [kill -9] ")
    assert before + after == story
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
@runs(r'curl .*"tool_choice": "required"')
def test_curl_gets_a_tool_call(text, shell, server):
    assert '"function":{"name":"get_weather"' in shell.run(aimed(text, server))


@pytest.mark.slow
@runs(r"curl .*/detokenize")
def test_curl_shows_the_prompt_of_a_chat(text, shell, server):
    assert "<|im_start|>user\nHi<|im_end|>" in shell.run(aimed(text, server))


def run_client(script, server, model):
    """Return the script's variables. It runs in this process, which may have imported `openai` already."""
    exec(re.sub(r'HuggingFaceTB/[^"]+', model, aimed(script, server)), names := {})
    names["client"].close()
    return names


@pytest.mark.slow
@runs(r"from openai .*previous_response_id", language="python")
def test_a_client_follows_up_a_stored_response(text, server):
    names = run_client(text, server, "./dense")
    assert names["second"].usage.input_tokens > names["first"].usage.input_tokens + len(
        "My cat is called Ada."
    )


@pytest.mark.slow
@runs(r"from base64 .*image_url", language="python")
def test_a_client_sends_an_image(text, shell, monkeypatch):
    write_tiny_vision(shell.folder / "vision", "smolvlm")
    Image.new("RGB", (40, 30), "orange").save(shell.folder / "cat.jpg")
    monkeypatch.chdir(shell.folder)
    with shell.serve(small_server("ninelives serve ./vision")) as server:
        assert run_client(text, server, "./vision")["reply"].usage.completion_tokens > 0
        assert re.search(r"(?m)^ninelives:spans_encoded_total\S* [1-9]", server.get("/metrics")[1].decode())


@pytest.mark.slow
@runs(r"curl .*/v1/chat/completions")
def test_curl_gets_a_stream(text, shell, server):
    printed = shell.run(aimed(text, server))
    assert '"role":"assistant"' in printed and "data: [DONE]" in printed and '"error"' not in printed


@pytest.mark.slow
@runs(r"curl \S+ \S+/engine \| jq")
def test_curl_gets_every_field_of_the_status_that_it_asks_for(text, shell, server):
    fields = json.loads(shell.run(aimed(text, server)))
    assert fields["state"] == "serving" and None not in fields.values()


@pytest.mark.slow
@runs(r"curl .*/v1/embeddings")
@pytest.mark.parametrize("start", list(claim(r"ninelives serve sentence-transformers/")), ids=["MiniLM"])
def test_curl_gets_embeddings(start, text, shell):
    with shell.serve(small_server(start)) as server:
        assert shell.run(aimed(text, server)).count('"object":"embedding"') == 2


@pytest.mark.slow
@runs(r"python -m benchmarks\.embeddings")
def test_the_benchmark_of_embeddings_gives_its_figures(text, shell):
    """Its status tells whether the targets hold, which no test may judge."""
    assert "largest difference" in shell.run(f"{text} --texts 8 --rounds 1 || true")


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
@runs(r"ninelives serve .*--enable-lora", adapt=small_server)
@pytest.mark.parametrize("call", list(claim(r'curl .*"model": "sql"')), ids=["and its call"])
def test_a_server_answers_with_its_adapter(text, call, shell):
    write_adapter(shell.folder / "dense", shell.folder / "sql-adapter", target_modules="all-linear")
    with shell.serve(text) as server:
        check_answers(server)
        assert server.get("/v1/models/sql")[0] == 200
        assert '"model":"sql"' in shell.run(aimed(call, server))


@pytest.mark.slow
@runs(r"ninelives serve openai/gpt-oss", adapt=small_server)
def test_a_server_chooses_the_parsers_of_harmony(text, shell):
    write_harmony(shell.folder / text.split()[2])
    with shell.serve(text) as server:
        check_answers(server)
        assert any("openai_gptoss" in event.values() for event in server.events())


@pytest.mark.slow
@runs(r"ninelives serve google/gemma-2", adapt=small_server)
def test_a_server_says_that_it_runs_the_code_of_transformers(text, shell):
    write_architecture(shell.folder / text.split()[2], "Gemma2ForCausalLM")
    with shell.serve(text) as server:
        ask(server.url)
        assert any("runs through transformers' code" in event["event"] for event in server.events())


@pytest.mark.slow
@runs(r"vllm-router")
def test_a_router_takes_turns_between_two_servers(text, shell, server):
    port, metrics = free_ports(2)
    with shell.serve(small_server("ninelives serve MODEL")) as other:
        command = text.replace("http://127.0.0.1:8001 http://127.0.0.1:8002", f"{server.url} {other.url}")
        with shell.start(f"{command} --port {port} --prometheus-port {metrics}") as started:
            router = Server(*started)
            router.url = f"http://127.0.0.1:{port}"
            router.wait_for(lambda: is_listening(port) and router.get("/readiness")[0] == 200)
            before = server.status()["tokens"]["output"]
            for _ in range(4):
                ask(router.url)
        assert [server.status()["tokens"]["output"] - before, other.status()["tokens"]["output"]] == [16, 16]


@pytest.mark.slow
@runs(r"ninelives route")
def test_the_router_answers(text, shell, server):
    with shell.serve(re.sub(r"--port \d+", "--port 0", aimed(text, server))) as router:
        ask(router.url)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@runs(r"(\w+=\S+\s+)*ninelives serve", adapt=small_server)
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
@runs(r"ninelives chaos live .*--hostile", adapt=shrunk)
def test_hostile_clients_are_sent_and_poison_is_rationed(text, shell):
    """The other cases have a bar on speed, which no test may judge."""
    assert "3 422, 1 429" in shell.run(f"{text} --duration 5 --case poison")


@pytest.mark.slow
@runs(r"python -m benchmarks\.router")
def test_the_routers_benchmark_gives_its_figures(text, shell):
    """Its status tells whether the targets hold, which no test may judge."""
    printed = shell.run(f"{text} --streams 4 --tokens 20 --rounds 1 --calls 50 || true")
    assert "  added" in printed and re.search(r"50 calls: lost +0 ", printed)


@pytest.mark.slow
@runs(r"ninelives chaos live", adapt=shrunk)
def test_the_live_harness_passes(text, shell):
    printed = shell.run(f"{text} --duration 2 --calls 4 --clients 2 --gap 0.2")
    assert "ok    No token changes" in printed


@pytest.mark.cpu_build
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU cannot run Haswell's code")
@runs(r"NUMBA_CPU_NAME=haswell .* python benchmarks/runner\.py")
def test_the_runners_benchmark_runs_on_an_older_instruction_set(text, shell):
    assert "tokens_per_s" in shell.run(f"{text} --model ./dense 1x16x4")


@pytest.mark.slow
@runs(r"python benchmarks/versus_transformers\.py", adapt=shrunk)
def test_the_comparison_with_transformers_gives_its_figures(text, shell):
    assert "tokens_per_s" in shell.run(f"{text} --prompt 16 --output 4 --rounds 1")


@pytest.mark.slow
@runs(r"python -m benchmarks\.host")
@pytest.mark.parametrize(
    ("target", "status", "verdict"), [(1e9, 0, "Every target holds."), (-1, 1, "Targets missed: 2.")]
)
def test_the_hosts_benchmark_tells_a_met_target_from_a_missed_one(text, shell, target, status, verdict):
    """No machine's speed can change either verdict. The other parts are in tests/benchmarks/test_host.py."""
    (shell.folder / "with_target.py").write_text(
        "import runpy\nfrom benchmarks.host import idle\n"
        f"idle.TARGET_PERCENT, idle.SETTLE_S, idle.WATCH_S = {target}, 0, 0.1\n"
        f"runpy.run_module({text.split()[2]!r}, run_name='__main__')\n"
    )
    first, second, *rest = shell.run("python with_target.py --only idle --model ./dense", status).splitlines()
    assert first.startswith("An idle server")
    assert second.startswith("  with --state-dir none")
    assert rest == ["", verdict]


@pytest.mark.slow
@runs(r"python -m benchmarks\.step_overhead")
def test_the_benchmark_of_a_steps_python_gives_its_figures(text, shell):
    assert "penalties" in shell.run(f"{text} 1x16 --rounds 1")


@pytest.mark.slow
@runs(r"make gpu-check")
def test_the_gpu_check_writes_its_report(text, shell):
    """On the CPU's kernels, and one stage. The others are in tests/benchmarks/test_gpu_check.py."""
    given = re.search(r"ARGS='(.*)'|$", text)[1] or "machine"
    printed = shell.run(f"{text} ARGS='--kernels cpu --tiny {given}'")
    findings = json.loads((shell.folder / "build" / "gpu-check" / "report.json").read_text())
    assert {finding["stage"] for finding in findings} == {given.split()[-1]}
    assert (shell.folder / "build" / "gpu-check" / "report.md").read_text() in printed


@pytest.mark.slow
@runs(r"python benchmarks/speculation\.py", adapt=shrunk)
def test_the_benchmark_of_drafts_gives_its_ratio(text, shell):
    assert "copy and edit: median" in shell.run(text.replace("./dense", f"{SMOL} --rounds 1"))


@pytest.mark.slow
@runs(r"import asyncio", language="python")
def test_a_script_prints_its_answers(text, shell):
    (shell.folder / "example.py").write_text(text)
    assert len(shell.run("python example.py").split()) > 30


@pytest.mark.slow
@runs(r"rollout = ", language="python")
async def test_a_fragment_changes_the_weights(text, tiny, tmp_path):
    code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with open_engine(tiny) as engine:
        await eval(code, {"engine": engine, "folder": write_tiny(tmp_path, seed=1)})


@pytest.mark.slow
@runs(r"primes = ", language="python")
async def test_a_fragment_gets_the_format_that_it_asks_for(text):
    code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with open_engine(SMOL) as engine:
        await eval(code, names := {"engine": engine})
    assert [type(item) for item in json.loads(names["reply"].text)] == [int] * 3


@pytest.mark.slow
@runs(r"questions = ", language="python")
async def test_a_fragment_maps_every_question(text, tiny):
    code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    printed = []
    async with open_engine(tiny) as engine:
        await eval(code, {"engine": engine, "print": lambda *words: printed.append(words)})
    assert sorted((index, type(answer)) for index, answer in printed) == [(n, str) for n in range(100)]


@pytest.mark.slow
@runs(r"ask\(\) .*ninelives run-batch", adapt=shrunk)
def test_a_batch_answers_its_requests(text, shell):
    printed = shell.run(text)
    assert "Name a river.: " in printed and "Name a city.: " in printed and '"errors": 0' in printed
