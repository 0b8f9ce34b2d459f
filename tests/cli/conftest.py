import pytest

from tests.cli.hub import run_hub


@pytest.fixture
def hub(tiny, tmp_path):
    with run_hub(tiny, tmp_path / "hub-home") as running:
        yield running
