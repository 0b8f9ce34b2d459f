"""The tables in docs/ that come from the code. `python -m tests.config.tables` writes them again."""

import re
from itertools import groupby
from pathlib import Path

from ninelives.cli.flags import SETTINGS
from ninelives.cli.foreign import FOREIGN
from ninelives.config.declarations import flag
from ninelives.config.server_settings import ServerSettings
from ninelives.http import access
from ninelives.observe import process
from ninelives.observe.families import FAMILIES
from ninelives.router import families as router

DOCS = Path(__file__).parents[2] / "docs"


def table(head, rows):
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def spelled(row):
    return f"`{flag(row.name)}`" + (f" (`{row.short}`)" if row.short else "")


def flags():
    def row(one):
        default = "" if one.default in (None, ()) else f"`{str(one.default).lower()}`"
        choices = ", ".join(f"`{value}`" for value in getattr(one.type, "values", ()))
        mark = " †" if one.name in ServerSettings.__struct_fields__ else ""
        return spelled(one) + mark, default, one.description + (f" One of {choices}." if choices else "")

    return "\n\n".join(
        f"### {title}\n\n"
        + table(("Flag", "Default", "Meaning"), [row(one) for one in SETTINGS.values() if one.title == title])
        for title in dict.fromkeys(one.title for one in SETTINGS.values())
    )


def foreign(is_refused):
    def name(row):
        taken = row.fine + row.harmless
        return spelled(row) + (f" unless it is `{'`, `'.join(taken)}`" if taken else "")

    rows = groupby((row for row in FOREIGN.values() if row.is_refused == is_refused), lambda row: row.reason)
    cells = [("; ".join(map(name, group)), re.sub(r"--[\w-]+", r"`\g<0>`", reason)) for reason, group in rows]
    return table(("Flags", "Why"), cells)


def metrics(*families):
    return table(("Name", "Type", "Meaning"), [(f"`{one.name}`", one.type, one.help) for one in families])


TABLES = {
    "configuration.md": {"flags": flags},
    "from-vllm.md": {"notices": lambda: foreign(False), "refusals": lambda: foreign(True)},
    "operations.md": {
        "metrics": lambda: metrics(
            *FAMILIES, access.CALLS, access.DURATIONS, access.FINE_DURATIONS, *process.FAMILIES
        )
    },
    "router.md": {"metrics": lambda: metrics(*router.FAMILIES)},
}


def up_to_date(page):
    text = (DOCS / page).read_text()
    for name, make in TABLES[page].items():
        before, opening, rest = text.partition(f"<!-- generated: {name} -->\n")
        text = f"{before}{opening}{make()}\n{rest[rest.index('<!-- end -->') :]}"
    return text


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(up_to_date(page))
