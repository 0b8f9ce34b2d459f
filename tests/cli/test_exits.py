"""What the machine is to blame for ends in a sentence, and a bug keeps its traceback."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
from ninelives.cli.exits import run_and_exit

def command():
    {}

run_and_exit(command)
"""
LIMIT = "resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))"


def start(body):
    command = [sys.executable, "-c", SCRIPT.format(body)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("body", "sentence"),
    [
        ("bytearray(1 << 60)", "There is too little memory; free some."),
        ("open('/')", "Is a directory: /."),
        (f"{LIMIT}; open('/')", "Is a directory: /."),
        ("import sys; sys.stdout = open('/dev/full', 'w'); print('lost')", "No space left on device."),
        (
            f"{LIMIT}; import mmap; mmap.mmap(-1, 9 << 30)",
            "The limit on address space may be too low (OSError: [Errno 12] Cannot allocate memory); "
            "raise it with ulimit -v.",
        ),
    ],
)
def test_a_fault_of_the_machine_is_one_sentence(body, sentence):
    with start(body) as process:
        assert (process.communicate(timeout=60)[1], process.returncode) == (f"ninelives: {sentence}\n", 1)


@pytest.mark.parametrize("body", ["{}['key']", f"{LIMIT}; raise RuntimeError('ours')"])
def test_a_bug_keeps_its_traceback(body):
    with start(body) as process:
        assert process.communicate(timeout=60)[1].startswith("Traceback")


def test_a_reader_that_leaves_ends_the_command_in_silence():
    with start("print('line\\n' * 10**6)") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == ("", 141)


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_output_is_no_failure(closing, tiny):
    command = ["sh", "-c", f'exec "$@" {closing}', "sh", sys.executable, "-m", "ninelives", "plan", tiny]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
