"""The tables of flags and metrics in docs/ say what the code does."""

import re

import pytest

from ninelives.cli.flags import TAKES
from tests.config.tables import DOCS, TABLES, up_to_date


@pytest.mark.parametrize("page", TABLES)
def test_the_generated_tables_are_up_to_date(page):
    assert (DOCS / page).read_text() == up_to_date(page), "run python -m tests.config.tables"


@pytest.mark.parametrize("page", TABLES)
def test_every_flag_that_a_page_names_exists(page):
    named = {
        name.replace("-", "_") for name in re.findall(r"`--(?:no-)?([a-z][\w-]+)", (DOCS / page).read_text())
    }
    assert named - {*TAKES, "config", "help", "json", "device_memory"} <= {"no_", "tensor_par"}  # examples
