import pytest

from tests.text.support import write_thinker


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A tiny hybrid that thinks and calls tools."""
    return write_thinker(tmp_path_factory.mktemp("thinker"), "qwen3_5", max_position_embeddings=1024)
