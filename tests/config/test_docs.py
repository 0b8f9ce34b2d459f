"""The tables in docs/ say what the code does."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ninelives.cli.flags import describe_flags
from ninelives.config.settings import EngineSettings, ServerSettings, flag
from ninelives.http import body
from ninelives.http.app import OPEN_PATHS, make_app
from ninelives.http.openai.call import REFUSED_FIELDS
from ninelives.http.service import Service
from ninelives.lifecycle import options
from ninelives.lifecycle.supervisor import MAX_HELD_VALUES
from ninelives.text.chat import MAX_MESSAGES
from tests.support.engines import open_engine

DOCS = Path(__file__).parents[2] / "docs"


def section(page, title):
    return (DOCS / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def table(page, title):
    lines = [line for line in section(page, title).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def flag_rows(kind):
    for one in describe_flags(kind):
        default = "" if one.default in (None, ()) else f"`{str(one.default).lower()}`"
        choices = ", ".join(f"`{value}`" for value in getattr(one.type, "values", ()))
        yield [f"`{flag(one.name)}`", default, one.help + (f" One of {choices}." if choices else "")]


def metric_rows(text):
    for family in text_string_to_metric_families(text):
        suffix = "_total" if family.type == "counter" else ""
        yield [f"`{family.name}{suffix}`", family.type, family.documentation]


@pytest.mark.parametrize("kind", [ServerSettings, EngineSettings])
def test_the_flag_tables_match_the_settings(kind):
    assert table("configuration.md", f"{kind.__doc__} flags") == list(flag_rows(kind))


async def test_the_metric_table_matches_a_scrape(tiny):
    async with open_engine(tiny) as engine:
        assert table("configuration.md", "Metrics") == list(metric_rows(engine.metrics()))


def test_the_option_table_has_every_default_and_bound():
    rows, fields = table("api.md", "Options"), msgspec.structs.fields(options.Options)
    defaults = msgspec.structs.asdict(options.Options())
    assert [row[:2] for row in rows] == [[f"`{name}`", f"`{json.dumps(v)}`"] for name, v in defaults.items()]
    for field, row in zip(fields, rows, strict=True):
        bounds = re.findall(r"(?:[gl][et]|_length)=(-?\d{1,9})[,)]", repr(field.type))
        assert set(bounds) <= set(re.findall(r"-?\d+", row[2])), field.name


def test_the_routes_refused_fields_and_limits_match_the_code():
    routes = make_app(Service(ServerSettings())).router.routes()
    assert [row[:2] for row in table("api.md", "Routes")] == [
        [f"`{route.method} {path}`", "no" if path in OPEN_PATHS else "yes"]
        for route in routes
        if route.method != "HEAD" and (path := route.resource.canonical)
    ]
    listed = section("api.md", "Refused fields").split("\n\n")[0]
    assert tuple(re.findall(r"`(\w+)`", listed)) == REFUSED_FIELDS
    stated = [re.match(r"(\d+)( MiB)?", row[1]) for row in table("api.md", "Limits")]
    assert [int(limit[1]) << (20 if limit[2] else 0) for limit in stated if limit] == [
        body.MAX_BODY_BYTES,
        body.READ_TIMEOUT_S,
        body.MAX_BUFFERED_BYTES,
        body.MAX_DEPTH,
        body.MAX_OBJECTS,
        body.MAX_VALUES,
        body.MAX_BARE_BYTES,
        MAX_MESSAGES,
        options.MAX_BATCH_SIZE,
        options.MAX_CHOICES,
        options.MAX_LOGPROB_VALUES,
        MAX_HELD_VALUES,
    ]
