"""The schema of any pydantic model is accepted, and each answer that ends by itself validates."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from itertools import count
from typing import Annotated, Any, Literal, Union

import jsonschema
import pydantic
import pytest
from pydantic import ConfigDict, Field, StringConstraints, create_model

from tests.parsers.schemas.walking import answers, format_spec, tool_spec

Colour = enum.Enum("Colour", {"red": "red", "none": "none", "twelve": "12"})
Level = enum.IntEnum("Level", {"low": 1, "high": 2})
Word = Annotated[str, StringConstraints(pattern=r"^[a-z]\w{0,5}$")]
Short = Annotated[str, StringConstraints(min_length=1, max_length=4)]
KEYS = [str, int, Colour, Word, Short, uuid.UUID, Literal["a", "b"]]
SCALARS = [
    *KEYS,
    *(float, bool, bytes, None, Level, Literal[1, "1", True], decimal.Decimal, pathlib.Path),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, ipaddress.IPv4Network),
    *(pydantic.UUID4, pydantic.HttpUrl, pydantic.SecretStr, pydantic.IPvAnyAddress, pydantic.PositiveInt),
    Annotated[int, Field(ge=-5, lt=50, multiple_of=5)],
    Annotated[float, Field(gt=0, le=1)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
]


class Node(pydantic.BaseModel):
    name: str
    next: "Node | None" = None


class Models:
    def __init__(self, rng):
        self.rng, self.numbers = rng, count()

    def model(self, depth, **fields):
        for name in self.rng.sample(["a", "type", "items", "pattern", "é", "title"], self.rng.randint(1, 3)):
            fields[name] = (self.annotation(depth), self.rng.choice([..., ..., None]))
        config = ConfigDict(extra=self.rng.choice(["ignore", "ignore", "forbid", "allow"]))
        return create_model(f"Model{next(self.numbers)}", __config__=config, **fields)

    def annotation(self, depth):
        rng = self.rng

        def inner():
            return self.annotation(depth - 1)

        def tagged():
            members = tuple(self.model(depth - 1, kind=(Literal[tag], tag)) for tag in "xy")
            return Annotated[Union[members], Field(discriminator="kind")]  # noqa: UP007

        makers = [
            lambda: list[inner()],
            lambda: Annotated[list[inner()], Field(min_length=1, max_length=2)],
            lambda: set[rng.choice(KEYS)],
            lambda: tuple[inner(), inner()],
            lambda: dict[rng.choice(KEYS), inner()],
            lambda: Union[inner(), inner(), None],  # noqa: UP007
            lambda: self.model(depth - 1),
            lambda: rng.choice([Node, Any]),
            tagged,
        ]
        return rng.choice(makers)() if depth and rng.random() < 0.7 else rng.choice(SCALARS)


@pytest.mark.parametrize("seed", range(60))
def test_an_answer_is_returned_just_if_it_validates(seed):
    rng = random.Random(seed)
    schema = Models(rng).model(2).model_json_schema()
    oracle, returned = jsonschema.Draft202012Validator(schema), 0
    for spec in (format_spec(schema), tool_spec("hermes", schema), tool_spec("qwen3_coder", schema)):
        for output, reason in answers(spec, rng, 3):
            assert oracle.is_valid(json.loads(output)) == (reason is None), (output, reason)
            assert reason is None or "uniqueItems" in reason or "pattern" in reason
            returned += reason is None
    assert returned
