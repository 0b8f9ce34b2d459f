"""`--config`: a file as people really save it reads the same as a clean one, or is refused with the cause."""

import codecs

import pytest

from ninelives import StartupError
from tests.cli.parsing import parse_serve_args

CLEAN = """# café
model: org/model
port: 8848
served-model-name:
  - 1.10
  - no
api-key: 0123
max-model-len: 32K
enable-prefix-caching: false
enforce-eager: true
speculative-config:
  method: ngram
  num_speculative_tokens: 3
hf-overrides: '{"rope_theta": 1000000.0}'
"""
SAME = [
    *["org/model", "--port", "8848", "--served-model-name", "1.10", "no", "--api-key", "0123"],
    *["--max-model-len", "32768", "--no-enable-prefix-caching", "--enforce-eager"],
    *["-sc", '{"method": "ngram", "num_speculative_tokens": 3}', "--hf-overrides", '{"rope_theta": 1e6}'],
]
SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "underscores": CLEAN.replace("max-model-len", "max_model_len").replace("e-config", "e_config").encode(),
    "leading dashes": CLEAN.replace("port:", "--port:").replace("speculative-config", "-sc").encode(),
    "trailing spaces": CLEAN.replace("\n", "  \n\n").encode(),
    "document marks": f"---\n{CLEAN}---\n".encode(),
    "no last line break": CLEAN.rstrip().encode(),
    "quoted": CLEAN.replace("8848", '"8848"').replace("false", "'False'").replace("true", "yes").encode(),
    "negated": CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true").encode(),
    "dotted": CLEAN.replace(
        """hf-overrides: '{"rope_theta": 1000000.0}'""", "hf-overrides.rope_theta: 1e6"
    ).encode(),
    "null": (CLEAN + "seed:\nrevision: null\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def run(data, *words):
        (tmp_path / "serve.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return parse_serve_args([*words, "--config", str(tmp_path / "serve.yaml")])

    return run


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, how):
    assert read(SAVED[how]) == parse_serve_args(SAME)


def test_the_command_line_beats_the_file_with_no_notice(read):
    line = read(CLEAN, "other", "--port", "1", "--enable-prefix-caching", "-sc.method", "mtp")
    assert (line.model, line.server.port, line.engine.enable_prefix_caching) == ("other", 1, True)
    assert line.engine.speculative_config == {"method": "mtp", "num_speculative_tokens": 3}
    assert (line.engine.max_model_len, line.notices) == (32768, [])


def test_a_repeated_key_and_an_idle_one_get_their_notices(read):
    line = read("block-size: 8\nblock_size: 32\nswap-space: 4\nenable-ssl-refresh: false", "m")
    assert line.engine.block_size == 32
    assert [notice.split()[0] for notice in line.notices] == ["--block-size", "--swap-space"]


def test_a_template_keeps_its_own_spacing(read):
    template = "{{ a }}:\t \n\t{{ b }} \n"
    block = "".join(f"  {line}\n" for line in template.splitlines())
    assert read(f"chat-template: |\n{block}port: 1\n", "m").engine.chat_template == template


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nmax-modle-len: 4", "serve.yaml, line 2); did you mean --max-model-len?"),
        ("enable-ssl-refresh: true\nport: many", "--enable-ssl-refresh is refused"),
        ("port: [1, 2]", "line 1) takes one value"),
        ("enforce-eager: maybe", "takes true or false"),
        ("enforce-eager:", "has no value"),
        ("api-key:", "has no value"),
        ("api-key: []", "--api-key"),
        ("api-key: {a: b}", "--api-key"),
        ("port: 1\nrevision: café".encode("latin-1"), "not valid UTF-8 at line 2; save the file as UTF-8"),
        ("port: 1".encode("utf-32"), "line 1 has U+0000 (a control character); save the file as plain UTF-8"),
        ("port: 1".encode("utf-16-le"), "line 1 has U+0000"),
        ("port: 1\nseed: 2\n\x1a".encode("utf-16"), "line 3 has U+001A"),
        ("hf-overrides:\n\ta: 1", "line 2: found character '\\t' that cannot start any token; replace tabs"),
        ("seed: 1\nport:\xa01\nhost: a", "line 2 has U+00A0 (no-break space)"),
        ("seed: 1\nrevision: 'main\nport: 1", "while scanning a quoted scalar at line 2"),
        ("port: 1\n  host: [", "not valid YAML at line 2"),
        ("port=1", "one mapping"),
        ("port: 1\n---\nport: 2", "one mapping"),
        ("config: other.yaml", "There is no flag --config"),
        ("hf-overrides: {a: !!python/name:os.getpid ''}", "not valid YAML"),
        ("hf-overrides: &a {b: *a}", "cannot be used"),
        pytest.param("a: " + "[" * 5000, "cannot be used", id="deep"),
        pytest.param("#" * (2 << 20), "over the limit", id="huge"),
    ],
)
def test_a_bad_file_is_explained(read, text, words):
    with pytest.raises(StartupError) as raised:
        read(text, "m")
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hf-overrides:\n\xa0\xa0dtype: float16", "line 2 has U+00A0"),
        ("api-key: secret\xa0", "line 1 has U+00A0"),
        ("api-key: secret\xa0# ours", "line 1 has U+00A0"),
        ("api-key:\n- one\n- \u200bsecret", "line 3 has U+200B (zero width space)"),
        ("api-key: “secret”", "line 1 has curly quotes"),
        ("hf-overrides:\n  a: ‘secret’", "line 2 has curly quotes"),
        ("api-key: !ENV secret", "reads as a tag; quote it"),
        ("hf-overrides:\n  a: 010", "line 2 has a number that YAML reads in base 8"),
        ("hf-overrides: {a: 1:30}", "base 8 or 60"),
        ("hf-overrides: {a:1}", "line 1 has no space after a colon"),
    ],
)
def test_valid_yaml_that_means_something_else_than_it_shows_is_refused(read, text, cause):
    with pytest.raises(StartupError) as raised:
        read(text, "m")
    assert cause in str(raised.value)
    assert "secret" not in str(raised.value)


def test_a_quoted_value_may_hold_what_a_bare_one_may_not(read):
    line = read("""hf-overrides: {a: "“b”\xa0", c: '010', d: '!e', f: 0, g: -10, "h:i": null}""", "m")
    assert line.engine.hf_overrides == {"a": "“b”\xa0", "c": "010", "d": "!e", "f": 0, "g": -10, "h:i": None}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.yaml cannot be read: No such file"):
        parse_serve_args(["m", "--config", str(tmp_path / "absent.yaml")])
