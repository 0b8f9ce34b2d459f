"""The manual's tables say what the code does."""

import json
import re
from dataclasses import asdict

import msgspec
import pytest

import ninelives
from ninelives.bench.workloads import SIZES, WORKLOADS
from ninelives.cli import bench
from ninelives.cli.parser import Parser
from ninelives.http import admin, body, headers
from ninelives.http.fields import REFUSED_FIELDS
from ninelives.http.openai import tokens
from ninelives.http.responses import store
from ninelives.http.routes import OPEN_PATHS, ROUTES
from ninelives.lifecycle import grammars, options
from ninelives.specs.grammars import MAX_MASK_S
from ninelives.text.grammars.protocol import MAX_MEMORY_BYTES
from ninelives.text.grammars.spec import KINDS, MAX_SPEC_CHARS
from ninelives.text.history import MAX_MESSAGES, MAX_PARSED_MARKS
from tests.config.tables import TABLES, up_to_date
from tests.manual.pages import ROOT, read, section, spans, table


def named(page, title):
    """What the first column of a table names."""
    return [name for row in table(page, title) for name in spans(row[0])]


@pytest.mark.parametrize("page", TABLES)
def test_the_generated_tables_of_flags_and_metrics_are_up_to_date(page):
    assert read(f"docs/{page}") == up_to_date(page), "run python -m tests.config.tables"


def test_the_routes_refused_fields_and_limits_match_the_code():
    keys = dict.fromkeys(OPEN_PATHS, "none") | dict.fromkeys(admin.PATHS, "admin")
    documented = [(route, row[1]) for row in table("docs/api.md", "Routes") for route in spans(row[0])]
    assert sorted(documented) == sorted(
        (f"{route.method} {route.path}", keys.get(route.path, "API")) for route in ROUTES
    )
    listed = section("docs/api.md", "Refused fields").split("\n\n")[0]
    assert tuple(re.findall(r"`(\w+)`", listed)) == REFUSED_FIELDS
    stated = [re.match(r"(\d+)( MiB)?", row[1]) for row in table("docs/api.md", "Limits")]
    assert [int(limit[1]) << (20 if limit[2] else 0) for limit in stated if limit] == [
        body.MAX_BODY_BYTES,
        body.READ_TIMEOUT_S,
        body.MAX_DEPTH,
        body.MAX_OBJECTS,
        body.MAX_VALUES,
        body.MAX_BARE_BYTES,
        MAX_MESSAGES,
        MAX_PARSED_MARKS,
        options.MAX_BATCH_SIZE,
        options.MAX_CHOICES,
        options.MAX_LOGPROB_VALUES,
        options.MAX_COPIED_TOKENS,
        tokens.MAX_DECODED_TOKENS,
        store.MAX_CONVERSATION_BYTES,
        store.MAX_IMAGE_BYTES,
    ]


def test_every_header_that_reaches_the_engine_is_listed():
    taken = {*headers.TEXT_HEADERS.values(), *headers.INTEGER_HEADERS.values(), *headers.TRACE_HEADERS}
    assert set(named("docs/api.md", "Headers")) == taken


def test_the_option_table_has_every_default_and_bound():
    rows, fields = table("docs/library.md", "Options"), msgspec.structs.fields(options.Options)
    defaults = msgspec.structs.asdict(options.Options())
    assert [row[:2] for row in rows] == [[f"`{name}`", f"`{json.dumps(v)}`"] for name, v in defaults.items()]
    for field, row in zip(fields, rows, strict=True):
        bounds = re.findall(r"(?:[gl][et]|_length)=(-?\d{1,9})[,)]", repr(field.type))
        assert set(bounds) <= set(re.findall(r"-?\d+", row[2])), field.name


def test_the_kinds_and_limits_of_grammars_match_the_code():
    assert tuple(row[0].strip("`") for row in table("docs/tools.md", "Structured output")) == KINDS
    assert [float(row[1].split()[0]) for row in table("docs/tools.md", "Limits on grammars")] == [
        MAX_SPEC_CHARS,
        options.MAX_TOTAL_SPEC_CHARS,
        grammars.SLOW_CPU_LIMIT_S,
        MAX_MASK_S,
        MAX_MEMORY_BYTES >> 20,
        grammars.MAX_WAITING,
        grammars.QUEUE_TIMEOUT_S,
        grammars.MAX_COMPILE_S,
    ]


def test_every_member_and_error_of_the_library_is_listed():
    members = {re.match(r"(?:await )?(\w+)", name)[1] for name in named("docs/library.md", "Engine")}
    assert members == {name for name in dir(ninelives.Engine) if not name.startswith("_")} - {"open"}
    (stream,) = (row[1] for row in table("docs/library.md", "Results") if row[0] == "`Stream`")
    members = {name.partition("(")[0] for name in spans(stream)} | {"result"}
    assert members == {name for name in vars(ninelives.Stream) if not name.startswith("_")}
    assert set(dir(ninelives)) <= set(re.findall(r"\w+", read("docs/library.md")))
    public = [getattr(ninelives, name) for name in ninelives.__all__]
    errors = {one.__name__ for one in public if issubclass(one, ninelives.NinelivesError)}
    assert {"NinelivesError", *named("docs/library.md", "Errors")} == errors


def test_the_workloads_and_flags_of_bench_match_the_code():
    assert table("docs/bench.md", "Workloads") == [
        [f"`{name}`", *(str(asdict(workload)[size]) for size in SIZES), row[-1]]
        for (name, workload), row in zip(WORKLOADS.items(), table("docs/bench.md", "Workloads"), strict=True)
    ]
    bench.add_command(parser := Parser(add_help=False))
    flags = parser._option_string_actions
    assert {name for name in named("docs/bench.md", "Flags") if name.startswith("-")} == flags.keys()
    for names, default, _ in table("docs/bench.md", "Flags"):
        if default.isdigit():
            assert flags[spans(names)[0]].default == int(default), names


def test_the_layout_has_every_part_of_the_package():
    parts = {path.relative_to(ROOT / "ninelives").parts[0] for path in (ROOT / "ninelives").rglob("*.py")}
    listed = {name.removesuffix("/") for name in named("docs/architecture.md", "Layout")}
    assert listed == parts - {"__init__.py", "__main__.py"}
