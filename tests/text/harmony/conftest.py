import pytest

from tests.text.harmony.support import write_harmony
from tests.text.support import Host


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_harmony(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="session")
def host(folder):
    """With no flag."""
    return Host(folder)
