"""Gives a chat template the time at which its call began, so that a call that moves keeps its prompt.

transformers hands a template plain data alone. So each `strftime_now` of a literal format becomes a look-up.
"""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

MAX_LOCAL_TIME_S = 1 << 37  # well within the years that a date can have

_EPOCH = datetime(1970, 1, 1)
_VARIABLE = "formatted_times"
_READING = re.compile(r"""\bstrftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")


def read_local_time_s() -> int:
    """What this machine's clock and calendar show, so a server in another zone writes the same date."""
    return max(0, int((datetime.now() - _EPOCH).total_seconds()))


def time_formats(source: str) -> list[str]:
    return sorted({found["format"] for found in _READING.finditer(source)})


def with_given_time(template: str, formats: Sequence[str]) -> str:
    """Rewrite a template to read its time from `time_variables`. Without them it still reads the clock."""
    return _READING.sub(
        lambda found: f"({_VARIABLE}[{formats.index(found['format'])}] if {_VARIABLE} else {found[0]})",
        template,
    )


def time_variables(formats: Sequence[str], local_time_s: int) -> dict[str, list[str]]:
    now = _EPOCH + timedelta(seconds=local_time_s)
    return {_VARIABLE: list(map(now.strftime, formats))} if formats else {}
