"""Checks one field of a request against a declared type."""

import re
from typing import Annotated, Any

import msgspec

from ninelives.errors import InvalidRequest

Natural = Annotated[int, msgspec.Meta(ge=0)]


def read_field(name: str, value: object, kind: Any) -> Any:
    """Return the value as `kind`, or raise InvalidRequest naming the field."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        reason = re.sub(r"`\$", f"`{name}", str(error))
        raise InvalidRequest(f"Invalid {name}: {reason:.200}.", name) from None
