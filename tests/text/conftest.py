import pytest

from tests.text.support import write_thinker


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))
