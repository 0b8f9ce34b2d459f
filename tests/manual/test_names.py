"""Each flag, metric, file and command that the prose names is there."""

import re

import pytest

from ninelives import StartupError
from ninelives.cli.main import make_parser
from ninelives.observe.families import FAMILIES
from ninelives.observe.lora import LORA_INFO
from ninelives.router import families as router
from tests.manual.pages import PAGES, ROOT, read, spans
from tests.manual.reading import check_command

NOT_OUR_FLAGS = {"--no-", "--tensor-par"}  # the rules of spelling
NOT_OUR_FLAGS |= {"--stop-timeout", "--build-arg", "--gpus", "--shm-size"}  # Docker's
FOLDERS = ("ninelives/", "tests/", "benchmarks/", "docs/", "deploy/")


def flags_of(parser):
    yield from parser._option_string_actions
    for action in parser._subparsers._group_actions if parser._subparsers else ():
        for command in action.choices.values():
            yield from flags_of(command)


@pytest.fixture(scope="module")
def flags():
    scripts = "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))
    return {*flags_of(make_parser()), *re.findall(r'"(--[\w-]+)"', scripts), *NOT_OUR_FLAGS}


def unknown(text, flags):
    metrics = [family.name for family in (*FAMILIES, LORA_INFO, *router.FAMILIES)]

    def exists(span):
        if flag := re.match(r"--[\w-]+", span):
            return flag[0].replace("_", "-") in flags
        if re.fullmatch(r"(vllm|ninelives):\w+\*?", span):
            return span in metrics or (
                span[-1] == "*" and any(name.startswith(span[:-1]) for name in metrics)
            )
        if span.startswith(FOLDERS) and re.fullmatch(r"[\w./-]+", span):
            return (ROOT / span).exists() or (ROOT / "ninelives" / span).exists()
        return True

    return [span for span in spans(text) if not exists(span)]


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_metric_and_file_exists(page, flags):
    assert unknown(read(page), flags) == []


def test_a_name_that_does_not_exist_is_noticed(flags):
    wrong = ["--prot 1", "vllm:num_requests", "ninelives:none_*", "tests/none.py"]
    right = ["--port 1", "--seeds", "vllm:num_requests_running", "vllm:spec_*", "tests/conftest.py"]
    assert unknown(" ".join(f"`{span}`" for span in wrong + right), flags) == wrong


@pytest.mark.parametrize("page", PAGES)
def test_every_whole_command_in_a_sentence_is_understood(page):
    whole = r"make \w|python (-m benchmarks\.|benchmarks/)|ninelives (\w+ [^-]\S* \S|chaos sim)"
    for span in spans(read(page)):
        if re.match(whole, span) and "..." not in span:
            check_command(span)


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("A=1 ninelives serve M --prot 1 &", StartupError),
        ("ninelives plan M --port -1", StartupError),
        ("ninelives chaos sim --seeds many", SystemExit),
        ("make tset", AssertionError),
        ("make serve ARGS=--prot", StartupError),
        ("make gpu-check ARGS='--minutes many'", SystemExit),
        ("python -m benchmarks.host --only none", SystemExit),
        ("python benchmarks/none.py", FileNotFoundError),
        ("pip install '.[cuda,none]'", AssertionError),
    ],
)
def test_a_wrong_command_is_noticed(command, error):
    with pytest.raises(error):
        check_command(command)
