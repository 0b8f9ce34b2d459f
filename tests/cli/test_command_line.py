"""vLLM's command lines: how flags are spelled, and what each one comes to."""

import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives import StartupError
from ninelives.cli.flags import SETTINGS, TAKES
from ninelives.cli.foreign import FOREIGN
from ninelives.config.declarations import flag, read_settings
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from tests.cli.parsing import parse_serve_args

INCIDENT_A = """Qwen/Qwen3.5-397B-A17B --trust-remote-code --served-model-name auto
  --distributed-executor-backend mp --data-parallel-size 1 --tensor-parallel-size 16 --enable-expert-parallel
  --model-loader-extra-config '{"enable_multithread_load":true,"num_threads":8}'
  --enable-prefix-caching --mamba-cache-mode align --async-scheduling
  --speculative-config '{"method":"qwen3_5_mtp","num_speculative_tokens":3,"enforce_eager":true}'
  --compilation-config '{"cudagraph_capture_sizes":[4,16,32],"cudagraph_mode":"FULL_DECODE_ONLY"}'
  --max-model-len 262144 --max-num-batched-tokens 16384 --max-num-seqs 128 --gpu-memory-utilization 0.90
  --enable-log-requests --enable-prompt-tokens-details --otlp-traces-endpoint http://127.0.0.1:4318/v1/traces
  --mm-processor-cache-gb 4 --mm-processor-cache-type shm --enable-auto-tool-choice
  --tool-call-parser qwen3_coder --trust-remote-code --load-format rfork --token-level-profiling
  --additional-config '{"enable_cpu_binding":true,"multistream_overlap_shared_expert":true}'"""


def read(line):
    return parse_serve_args(shlex.split(line))


def refusal(line):
    with pytest.raises(StartupError) as raised:
        read(line)
    return str(raised.value)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--max_model_len=2K", {"max_model_len": 2048}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}),
        ("--max-model-len 4k --max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--served-model-name a_b auto --seed -3", {"served_model_name": ("a_b", "auto"), "seed": -3}),
        ("--revision=a_b=c", {"revision": "a_b=c"}),
        ("-ep=true --enforce-eag=true", {"enable_expert_parallel": True, "enforce_eager": True}),
        ("--enable-prefix-cach=False", {"enable_prefix_caching": False}),
        ("-revision main", {"revision": "main"}),
        ("--tensor-par 2", {"tensor_parallel_size": 2}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no_async_scheduling --async-scheduling", {}),
        ("--async-scheduling=False --enforce-eager=true", {"async_scheduling": False, "enforce_eager": True}),
        ("-tp 2 -dp=3", {"tensor_parallel_size": 2, "data_parallel_size": 3}),
        ("-ep -q fp8", {"enable_expert_parallel": True, "quantization": "fp8"}),
        ("-pp 1 -n 1 -r 0 --cpu-offload-gb 0 --no-enable-ssl-refresh", {}),
        ("--kv-cache-dtype auto --tokenizer-mode slow --runner generate", {"runner": "generate"}),
        ("-O0 -O3 -O=2 -O 1", {}),
        ("--chat-template '--a_b {{ x }}'", {"chat_template": "--a_b {{ x }}"}),
        (
            "--speculative-config.method mtp -sc.num_speculative_tokens=3",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}},
        ),
        (
            """-cc.sizes+ 4,8 --compilation_config '{"sizes": [1], "a": 1}' -cc.sizes+=16 -cc.b.c -0.5""",
            {"compilation_config": {"sizes": [1, 4, 8, 16], "a": 1, "b": {"c": -0.5}}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_flags_are_spelled_as_in_vllm(flags, settings):
    line = read(f"org/a_model {flags}")
    assert (line.model, line.engine) == ("org/a_model", EngineSettings(**settings))


def test_the_model_may_be_a_flag_and_a_list_may_be_json():
    line = read("""--port 1 --model m --allowed-origins '["https://a.example", "*"]' --api-key 0123 b""")
    assert line.model == "m"
    assert line.server == ServerSettings(
        port=1, allowed_origins=("https://a.example", "*"), api_key=("0123", "b")
    )
    assert [notice.split()[0] for notice in line.notices] == ["--model"]


def test_incident_a_gets_one_notice_for_each_idle_flag():
    line = read(INCIDENT_A)
    assert line.engine.served_model_name == ("auto",)
    assert line.engine.speculative_config["num_speculative_tokens"] == 3
    assert line.server.enable_prompt_tokens_details
    repeat, *idle = line.notices
    assert repeat.startswith("--trust-remote-code is given more than once")
    assert [notice.split()[0] for notice in idle] == [
        "--trust-remote-code",
        "--mamba-cache-mode",
        "--mm-processor-cache-type",
        "--token-level-profiling",
        "--additional-config",
        "--load-format",
    ]
    assert "enable_cpu_binding, multistream_overlap_shared_expert" in idle[4]


def test_incident_a_with_its_ascend_flags_fails_with_one_message():
    message = refusal(INCIDENT_A + " --quantization ascend --reasoning-padding '<think>'")
    assert "--quantization cannot be 'ascend'" in message
    assert "--reasoning-padding is refused" in message


def test_every_refused_flag_is_named_at_once():
    flags = [
        "--enable-tower-connector-lora",
        "--pipeline-parallel-size 2",
        "--nnodes 2",
        "--node-rank 1",
        "--master-addr head",
        "--master-port 1",
        "--quantization bitsandbytes",
        "--kv-transfer-config.kv_role kv_both",
        "--middleware a.b",
        "--kv-cache-dtype fp8_e5m2",
        "--cpu-offload-gb 0.5",
        "--tokenizer-mode deepseek_v32",
        "--tool-server demo",
        "--task embed",
        "--trust-request-chat-template",
        "--distributed-executor-backend external_launcher",
        "--tool-call-parser kimi_k2",
        "--load-format gguf",
        "--port 70000",
        "--block-size many",
        "--max-num-sqes 4",
    ]
    message = refusal("m " + " ".join(flags))
    assert [one for one in flags if one.split()[0].split(".")[0] not in message] == []
    assert "--distributed-executor-backend ray" in message


@pytest.mark.parametrize(
    "flags",
    [
        "--mm-encoder-tp-mode data",
        "--disable-custom-all-reduce",
        "--disable-log-requests",
        "--swap-space 16",
        "--task generate",
        "--guided-decoding-backend outlines",
        "--allow-credentials",
        "--override-generation-config.enable_thinking true",
    ],
)
def test_a_flag_that_cannot_change_an_answer_gets_one_notice(flags):
    (notice,) = read(f"m {flags}").notices
    assert flags.split()[0].split(".")[0] in notice
    assert "no effect" in notice


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("m --tp 2", "did you mean -tp?"),
        ("m --trust-remote-cod3", "did you mean --trust-remote-code?"),
        ("m --zzz", "There is no flag --zzz; see --help."),
        ("m '--port 1'", "--port and its value are one word"),
        ("m --port 1 2", "'2' belongs to no flag"),
        ("--served-model-name a m", "Name a model, before the flags"),
        ("m --model n", "named twice"),
        ("""m -cc '{"a": }'""", "--compilation-config takes a JSON object"),
        ("""m --additional-config '[1]'""", "--additional-config takes a JSON object"),
        ("m -sc.method", "--speculative-config.method takes one value"),
        ("m -sc.method --enforce-eager", "--speculative-config.method takes one value"),
        ("m -cc.a 1 -cc.a.b 2", "a, which is not an object"),
        ("m -cc.a 1 -cc.a+ 2", "a is not a list"),
        ("m --port.a 1", "no dotted key"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization cannot be nan"),
        ("m --max-model-len 0", "--max-model-len cannot be 0"),
        ("m --api-key ''", "--api-key cannot be its value"),
        ("m --api-key []", "--api-key takes"),
    ],
)
def test_a_mistake_is_explained(line, words):
    assert words in refusal(line)


@pytest.mark.parametrize(
    "flags", ["--api-kye hunter2", "--api-kye=hunter2", "--hf-token hunter2", "'--api-key hunter2'"]
)
def test_no_refusal_shows_a_secret(flags):
    assert "hunter2" not in refusal(f"m {flags}")


_NAMES = st.sampled_from([flag(name) for name in TAKES])
_VALUES = st.sampled_from(["1", "-1", "1K", "auto", "", "{}", "[]", '["a"]', "{", "1e999", "\udcff", "a,b"])


@given(st.lists(_VALUES | _NAMES | st.builds(str.__add__, _NAMES, st.sampled_from([".a", ".a+", "=x"]))))
def test_any_words_give_settings_or_a_message(words):
    try:
        assert parse_serve_args(["m", *words]).model
    except (StartupError, SystemExit) as refused:
        assert refused.args not in ((), (0,))


def test_a_flag_is_declared_once():
    assert len(TAKES) == 1 + len(FOREIGN) + len(
        EngineSettings.__struct_fields__ + ServerSettings.__struct_fields__
    )


def test_the_library_takes_the_same_spellings_of_a_default():
    assert read_settings(EngineSettings, {"max_model_len": -1, "quantization": None}) == EngineSettings()


def test_help_is_grouped_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "ninelives", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(
        f"\n{one.title}:\n" in done.stdout and flag(one.name) in done.stdout for one in SETTINGS.values()
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {
        "ninelives.engine",
        "aiohttp",
        "numpy",
        "structlog",
        "torch",
        "transformers",
        "yaml",
    }


def test_flags_that_only_tune_vllms_speed_get_a_notice_each():
    flags = [
        "--moe-backend triton",
        "--no-use-tqdm-on-load --disable-cascade-attn",
        "--cuda-graph-sizes 1 2 4",
        "--max-seq-len-to-capture 8192",
        "--long-prefill-token-threshold 2k",
        "--stream-interval 5",
        "--safetensors-load-strategy eager",
    ]
    line = read("m " + " ".join(flags))
    assert line.engine == EngineSettings()
    assert len(line.notices) == len(flags)
    assert all(notice.split()[0] in given for notice, given in zip(line.notices, flags, strict=True))


def test_an_ambiguous_flags_value_is_not_shown(capsys):
    with pytest.raises(SystemExit):
        read("M --api='my secret'")
    said = capsys.readouterr().err
    assert "--api could match" in said and "secret" not in said
