import gc
import os
import secrets
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.interpreter import interpret_in_children

# A shell starts its background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # so that `auto` means the CPU on a machine with a GPU too
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads crawl beside the other test process

# The processes take files in this order, and then the rest, which are short, so that they end together.
ORDER = (
    "kernels/test_attention.py",  # on a cold cache, one process spends over a minute compiling the kernels
    *(
        "chaos/sim/",
        "kernels/triton/",
        "parsers/",
        "text/",
    ),  # meanwhile the other has these, which do without them
    *("manual/", "benchmarks/", "browser/", "chaos/", "gpu/", "faults/", "engine/", "http/", "router/"),
    *("cli/", "selfcheck/", "models/", "weights/", "kernels/", "incidents/", "batch/", "bench/", "test_"),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave a million objects that live for ever, and each full collection would visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The sort is stable, so each file stays together and in its own order."""

    def place(item):
        return next(
            (at for at, start in enumerate(ORDER) if item.nodeid.startswith(f"tests/{start}")), len(ORDER)
        )

    items.sort(key=place)


@pytest.fixture(scope="session", autouse=True)
def state_homes(tmp_path_factory):
    """No server of a fixture stores responses in the real home folder."""
    os.environ["XDG_STATE_HOME"] = str(folder := tmp_path_factory.mktemp("state"))
    return folder


@pytest.fixture(scope="session", autouse=True)
def quick_starts(tmp_path_factory):
    """A child gets its module path in one of two ways. A test's own `sitecustomize` comes first in both."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).parent / "support" / "start_up.py", folder / "sitecustomize.py")
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """What a file leaves unclosed then fails that file, and not whichever runs at the next collection."""
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def state_home(state_homes):
    """No test's server continues what another's has left."""
    os.environ["XDG_STATE_HOME"] = str(folder := state_homes / secrets.token_hex(8))
    return folder


@pytest.fixture
def unweighed_grammars(monkeypatch):
    """The meter walks the heap's free lists at each token, and in this process they grow very long."""
    monkeypatch.setattr("ninelives.gpu.worker.grammar_meter._heap_bytes", lambda: 0)


@pytest.fixture
def interpreter(monkeypatch, tmp_path_factory):
    """The processes that the test starts run the Triton kernels on the CPU."""
    interpret_in_children(monkeypatch, tmp_path_factory.mktemp("interpreter"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama with a tokenizer and a chat template."""
    from tests.support.tiny import write_tiny  # it imports torch, which reads the variables above

    return write_tiny(tmp_path_factory.mktemp("tiny"))
